//! What a lone step gains by a trade. The `cores` test has steps side by side.

use gpu_affinity_core::config::Mode;
use gpu_affinity_core::cores::{self, GpuStep, Moves, NewStep};
use gpu_affinity_core::plan::{self, Request, TradableCpus};
use gpu_affinity_core::sys::CpuSet;
use proptest::prelude::*;

use crate::case::{Case, pick, placeable};

/// A step on some of the job's cores, which may trade.
pub fn offered(case: &Case, step: &CpuSet, job: &CpuSet, keep_local: bool) -> Request {
    let tradable = TradableCpus {
        step: step.clone(),
        job: job.clone(),
        job_is_fixed: true,
        keep_local,
    };
    Request {
        tradable: Some(tradable),
        ..case.request_on(step)
    }
}

/// The moves of the job's only step.
fn trade(case: &Case, step: &CpuSet, job: &CpuSet, keep_local: bool) -> Moves {
    let step = NewStep {
        job: job.clone(),
        cpuset: step.clone(),
        has_gpus: true,
        placed: Some(GpuStep {
            request: case.request_on(step),
            settings: case.policy(Mode::Auto),
            keep_local,
        }),
        ..NewStep::default()
    };
    cores::assign_cores(Some(&case.node()), &[], &step)
        .record
        .moves
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_trade_stays_in_the_job_keeps_its_size_and_loses_nothing(case in placeable(4), bits in any::<u64>(), keep_local in any::<bool>()) {
        let (step, job) = (case.threads_of(&pick(&case.cores(), bits)), case.threads_of(&case.cores()));
        let request = offered(&case, &step, &job, keep_local);
        let swap = trade(&case, &step, &job, keep_local);
        if !swap.is_empty() {
            let after = swap.apply(&step);
            prop_assert!(after.is_subset(&job) && after.len() == step.len());
            let mut moved = case.request_on(&after);
            moved.tasks.iter_mut().zip(&request.tasks).for_each(|(task, given)| task.cpus = swap.apply(&given.cpus));
            let local = |request: &Request| case.local_tasks(&case.plan(request, Mode::Auto).unwrap());
            prop_assert!(local(&moved) >= local(&request));
            let is_near = |cpu| request.tasks.iter().any(|task| case.is_local(&task.gpus, &CpuSet::from_iter([cpu])));
            prop_assert!(!keep_local || !(&step - &after).iter().any(is_near));
        }
    }

    /// With whole cores for each task, a step does as well as if it had the job's CPUs to choose from.
    #[test]
    fn a_trade_reaches_what_the_job_allows(case in placeable(4), cores_each in 1..3usize) {
        let (cores, each) = (case.cores(), cores_each * case.threads as usize);
        let Some(step) = cores.get(..cores_each * case.tasks).map(|cores| case.threads_of(cores)) else {
            return Ok(());
        };
        let job = case.threads_of(&cores);
        let swap = trade(&case, &step, &job, false);
        let ideal = Request { pool: plan::Pool::Job(job.clone()), need: plan::CpuRequest::PerTask(each), ..case.request_on(&step) };
        let local = |request: &Request| case.local_tasks(&case.plan(request, Mode::Auto).unwrap());
        prop_assert_eq!(local(&case.request_on(&swap.apply(&step))), local(&ideal));
    }
}

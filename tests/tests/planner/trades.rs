//! The trades of release 0.1.0, which its callers still get. The `cores` test has the core map.
#![allow(deprecated)]

use gpu_affinity_core::config::Mode;
use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::plan::{self, Offer, Request, Swap};
use proptest::prelude::*;

use crate::case::{Case, pick, placeable};

/// A step on some of the job's cores, which may trade.
pub fn offered(case: &Case, step: &CpuSet, job: &CpuSet, keep_local: bool) -> Request {
    let offer = Offer {
        step: step.clone(),
        job: job.clone(),
        job_is_fixed: true,
        keep_local,
    };
    Request {
        offer: Some(offer),
        ..case.request_on(step)
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_trade_stays_in_the_job_keeps_its_size_and_gains(case in placeable(4), bits in any::<u64>(), keep_local in any::<bool>()) {
        let (step, job) = (case.threads_of(&pick(&case.cores(), bits)), case.threads_of(&case.cores()));
        let request = offered(&case, &step, &job, keep_local);
        if let Some(swap) = plan::trade(&case.node(), &request, &case.policy(Mode::Auto)) {
            let after = swap.apply(&step);
            prop_assert!(after.is_subset(&job) && after.len() == step.len());
            let local = |pool: &CpuSet| case.local_tasks(&case.plan(&case.request_on(pool), Mode::Auto).unwrap());
            prop_assert!(local(&after) > local(&step));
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
        let swap = plan::trade(&case.node(), &offered(&case, &step, &job, false), &case.policy(Mode::Auto)).unwrap_or_default();
        let ideal = Request { pool: plan::Pool::Job(job.clone()), need: plan::Need::PerTask(each), ..case.request_on(&step) };
        let local = |request: &Request| case.local_tasks(&case.plan(request, Mode::Auto).unwrap());
        prop_assert_eq!(local(&case.request_on(&swap.apply(&step))), local(&ideal));
    }

    /// Slurm hands out free CPUs in ignorance of the swaps, and steps end in any order.
    #[test]
    fn steps_that_slurm_kept_apart_stay_apart(
        trade in Just((0..12u32).collect::<Vec<_>>()).prop_shuffle(),
        size in 1..6usize,
        events in proptest::collection::vec((any::<bool>(), any::<u64>()), 1..12),
    ) {
        let pairs: Vec<String> = (0..size).map(|n| format!("{}>{}", trade[n], trade[size + n])).collect();
        let mut running: Vec<(CpuSet, Swap)> = vec![(trade[..size].iter().copied().collect(), pairs.join(",").parse().unwrap())];
        for (ends, bits) in events {
            let free: Vec<u32> = (0..12).filter(|&cpu| !running.iter().any(|(given, _)| given.contains(cpu))).collect();
            if free.is_empty() || (ends && !running.is_empty()) {
                running.remove(bits as usize % running.len());
                continue;
            }
            let given: CpuSet = pick(&free, bits).into_iter().collect();
            let swap = Swap::around(&running.iter().map(|(_, swap)| swap.clone()).collect::<Vec<_>>(), &given);
            let held = swap.apply(&given);
            prop_assert_eq!(held.len(), given.len());
            prop_assert!(!running.iter().any(|(given, swap)| swap.apply(given).intersects(&held)));
            running.push((given, swap));
        }
    }
}

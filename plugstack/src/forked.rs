//! In slurmstepd, as root, after each fork. The tasks are held until the last call returns.

use gpu_affinity_core::bind;
use gpu_affinity_core::cgroup::{StepCgroup, read_cpus};
use gpu_affinity_core::config::Mode;
use gpu_affinity_core::env::Env;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::plan::{self, Swap};
use gpu_affinity_core::step::{Briefing, Kind, Masks, Selection, Surroundings};
use slurm_spank::SpankHandle;

use crate::prepare::{Launch, Work};
use crate::slurm;
use crate::trade::{self, Ledger};

pub fn task_forked(launch: &mut Launch, spank: &SpankHandle) {
    launch.pids.extend(spank.task_pid().ok());
    // Slurm binds each task just before its call, and fails if the cpuset has changed by then.
    let Some(page) = launch
        .page
        .as_ref()
        .filter(|_| launch.pids.len() == launch.step.tasks)
    else {
        return;
    };
    let given: Vec<_> = launch
        .pids
        .iter()
        .map(|&pid| bind::cpus_of(pid).unwrap_or_default())
        .collect();
    let cgroup = StepCgroup::own();
    let cpuset = cgroup.as_ref().and_then(StepCgroup::cpus);
    let mut briefing = Briefing {
        held: given.clone(),
        given,
        cpuset,
        ..Briefing::default()
    };
    if let (Some(cgroup), Kind::Srun(_)) = (&cgroup, launch.step.kind)
        && let Err(error) = settle_cores(launch, cgroup, &mut briefing)
    {
        slurm::log(&format!(
            "{}: the step keeps its cores: {error}",
            cgroup.directory.display()
        ));
    }
    page.post(&briefing);
}

/// Moves the step aside for a running trader, or lets it trade.
fn settle_cores(
    launch: &Launch,
    cgroup: &StepCgroup,
    briefing: &mut Briefing,
) -> std::io::Result<()> {
    let Some(step) = briefing.cpuset.clone() else {
        return Ok(());
    };
    let job = read_cpus(cgroup.job())?;
    if step == job && launch.policy.mode != Mode::Strict {
        return Ok(());
    }
    let ledger = Ledger::open(cgroup)?;
    let mut swap = Swap::around(&ledger.swaps, &step);
    if let (Work::Place(node), true) = (&launch.work, ledger.may_trade) {
        let around = Surroundings {
            step: step.clone(),
            job,
            has_script: ledger.has_script,
            sees_jobs_devices: cgroup.unified,
        };
        swap = bargain(launch, node, &around, briefing).unwrap_or_default();
    }
    if swap.is_empty() {
        return Ok(());
    }
    let only_reported = ledger.may_trade && launch.policy.mode == Mode::Report;
    if !only_reported {
        trade::carry_out(cgroup, &step, &swap, &launch.pids, &briefing.given)?;
    }
    briefing.held = briefing.given.iter().map(|cpus| swap.apply(cpus)).collect();
    briefing.cpuset = Some(swap.apply(&step));
    (briefing.moved, briefing.traded) = (!only_reported, ledger.may_trade);
    Ok(())
}

/// Plans as the tasks will. Root never reads the page, so it deals the GPUs out itself.
fn bargain(
    launch: &Launch,
    node: &Node,
    around: &Surroundings,
    briefing: &mut Briefing,
) -> Option<Swap> {
    let step = &launch.step;
    let selection = Selection::read(node, bind::openable(node), &step.env, Masks::Slurms);
    briefing.offer = step.offer(node, &selection, around);
    let request = step.request(
        plan::deal(&selection.gpus, step.tasks),
        briefing,
        &Env::new(),
    );
    plan::trade(node, &request, &launch.policy)
}

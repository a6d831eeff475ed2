//! Gathers what the library needs to decide on lifts and swaps.

use std::time::Duration;

use gpu_affinity_core::place::own_cpus::{self, TaskState};
use gpu_affinity_core::sys::CpuSet;
use gpu_affinity_core::worker::config::WatcherConfig;
use gpu_affinity_core::worker::lift::{CpuDemand, LiftReason, Share, lifts_rank};

use crate::masks::{Change, Replacement};
use crate::process::WatchedProcess;
use crate::program::Program;
use crate::sampler::Look;
use crate::step::StepProcesses;

/// Each task's even share, by its rank, until that is lifted.
pub struct Shares(Vec<Option<Share>>);

impl Shares {
    pub fn new(config: &WatcherConfig) -> Self {
        let shares = config.tasks.iter().map(|task| {
            (task.cpus != task.given).then(|| Share::new(&config.node, &task.cpus, &task.given))
        });
        Self(shares.collect())
    }

    pub fn has_share(&self, task: usize) -> bool {
        self.0[task].is_some()
    }

    pub fn some_are_short(&self) -> bool {
        self.0.iter().flatten().any(Share::is_short)
    }

    pub fn decide(
        &mut self,
        config: &WatcherConfig,
        step: &StepProcesses,
        look: &Look,
        now: Duration,
    ) -> Vec<Replacement> {
        let mut lifts = Vec::new();
        for (rank, slot) in self.0.iter_mut().enumerate() {
            if let Some(share) = slot
                && let Some(reason) = reason_to_lift(share, rank, step, look, now)
            {
                *slot = None;
                lifts.push(Replacement {
                    task: rank,
                    from: config.tasks[rank].cpus.clone(),
                    to: config.tasks[rank].given.clone(),
                    change: Change::LiftTask(reason),
                });
            }
        }
        lifts
    }
}

fn reason_to_lift(
    share: &mut Share,
    rank: usize,
    step: &StepProcesses,
    look: &Look,
    now: Duration,
) -> Option<LiftReason> {
    let mut holders = look
        .holders
        .iter()
        .filter(|it| step.processes[it.0].task == rank);
    if !look.is_measurable {
        return Some(LiftReason::Unmeasured);
    } else if holders.any(|(_, process)| share.is_far_for(process)) {
        return Some(LiftReason::Far);
    }
    let loads = look.loads.as_ref()?;
    let demand = CpuDemand {
        cpus: loads.of_task[rank].demand(),
        since: now - loads.elapsed,
    };
    let idle_cores = look.idle_cores.as_deref().unwrap_or_default();
    if share.is_too_small(demand, idle_cores, now) {
        Some(LiftReason::Short)
    } else {
        None
    }
}

/// The Open MPI ranks that are to have their tasks' CPUs. `of_tasks` has each task's CPUs, by its rank.
pub fn lift_ranks(step: &StepProcesses, look: &Look, of_tasks: &[CpuSet]) -> Vec<Replacement> {
    let mut lifts = Vec::new();
    for (position, rank) in &look.holders {
        let watched = &step.processes[*position];
        let of_task = &of_tasks[watched.task];
        if let Some(default) = watched.default_masks.mpiruns()
            && watched.may_be_bound()
            && lifts_rank(rank, default, of_task)
        {
            lifts.push(Replacement {
                task: watched.task,
                from: default.clone(),
                to: of_task.clone(),
                change: Change::LiftRank(rank.pid),
            });
        }
    }
    lifts
}

/// What each task with CPUs of its own was doing at the last decision.
#[derive(Default)]
pub struct Swaps(Vec<TaskState>);

impl Swaps {
    /// `of_tasks` are the CPUs that each task has now.
    pub fn decide(
        &mut self,
        config: &WatcherConfig,
        step: &StepProcesses,
        of_tasks: &[CpuSet],
    ) -> Vec<Replacement> {
        let mut by_task = vec![Vec::new(); of_tasks.len()];
        for watched in &step.processes {
            by_task[watched.task].push(watched);
        }
        let state = |(rank, processes): (usize, &Vec<&WatchedProcess>)| {
            self.state(rank, processes, &config.tasks[rank].cpus, &of_tasks[rank])
        };
        let states = Vec::from_iter(by_task.iter().enumerate().map(state));
        if states == self.0 {
            return Vec::new();
        }
        let planned = own_cpus::reassign(config, &states, of_tasks);
        self.0 = states;
        let mut swaps = Vec::new();
        for (task, (from, to)) in of_tasks.iter().cloned().zip(planned).enumerate() {
            if from != to {
                swaps.push(Replacement {
                    task,
                    from,
                    to,
                    change: Change::Swap,
                });
            }
        }
        swaps
    }

    fn state(
        &self,
        rank: usize,
        processes: &[&WatchedProcess],
        at_launch: &CpuSet,
        current: &CpuSet,
    ) -> TaskState {
        let mut gpus = Vec::new();
        // The CPUs of the workers that the job has bound itself.
        let mut chosen = CpuSet::default();
        for worker in processes.iter().filter(|it| it.is_worker) {
            let mask = worker.mask();
            if worker.may_be_bound() && mask == *current {
                gpus.extend(&worker.gpus.held);
            } else {
                chosen |= &mask;
            }
        }
        gpus.sort_unstable();
        gpus.dedup();
        // A wrapper that outlives its program only waits.
        let has_begun = matches!(
            self.0.get(rank),
            Some(TaskState::Movable(_) | TaskState::Finished)
        );
        let only_waits = |it: &&WatchedProcess| has_begun && it.program == Program::Wrapper;
        if chosen.is_empty() && !gpus.is_empty() {
            TaskState::Movable(gpus)
        } else if processes.iter().all(only_waits) {
            TaskState::Finished
        } else {
            TaskState::Stays(&chosen | at_launch)
        }
    }
}

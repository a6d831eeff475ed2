//! Forecasts where `auto` would run the workers of a step that runs under `report`.

use super::own_cpus::{self, TaskState};
use crate::node::GpuIndex;
use crate::sys::CpuSet;
use crate::worker::config::WatcherConfig;
use crate::worker::policy::Policy;
use crate::worker::steer::{GpuProcess, Obstacle};

/// The widest CPU mask that each task would have under this policy. `held` has the GPUs of each task's workers.
pub fn task_masks(config: &WatcherConfig, policy: &Policy, held: &[Vec<GpuIndex>]) -> Vec<CpuSet> {
    let planned = Vec::from_iter(config.tasks.iter().map(|task| task.cpus.clone()));
    let state = |(gpus, cpus): (&Vec<GpuIndex>, &CpuSet)| {
        if gpus.is_empty() {
            TaskState::Stays(cpus.clone())
        } else {
            TaskState::Movable(gpus.clone())
        }
    };
    match policy {
        Policy::Lift => config.tasks.iter().map(|task| task.given.clone()).collect(),
        Policy::Swap => own_cpus::reassign(
            config,
            &Vec::from_iter(held.iter().zip(&planned).map(state)),
            &planned,
        ),
        _ => planned,
    }
}

/// Where a worker would run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Prospect {
    /// Next to its GPU.
    Near,
    /// Away from its GPU, with the obstacle that would keep it from being steered, if there is one.
    Far(Option<Obstacle>),
}

/// Where a worker with this CPU mask would run. A worker that would be steered takes one of the `idle_cores`.
pub fn prospect(
    worker: &GpuProcess,
    mask: &CpuSet,
    runs_near: bool,
    idle_cores: &mut Vec<CpuSet>,
) -> Prospect {
    let usable = mask & &worker.near.all;
    if usable.is_empty() {
        return Prospect::Far(None);
    } else if usable == *mask || runs_near {
        return Prospect::Near;
    } else if worker.exclusion().is_some() || worker.threads.iter().all(|it| it.is_dormant()) {
        return Prospect::Far(worker.exclusion());
    }
    match idle_cores.iter().position(|core| core.intersects(&usable)) {
        Some(position) => {
            idle_cores.remove(position);
            Prospect::Near
        }
        None => Prospect::Far(Some(Obstacle::NoIdleCore)),
    }
}

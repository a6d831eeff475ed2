//! What the first task tells its step's watcher.

use super::{TaskActions, TaskInputs, WatcherOrders};
use crate::plan;
use crate::sys::Pid;
use crate::worker::config::{WatchedTask, WatcherConfig};
use crate::worker::policy::Policy;

/// The watcher's configuration, from the first task's outcome and every task's process id. `None` if the step
/// has no watcher.
pub fn watcher_config(
    inputs: &TaskInputs,
    outcome: &TaskActions,
    pids: &[Pid],
) -> Option<WatcherConfig> {
    let WatcherOrders {
        policy,
        pool,
        facts,
    } = outcome.watching.clone()?;
    let TaskActions { request, plan, .. } = outcome;
    let visible = inputs.visible;
    if pids.len() != plan.tasks.len() {
        return None;
    }
    let is_placed = !plan::is_launcher(request) && request.handling.places_tasks();
    let task = |(rank, &pid): (usize, &Pid)| {
        let selected = inputs.bound().map_or(&visible.gpus, |each| &each[rank]);
        // A device cgroup that leaves this task only its own GPUs does the same for the others.
        let is_confined = visible.openable == visible.gpus;
        let openable = if is_confined {
            selected
        } else {
            &visible.openable
        };
        let placed_for = if is_placed {
            plan.tasks[rank].gpus.clone()
        } else {
            Vec::new()
        };
        WatchedTask {
            pid,
            cpus: plan.tasks[rank].cpus.clone(),
            at_launch: match policy {
                Policy::Observe { .. } => inputs.cpus.given[rank].clone(),
                _ => plan.tasks[rank].cpus.clone(),
            },
            given: request.tasks[rank].cpus.clone(),
            placed_for,
            selected: selected.clone(),
            openable: openable.clone(),
        }
    };
    let tasks = pids.iter().enumerate().map(task).collect();
    let host = inputs.env.get("SLURMD_NODENAME");
    Some(WatcherConfig {
        host: host.cloned().unwrap_or_default(),
        step: inputs.step.name(),
        node: inputs.context.node.clone(),
        settings: *inputs.context.settings,
        pool,
        policy,
        facts,
        job: inputs.cpus.job.clone(),
        cgroup: inputs.cpus.cgroup.clone(),
        was_given_gpus: true,
        tasks,
    })
}

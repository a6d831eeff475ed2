//! Moving tasks that have CPUs of their own, once it is known which GPUs they use.
//!
//! Such a task has stated how many CPUs it needs. It keeps that many CPUs and cores, and shares none with another
//! task. So if the step has no idle CPUs, two tasks swap only once both hold their GPUs.

use crate::config::{Settings, Within};
use crate::node::GpuIndex;
use crate::plan::{self, CpuRequest, Locality, NumaIndex, Pool, ProcessRole, Request, Task};
use crate::sys::CpuSet;
use crate::worker::config::WatcherConfig;

/// What a task is doing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TaskState {
    /// It runs on these CPUs, and may not be moved.
    Stays(CpuSet),
    /// Its workers hold these GPUs, and may be moved.
    Movable(Vec<GpuIndex>),
    /// It has ended, and needs no CPUs.
    Finished,
}

/// Each task's new CPUs, given the CPUs that it has `now`. No task ends up farther from its GPUs than it began.
pub fn reassign(config: &WatcherConfig, states: &[TaskState], now: &[CpuSet]) -> Vec<CpuSet> {
    let machine = NumaIndex::new(&config.node);
    let mut taken = CpuSet::default();
    let mut movable = Vec::new();
    let mut cpus: Vec<CpuSet> = config.tasks.iter().map(|task| task.cpus.clone()).collect();
    for (rank, state) in states.iter().enumerate() {
        match state {
            TaskState::Stays(task_cpus) => taken |= task_cpus,
            TaskState::Movable(gpus) => movable.push((rank, gpus)),
            TaskState::Finished => {}
        }
    }
    // Movable tasks start from the CPUs that they have now, unless some CPU would then belong to two tasks.
    // In that case a task has become active again, and gets its CPUs back from whichever task has them.
    let kept = Vec::from_iter(movable.iter().map(|&(rank, _)| &now[rank]).chain([&taken]));
    let total: usize = kept.iter().map(|set| set.len()).sum();
    let distinct = kept.into_iter().collect::<CpuSet>().len();
    if total == distinct {
        for &(rank, _) in &movable {
            cpus[rank] = now[rank].clone();
        }
    }
    let is_as_placed = |&(rank, gpus): &(usize, &Vec<GpuIndex>)| {
        *gpus == config.tasks[rank].placed_for && cpus[rank] == config.tasks[rank].cpus
    };
    if movable.iter().all(is_as_placed) {
        return cpus;
    }

    let mut tasks: Vec<(usize, Task)> = Vec::new();
    for (rank, gpus) in movable {
        let task = Task {
            gpus: gpus.clone(),
            cpus: cpus[rank].clone(),
        };
        if machine.is_local(&task, config.settings.within) {
            taken |= &task.cpus;
        } else {
            tasks.push((rank, task));
        }
    }
    // If the plan would move a task farther from its GPUs, that task keeps its CPUs and the rest are planned again.
    while let Some(planned) = plan(config, &machine, &tasks, &(&config.pool - &taken)) {
        let change = |(task, new): (&Task, &CpuSet)| {
            machine
                .locality(&task.gpus, new)
                .cmp(&machine.locality(&task.gpus, &task.cpus))
        };
        let changes = Vec::from_iter(tasks.iter().map(|it| &it.1).zip(&planned).map(change));
        if let Some(loser) = changes.iter().position(|change| change.is_gt()) {
            taken |= &tasks.remove(loser).1.cpus;
            continue;
        }
        // A task that gains nothing moves only to make room, and may then need another task's CPUs in turn.
        let mut moves: Vec<bool> = changes.iter().map(|change| change.is_lt()).collect();
        loop {
            let moving = planned.iter().zip(&moves).filter(|it| *it.1);
            let wanted: CpuSet = moving.map(|it| it.0).collect();
            let is_in_the_way = |&at: &usize| !moves[at] && tasks[at].1.cpus.intersects(&wanted);
            match (0..tasks.len()).find(is_in_the_way) {
                Some(at) => moves[at] = true,
                None => break,
            }
        }
        for (index, new) in planned.into_iter().enumerate() {
            if moves[index] {
                let (rank, _) = tasks[index];
                cpus[rank] = new;
            }
        }
        break;
    }
    cpus
}

/// Gives each task as many of the `free` CPUs as it has now, as near to its GPUs as possible.
fn plan(
    config: &WatcherConfig,
    machine: &NumaIndex,
    tasks: &[(usize, Task)],
    free: &CpuSet,
) -> Option<Vec<CpuSet>> {
    let least = tasks.iter().map(|(_, task)| task.cpus.len()).min()?;
    let request = Request {
        role: ProcessRole::Worker,
        tasks: tasks.iter().map(|(_, task)| task.clone()).collect(),
        pool: Pool::Job(free.clone()),
        need: CpuRequest::PerTask(least),
        ..Request::default()
    };
    let settings = Settings {
        within: config.settings.within,
        ..Settings::default()
    };
    let plan = plan::plan(&config.node, &request, &settings)
        .ok()
        .filter(|plan| plan.binds_cpus)?;
    let mut idle = free - &plan.tasks.iter().map(|task| &task.cpus).collect();
    let fill = |((_, task), mut cpus): (&(usize, Task), CpuSet)| {
        let near = |within| machine.local_cpus(&task.gpus, within);
        for choice in [near(Within::Numa), near(Within::Socket), free.clone()] {
            let extra: CpuSet = (&idle & &choice)
                .iter()
                .take(task.cpus.len() - cpus.len())
                .collect();
            idle = &idle - &extra;
            cpus |= &extra;
        }
        let is_known = machine.locality(&task.gpus, &cpus) != Locality::Unknown;
        let cores = |cpus| config.node.count_cores(cpus);
        let is_as_large = cpus.len() == task.cpus.len() && cores(&cpus) >= cores(&task.cpus);
        (is_known && is_as_large).then_some(cpus)
    };
    let planned = plan.tasks.into_iter().map(|task| task.cpus);
    tasks.iter().zip(planned).map(fill).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::fixture::{config, gpus};

    /// On the sparse node, with a pool of the tasks' CPUs. A state is a GPU, `-` for a task that
    /// holds none, or `x` for one that has ended.
    fn after(tasks: [&str; 4], rounds: &[&str]) -> String {
        let mut config = config("auto", &tasks.map(|cpus| (cpus, &[][..])));
        let mut now: Vec<CpuSet> = config.tasks.iter().map(|task| task.cpus.clone()).collect();
        config.pool = now.iter().collect();
        for round in rounds {
            let state = |(letter, cpus): (char, &str)| match letter.to_digit(10) {
                Some(gpu) => TaskState::Movable(gpus(&[gpu as usize])),
                None if letter == 'x' => TaskState::Finished,
                None => TaskState::Stays(cpus.parse().unwrap()),
            };
            now = reassign(
                &config,
                &Vec::from_iter(round.chars().zip(tasks).map(state)),
                &now,
            );
        }
        Vec::from_iter(now.iter().map(CpuSet::to_string)).join(" ")
    }

    const NEAR: [&str; 4] = ["4-5", "6-7", "12-13", "14-15"];

    #[test]
    fn tasks_change_places_only_once_both_hold_their_gpus() {
        assert_eq!(after(NEAR, &["01--"]), "4-5 6-7 12-13 14-15");
        assert_eq!(after(NEAR, &["01--", "0-2-"]), "12-13 6-7 4-5 14-15");
        assert_eq!(after(NEAR, &["0-2-", "0123"]), "12-13 14-15 4-5 6-7");
    }

    #[test]
    fn a_task_stays_as_the_others_end_but_gives_way_to_one_that_runs_on() {
        assert_eq!(after(NEAR, &["0123", "xxx3"]), "4-5 6-7 12-13 6-7");
        assert_eq!(after(NEAR, &["0123", "0-23"]), "12-13 6-7 4-5 14-15");
    }

    #[test]
    fn a_local_task_is_never_moved_and_each_keeps_its_count() {
        assert_eq!(after(NEAR, &["3210"]), "4-5 6-7 12-13 14-15");
        assert_eq!(
            after(["4-6", "7", "12-14", "15"], &["0123"]),
            "12-13,15 14 4-5,7 6"
        );
    }
}

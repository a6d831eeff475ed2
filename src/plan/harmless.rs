//! The rules that keep `auto` from moving a step for nothing.

use std::iter::zip;

use super::cpus::usable;
use super::{Locality, NumaIndex, Pool, Request, Task};
use crate::config::Within;
use crate::sys::CpuSet;

/// Returns the CPUs that `auto` chose for each task, but only if the step gains by them and rounding leaves at
/// most a tenth of the pool idle.
pub(super) fn if_harmless(
    machine: &NumaIndex,
    request: &Request,
    within: Within,
    mut shares: Vec<CpuSet>,
) -> Option<Vec<CpuSet>> {
    // Tasks that each take a stated part of a job have no CPUs yet that they could keep.
    if matches!(request.pool, Pool::Job(_)) && request.need.cpus().is_some() {
        return Some(shares);
    }
    let pool = usable(machine, request, request.pool.cpus()?);
    let in_use = &CpuSet::from_iter(request.tasks.iter().map(|it| &it.cpus)) & &pool;
    let wastes = |shares: &[CpuSet]| {
        let used: usize = shares.iter().map(CpuSet::len).sum();
        used < in_use.len() && (pool.len() - used) * 10 > pool.len()
    };
    if wastes(&shares) {
        round_up(machine, &request.tasks, &pool, &mut shares);
    }
    // Unbound tasks give up the rest of the pool when they are bound. A nearer socket is not worth that, so
    // some task must reach its GPU's NUMA node.
    let are_unbound = request.tasks.iter().all(|task| pool.is_subset(&task.cpus));
    let near = |task: &Task| machine.local_cpus(&task.gpus, Within::Numa);
    let reaches_gpu = |(task, cpus)| near(task).intersects(cpus);
    let is_worth_it = !are_unbound || request.tasks.iter().zip(&shares).any(reaches_gpu);
    (is_worth_it && !wastes(&shares) && step_gains(machine, &request.tasks, &shares, within))
        .then_some(shares)
}

/// Gives each task one of the CPUs left over, where that takes it no farther from its GPUs.
fn round_up(machine: &NumaIndex, tasks: &[Task], pool: &CpuSet, shares: &mut [CpuSet]) {
    let mut idle = pool - &shares.iter().collect();
    // First the CPUs whose core the task already has a part of.
    for own_cores in [true, false] {
        let share = shares.iter().map(CpuSet::len).min().unwrap_or(0);
        for (task, cpus) in tasks
            .iter()
            .zip(&mut *shares)
            .filter(|(_, cpus)| cpus.len() == share)
        {
            let near = match machine.locality(&task.gpus, cpus) {
                Locality::Numa => machine.local_cpus(&task.gpus, Within::Numa),
                Locality::Socket => machine.local_cpus(&task.gpus, Within::Socket),
                Locality::Remote | Locality::Unknown => pool.clone(),
            };
            let wanted = if own_cores {
                machine.node.cores_of(cpus)
            } else {
                near
            };
            let extra: CpuSet = (&idle & &wanted).iter().take(1).collect();
            idle = &idle - &extra;
            *cpus |= &extra;
        }
    }
}

/// Whether some task moves into its GPUs' slices, NUMA nodes or sockets. Another task may end up farther from
/// its GPUs only if more tasks are then local.
fn step_gains(machine: &NumaIndex, tasks: &[Task], shares: &[CpuSet], within: Within) -> bool {
    let remoteness = |task: &Task, cpus: &CpuSet| {
        let threads = |core: usize| machine.node.cores[core].threads.clone();
        let slice: CpuSet = machine.slice_of(&task.gpus).flat_map(threads).collect();
        (machine.locality(&task.gpus, cpus), !cpus.is_subset(&slice))
    };
    let before = Vec::from_iter(tasks.iter().map(|task| remoteness(task, &task.cpus)));
    let after = Vec::from_iter(zip(tasks, shares).map(|(task, cpus)| remoteness(task, cpus)));
    let some_gain = zip(&after, &before).any(|(after, before)| after < before);
    let some_lose = zip(&after, &before).any(|(after, before)| after.0 > before.0);
    let local = |all: &[(Locality, bool)]| all.iter().filter(|it| it.0.is_within(within)).count();
    some_gain && (!some_lose || local(&after) > local(&before))
}

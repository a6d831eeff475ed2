//! From a request to each task's CPUs: quotas, then passes, then layout.

use super::layout::{self, Claim};
use super::locality::NumaIndex;
use super::passes::{Part, Passes};
use super::quota;
use super::request::{Pool, Request, Task};
use crate::config::{Mode, Settings};
use crate::node::NumaNode;
use crate::sys::CpuSet;

/// A pool, and what each task may expect of it.
#[derive(Debug, Clone)]
pub(super) struct Budget {
    pub pool: CpuSet,
    /// The most CPUs that a task gets: its even share, or in a job's pool the number that it asked for.
    pub share: usize,
    /// The fewest local CPUs that `strict` may give a task.
    pub need: usize,
}

impl Budget {
    /// `None` if nothing confines the step, or its tasks outnumber its CPUs.
    pub fn of(machine: &NumaIndex, request: &Request) -> Option<Self> {
        let pool = usable(machine, request, request.pool.cpus()?);
        let even = pool.len().checked_div(request.tasks.len())?;
        if even == 0 {
            return None;
        }
        let share = match (&request.pool, request.need.cpus()) {
            (Pool::Job(_), Some(stated)) => stated,
            _ => even,
        };
        Some(Self {
            pool,
            share,
            need: request.need.cpus().unwrap_or(1).min(share),
        })
    }
}

/// The online CPUs among these that `--threads-per-core` leaves.
pub(super) fn usable(machine: &NumaIndex, request: &Request, cpus: &CpuSet) -> CpuSet {
    machine
        .node
        .limit_threads(cpus, request.threads_per_core.unwrap_or(usize::MAX))
}

/// Gives each task its CPUs. Under `strict` the error lists tasks whose needs cannot all be met.
pub(super) fn assign(
    machine: &NumaIndex,
    tasks: &[Task],
    budget: &Budget,
    settings: &Settings,
) -> Result<Vec<CpuSet>, Vec<usize>> {
    let parts = parts(machine, tasks, budget, settings)?;
    Ok(lay_out(machine, tasks, &parts, &budget.pool))
}

/// How many CPUs each task takes from each NUMA node.
pub(super) fn parts(
    machine: &NumaIndex,
    tasks: &[Task],
    budget: &Budget,
    settings: &Settings,
) -> Result<Vec<Vec<Part>>, Vec<usize>> {
    let gpu_numa: Vec<Vec<usize>> = tasks
        .iter()
        .map(|task| machine.gpu_numa(&task.gpus))
        .collect();
    let local: Vec<Vec<usize>> = gpu_numa
        .iter()
        .map(|gpu_numa| machine.local(gpu_numa, settings.within))
        .collect();
    let in_pool = |numa: &NumaNode| (&numa.cpus & &budget.pool).len();
    let supply: Vec<usize> = machine.node.numa.iter().map(in_pool).collect();
    let share = budget.share.min(budget.pool.len() / tasks.len());
    let mut groups = quota::groups(&local);
    if settings.mode == Mode::Strict {
        if let Some(unknown) = local.iter().position(Vec::is_empty) {
            return Err(vec![unknown]);
        }
        let short = groups
            .iter_mut()
            .filter_map(|group| group.fill_evenly(&supply, budget.need, budget.share).err());
        if let Some(tasks) = short.min() {
            return Err(tasks);
        }
    } else {
        let is_local = |&task: &usize| machine.is_local(&tasks[task], settings.within);
        for group in &mut groups {
            group.fill_most(&supply, share);
            for class in group.0.iter_mut().filter(|it| it.places < it.tasks.len()) {
                class.kept_for = class.tasks.iter().copied().filter(is_local).collect();
            }
        }
    }
    Ok(Passes::new(machine, tasks, &gpu_numa, supply).run(groups, &budget.pool, share))
}

/// Turns each task's count of CPUs on each NUMA node into particular CPUs.
fn lay_out(machine: &NumaIndex, tasks: &[Task], parts: &[Vec<Part>], pool: &CpuSet) -> Vec<CpuSet> {
    let mut place_in_numa = vec![(0, 0); machine.node.cores.len()];
    for (numa, cores) in machine.cores.iter().enumerate() {
        for (position, &core) in cores.iter().enumerate() {
            place_in_numa[core] = (numa, position);
        }
    }
    // For each NUMA node, the tasks that take CPUs from it, and their claims in the same order.
    let mut claims: Vec<(Vec<usize>, Vec<Claim>)> =
        machine.cores.iter().map(|_| Default::default()).collect();
    for (task, parts) in parts.iter().enumerate() {
        for part in parts {
            let cores = machine
                .slice_of(&tasks[task].gpus)
                .map(|it| place_in_numa[it]);
            let mut slice: Vec<usize> = cores
                .filter(|(numa, _)| *numa == part.numa)
                .map(|(_, position)| position)
                .collect();
            slice.sort_unstable();
            slice.dedup();
            let (owners, numa_claims) = &mut claims[part.numa];
            owners.push(task);
            numa_claims.push(Claim {
                cpus: part.cpus,
                slice,
                in_slice: part.in_slice,
            });
        }
    }
    let mut cpus = vec![CpuSet::default(); tasks.len()];
    for (cores, (owners, claims)) in machine.cores.iter().zip(claims) {
        if owners.is_empty() {
            continue;
        }
        let threads = |&core: &usize| machine.node.cores[core].threads_in(pool).collect();
        let cores: Vec<Vec<u32>> = cores.iter().map(threads).collect();
        for (task, given) in owners.into_iter().zip(layout::lay_out(&cores, &claims)) {
            cpus[task].extend(given);
        }
    }
    cpus
}

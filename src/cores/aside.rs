//! Moves a new step off the cores that other steps run on, and no farther than needed.

use std::collections::{BTreeMap, BTreeSet};

use super::{CoreMap, Moves, NewStep};
use crate::node::Node;
use crate::plan::Unit;
use crate::sys::CpuSet;

/// The CPUs that Slurm gave a new step and that other steps have too, by the kind of conflict.
pub(super) struct CoreConflicts {
    /// CPUs that Slurm has also given to a live step, as it does under `--overcommit` or for an `--overlap`
    /// that srun did not announce. They move to where the live step's CPUs moved, so that the map stays
    /// one-to-one whichever of the two steps Slurm counts.
    pub pinned: CpuSet,
    /// CPUs that the step must leave, because another step has moved onto them.
    pub lost: CpuSet,
    /// CPUs that the step leaves only if there is a core that no step runs on.
    pub crowded: CpuSet,
}

impl CoreConflicts {
    pub fn of(map: &CoreMap, step: &NewStep) -> Self {
        let given = &step.cpuset;
        let none = CpuSet::default();
        if step.is_whole_job() {
            return Self {
                pinned: none.clone(),
                lost: none.clone(),
                crowded: none,
            };
        }
        let crowded = match (step.overlaps, step.stays) {
            (true, false) => &map.claimed | &map.overlapped,
            (true, true) => &map.claimed & &map.taken,
            (false, false) => &map.overlapped & &map.taken,
            (false, true) => none.clone(),
        };
        let (pinned, lost) = if step.overlaps {
            (none.clone(), none)
        } else {
            (given & &map.given, &(given - &map.given) & &map.claimed)
        };
        Self {
            crowded: &(&(given & &crowded) - &pinned) - &lost,
            pinned,
            lost,
        }
    }

    /// Whether the step has CPUs that it must or should leave.
    pub fn has_cpus_to_leave(&self) -> bool {
        !self.lost.is_empty() || !self.crowded.is_empty()
    }
}

/// The fewest moves that keep the step apart from the others. `wanted` are the CPUs that GPUs are
/// likely to need.
pub(super) fn step_aside(
    node: Option<&Node>,
    map: &CoreMap,
    step: &NewStep,
    conflicts: &CoreConflicts,
    wanted: &CpuSet,
) -> Moves {
    let pinned = conflicts.pinned.iter();
    let mut pairs: BTreeMap<u32, u32> = pinned.map(|cpu| (cpu, map.moves.of(cpu))).collect();
    let free = &map.idle() - &(&step.cpuset - &conflicts.pinned);
    if let Some(node) = node
        && conflicts.has_cpus_to_leave()
    {
        let mut open = Unit::cut(node, &(&free | &map.unrecorded), &step.cpuset);
        for (leaving, must_leave) in [(&conflicts.lost, true), (&conflicts.crowded, false)] {
            for from in Unit::cut(node, leaving, &step.cpuset) {
                let fits = |&index: &usize| {
                    let to = &open[index];
                    let is_empty = to.is_in(&free) && !to.is_in(&map.overlapped);
                    to.cpus.len() == from.cpus.len() && (must_leave || is_empty)
                };
                let rank = |&index: &usize| {
                    let to = &open[index];
                    let (here, there) = (&node.cores[from.core], &node.cores[to.core]);
                    let distance = (
                        here.numa != there.numa,
                        node.distance(here.numa, there.numa),
                        here.socket != there.socket,
                    );
                    // A step with GPUs may already be next to them, so it prefers to stay on its NUMA node.
                    let leaves_numa = step.has_gpus && here.numa != there.numa;
                    let is_overlapped = to.is_in(&map.overlapped);
                    let is_wanted = to.is_in(wanted);
                    // The lowest rank wins, and `false` sorts before `true`.
                    (
                        !to.is_in(&free),
                        leaves_numa,
                        is_overlapped,
                        is_wanted,
                        distance,
                    )
                };
                if let Some(index) = (0..open.len()).filter(fits).min_by_key(rank) {
                    pairs.extend(from.moving_to(&open.remove(index)));
                }
            }
        }
    }
    let left = Vec::from_iter(conflicts.lost.iter().filter(|it| !pairs.contains_key(it)));
    let used: CpuSet = pairs.values().copied().collect();
    let free = &free - &used;
    let unrecorded = &map.unrecorded - &used;
    pairs.extend(without_topology(map, &left, &free, &unrecorded));
    one_to_one(&pairs, &step.cpuset)
}

/// Makes `pairs` one-to-one. If the other steps' records contradict each other, `pairs` may send two of the
/// step's CPUs to the same CPU. The second of them then goes to a CPU that the step has vacated, so that the
/// step keeps its size.
fn one_to_one(pairs: &BTreeMap<u32, u32>, cpuset: &CpuSet) -> Moves {
    let target = |cpu: u32| pairs.get(&cpu).copied().unwrap_or(cpu);
    let vacated = cpuset - &cpuset.iter().map(target).collect();
    let mut vacated = vacated.iter();
    let mut used = BTreeSet::new();
    let mut unique = |cpu| {
        let to = target(cpu);
        if used.insert(to) {
            Some(to)
        } else {
            vacated.next()
        }
    };
    cpuset
        .iter()
        .filter_map(|cpu| Some((cpu, unique(cpu)?)))
        .collect()
}

/// Moves the lost CPUs for which no core was found, as when the machine cannot be read. Another step has moved
/// onto each of them, so each goes to the CPU that this other step vacated. If that CPU is taken too, the chain
/// of moves is followed to its end. This keeps cores whole. Where it fails, any free CPU is used.
fn without_topology(
    map: &CoreMap,
    lost: &[u32],
    free: &CpuSet,
    unrecorded: &CpuSet,
) -> Vec<(u32, u32)> {
    if lost.is_empty() {
        return Vec::new();
    }
    let moved_from: BTreeMap<u32, u32> = map.moves.pairs().map(|(from, to)| (to, from)).collect();
    let mut free: Vec<u32> = free.iter().collect();
    let mut pairs = Vec::new();
    let mut rest = Vec::new();
    for &cpu in lost {
        let chain = std::iter::successors(moved_from.get(&cpu), |left| moved_from.get(left));
        let end = chain.take(moved_from.len()).last();
        match end.and_then(|end| free.binary_search(end).ok()) {
            Some(index) => pairs.push((cpu, free.remove(index))),
            None => rest.push(cpu),
        }
    }
    pairs.extend(
        rest.into_iter()
            .zip(free.into_iter().chain(unrecorded.iter())),
    );
    pairs
}

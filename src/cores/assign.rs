//! Adds a new step to its job's core map.

use super::aside::{CoreConflicts, step_aside};
use super::{CoreMap, CoreRecord, GpuStep, Moves, NewStep, Sibling};
use crate::config::Mode;
use crate::node::{GpuIndex, Node};
use crate::plan::trade::{self, TradeLimits};
use crate::plan::{NumaIndex, TradableCpus};
use crate::sys::CpuSet;

/// Where a new step goes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CoreAssignment {
    /// The step's part of the core map.
    pub record: CoreRecord,
    /// Whether it moved to be nearer to its GPUs, or under `report` would have.
    pub traded: bool,
    /// The job's CPUs that the step could not have because other steps run on them. Under `report`, the CPUs
    /// that it could not have had under `auto`.
    pub busy: CpuSet,
}

impl NewStep {
    /// Whether [`assign_cores`] can do better for this step if it is given the machine.
    pub fn needs_node(&self, map: &CoreMap) -> bool {
        CoreConflicts::of(map, self).has_cpus_to_leave()
    }
}

/// Decides where a new step runs, given the job's other live steps. Without `node`, the step is only kept apart
/// from them, and does not trade.
pub fn assign_cores(node: Option<&Node>, siblings: &[Sibling], step: &NewStep) -> CoreAssignment {
    let machine = node.map(NumaIndex::new);
    let machine = machine.as_ref();
    let map = CoreMap::new(&step.job, siblings);
    let mode = step.placed.as_ref().map(|placed| placed.settings.mode);
    if mode != Some(Mode::Report) {
        return enter(node.zip(machine), &map, step);
    }
    // Under `report` the step only moves aside, but its record also says where `auto` would have moved it.
    let unplaced = NewStep {
        placed: None,
        stays: true,
        ..step.clone()
    };
    let reported = CoreMap::as_reported(&step.job, siblings);
    let mut assignment = enter(node.zip(machine), &reported, step);
    assignment.record.moves = enter(node.zip(machine), &map, &unplaced).record.moves;
    assignment
}

/// Moves the step out of the way of the others, and then lets it trade.
fn enter(machine: Option<(&Node, &NumaIndex)>, map: &CoreMap, step: &NewStep) -> CoreAssignment {
    let slices = machine.map_or(Vec::new(), |(_, machine)| trade::slice_cpus(machine));
    let slices_of = |gpus: &mut dyn Iterator<Item = &GpuIndex>| -> CpuSet {
        gpus.filter_map(|gpu| slices.get(gpu.0)).collect()
    };
    let tasks = step.placed.iter().flat_map(|placed| &placed.request.tasks);
    let own_slices = slices_of(&mut tasks.flat_map(|task| &task.gpus));
    let jobs_slices = match &step.job_gpus {
        Some(gpus) => slices_of(&mut gpus.iter()),
        None => slices.iter().collect(),
    };
    let wanted = &(&jobs_slices - &map.served) - &own_slices;

    let conflicts = CoreConflicts::of(map, step);
    let aside = step_aside(
        machine.map(|(node, _)| node),
        map,
        step,
        &conflicts,
        &wanted,
    );
    let limits = TradeLimits {
        pinned: aside.apply(&conflicts.pinned),
        wanted,
        displaced: !aside.is_empty(),
    };
    let traded = match (machine, &step.placed) {
        (Some((_, machine)), Some(placed)) if !step.is_whole_job() => {
            trade_cores(machine, map, step, placed, &aside, limits)
        }
        _ => None,
    };
    let moves = traded.clone().unwrap_or(aside);
    CoreAssignment {
        traded: traded.is_some(),
        busy: if step.overlaps || step.is_whole_job() {
            CpuSet::default()
        } else {
            &map.claimed - &moves.apply(&step.cpuset)
        },
        record: CoreRecord {
            given: step.cpuset.clone(),
            reported: moves.clone(),
            moves,
            overlaps: step.overlaps,
            slices: own_slices,
            slurmstepd: 0,
        },
    }
}

/// The step's moves after trading, starting from the moves `aside`. `None` if it does not trade.
fn trade_cores(
    machine: &NumaIndex,
    map: &CoreMap,
    step: &NewStep,
    placed: &GpuStep,
    aside: &Moves,
    mut limits: TradeLimits,
) -> Option<Moves> {
    let idle = map.idle();
    let given = &step.cpuset;
    // Each pool is larger than the one before. The step takes cores of a larger pool only if it gains by them.
    let mut pools = vec![&idle - &map.overlapped, idle];
    if step.overlaps {
        pools.push(map.job.clone());
    }
    pools.dedup();
    let mut moves = aside.clone();
    for (attempt, pool) in pools.iter().enumerate() {
        let mut request = trade::moved(&placed.request, given, &moves);
        // An `--overlap` step trades for other steps' cores only if it would otherwise be refused.
        if step.overlaps && attempt > 0 && trade::runs(machine, &request, &placed.settings) {
            break;
        }
        let held = moves.apply(given);
        request.tradable = Some(TradableCpus {
            keep_local: placed.keep_local,
            ..TradableCpus::within(&(pool | &held), held)
        });
        if let Some(trade) = trade::best(machine, &request, &placed.settings, &limits) {
            moves = moves.then(&trade, given);
        }
        limits.displaced = false;
    }
    (moves != *aside).then_some(moves)
}

//! Picks the cores for a trade: as many as the step has, among those on offer, and as near to its GPUs as
//! possible.

use std::collections::BTreeMap;

use super::locality::NumaIndex;
use super::moves::Moves;
use super::request::TradableCpus;
use crate::config::Within;
use crate::node::{GpuIndex, Node};
use crate::sys::CpuSet;

/// What steps exchange: a whole core, or one CPU where Slurm hands out single threads.
#[derive(Debug, Clone)]
pub(crate) struct Unit {
    /// The core's position in [`Node::cores`].
    pub core: usize,
    pub cpus: Vec<u32>,
}

impl Unit {
    /// Cuts `cpus` into units of the kind that `step` is made of, in the order of the cores.
    pub fn cut(node: &Node, cpus: &CpuSet, step: &CpuSet) -> Vec<Self> {
        let splits_a_core = node.cores.iter().any(|core| {
            let held = core.threads.iter().filter(|&&cpu| step.contains(cpu));
            (1..core.threads.len()).contains(&held.count())
        });
        let width = if splits_a_core { 1 } else { usize::MAX };
        let mut units = Vec::new();
        for (core, whole) in node.cores.iter().enumerate() {
            let threads = whole.threads.iter().copied();
            let held: Vec<u32> = threads.filter(|&cpu| cpus.contains(cpu)).collect();
            units.extend(held.chunks(width).map(|cpus| Self {
                core,
                cpus: cpus.to_vec(),
            }));
        }
        units
    }

    /// Whether any of the unit's CPUs is in `cpus`.
    pub fn is_in(&self, cpus: &CpuSet) -> bool {
        self.cpus.iter().any(|&cpu| cpus.contains(cpu))
    }

    /// Pairs this unit's CPUs with those of `other`, thread for thread, so that a task's CPU mask keeps its
    /// shape.
    pub fn moving_to<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u32, u32)> + 'a {
        self.cpus.iter().copied().zip(other.cpus.iter().copied())
    }
}

/// The CPUs around the GPUs of one task, or around one GPU of a launcher.
pub(super) struct CpusAroundGpus {
    pub slice: CpuSet,
    pub numa: CpuSet,
    pub socket: CpuSet,
    gpu_numa: Vec<usize>,
}

impl CpusAroundGpus {
    pub fn new(machine: &NumaIndex, slices: &[CpuSet], gpus: &[GpuIndex]) -> Self {
        Self {
            slice: gpus.iter().map(|gpu| &slices[gpu.0]).collect(),
            numa: machine.local_cpus(gpus, Within::Numa),
            socket: machine.local_cpus(gpus, Within::Socket),
            gpu_numa: machine.gpu_numa(gpus),
        }
    }
}

/// Picks a step's new units, one at a time.
pub(super) struct CorePicker<'a> {
    machine: &'a NumaIndex<'a>,
    /// The step's CPUs before the trade.
    own: &'a CpuSet,
    /// The CPUs that tasks can use, which leaves out those of `--threads-per-core`.
    usable: &'a CpuSet,
    /// The CPUs that other GPUs of the job are likely to need.
    wanted: &'a CpuSet,
    /// Each unit on offer, with its NUMA node.
    units: Vec<(Unit, usize)>,
    state: PickerState,
}

/// The part of the picker that is rolled back if a task cannot be served.
#[derive(Clone)]
struct PickerState {
    picked: Vec<bool>,
    /// How many units of each width are still to be picked. A unit is traded only for one as wide,
    /// so that no core is split between steps.
    open: BTreeMap<usize, usize>,
    /// For each NUMA node, the picked CPUs that no task has claimed yet.
    spare: Vec<usize>,
}

impl<'a> CorePicker<'a> {
    pub fn new(
        machine: &'a NumaIndex<'a>,
        tradable: &'a TradableCpus,
        usable: &'a CpuSet,
        wanted: &'a CpuSet,
    ) -> Self {
        let node = machine.node;
        let units: Vec<(Unit, usize)> =
            Unit::cut(node, &(&tradable.job | &tradable.step), &tradable.step)
                .into_iter()
                .filter_map(|unit| {
                    let numa = node.numa_position(node.cores[unit.core].numa)?;
                    Some((unit, numa))
                })
                .collect();
        let mut open = BTreeMap::new();
        for (unit, _) in units.iter().filter(|(unit, _)| unit.is_in(&tradable.step)) {
            *open.entry(unit.cpus.len()).or_default() += 1;
        }
        Self {
            machine,
            own: &tradable.step,
            usable,
            wanted,
            state: PickerState {
                picked: vec![false; units.len()],
                open,
                spare: vec![0; node.numa.len()],
            },
            units,
        }
    }

    /// Picks those of the step's own units that have any of these CPUs.
    pub fn keep(&mut self, cpus: &CpuSet) {
        let kept = cpus & self.own;
        for unit in 0..self.units.len() {
            if self.units[unit].0.is_in(&kept) {
                self.pick(unit);
            }
        }
    }

    /// Makes room for one task on the NUMA nodes of `ideal`, wholly or not at all. Tasks share
    /// cores here, since the step may have too few to give each its own.
    pub fn serve(&mut self, home: &CpusAroundGpus, ideal: &CpuSet) -> bool {
        let before = self.state.clone();
        for (numa, on_node) in self.machine.node.numa.iter().enumerate() {
            if !on_node.cpus.intersects(ideal) {
                continue;
            }
            let cpus = (ideal & &on_node.cpus).len();
            while self.state.spare[numa] < cpus {
                let Some(unit) = self.best(home, |_, on| on == numa) else {
                    self.state = before;
                    return false;
                };
                self.pick(unit);
            }
            self.state.spare[numa] -= cpus;
        }
        true
    }

    /// Lets each of `homes` in turn pick its best unit until the step has enough: first on their
    /// NUMA nodes, then on their sockets, then anywhere.
    pub fn fill(&mut self, homes: &[&CpusAroundGpus]) {
        let reaches: [fn(&CpusAroundGpus, &Unit) -> bool; 3] = [
            |home, unit| unit.is_in(&home.numa),
            |home, unit| unit.is_in(&home.socket),
            |_, _| true,
        ];
        for reaches in reaches {
            let mut hungry = homes.to_vec();
            while !hungry.is_empty() && self.state.open.values().any(|&open| open > 0) {
                hungry.retain(|home| {
                    let best = self.best(home, |unit, _| reaches(home, unit));
                    best.is_some_and(|unit| self.pick(unit))
                });
            }
        }
    }

    /// The moves from the step's own units to the picked ones. An own unit that was picked stays where it is.
    pub fn moves(&self) -> Moves {
        let mut given_up: Vec<&Unit> = Vec::new();
        let mut gained: Vec<&Unit> = Vec::new();
        for ((unit, _), &is_picked) in self.units.iter().zip(&self.state.picked) {
            let is_own = unit.is_in(self.own);
            if is_own && !is_picked {
                given_up.push(unit);
            } else if !is_own && is_picked {
                gained.push(unit);
            }
        }
        given_up.sort_by_key(|unit| unit.cpus.len());
        gained.sort_by_key(|unit| unit.cpus.len());
        let pairs = given_up.into_iter().zip(gained);
        pairs.flat_map(|(from, to)| from.moving_to(to)).collect()
    }

    /// The `allowed` unit that is nearest to `home`, among those that can still be picked.
    fn best(&self, home: &CpusAroundGpus, allowed: impl Fn(&Unit, usize) -> bool) -> Option<usize> {
        let is_open = |&index: &usize| {
            let (unit, numa) = &self.units[index];
            !self.state.picked[index]
                && allowed(unit, *numa)
                && self.state.open.get(&unit.cpus.len()) > Some(&0)
        };
        let rank = |&index: &usize| {
            let (unit, numa) = &self.units[index];
            // Tier 0 is the slice, 1 the NUMA node, 2 the socket, and 3 anywhere else.
            let tiers = [&home.slice, &home.numa, &home.socket];
            let tier = tiers.iter().take_while(|cpus| !unit.is_in(cpus)).count();
            (
                tier,
                tier > 0 && unit.is_in(self.wanted),
                tier > 1 && !unit.is_in(self.own),
                (tier > 1).then(|| self.machine.remoteness(&home.gpu_numa, *numa)),
                self.machine.node.cores[unit.core].l3,
            )
        };
        (0..self.units.len()).filter(is_open).min_by_key(rank)
    }

    /// Picks a unit. Returns false if it is picked already, or the step has enough units of its width.
    fn pick(&mut self, index: usize) -> bool {
        let (unit, numa) = &self.units[index];
        let open = self.state.open.get_mut(&unit.cpus.len());
        let Some(open) = open.filter(|open| **open > 0 && !self.state.picked[index]) else {
            return false;
        };
        *open -= 1;
        self.state.picked[index] = true;
        let usable = unit.cpus.iter().filter(|&&cpu| self.usable.contains(cpu));
        self.state.spare[*numa] += usable.count();
        true
    }
}

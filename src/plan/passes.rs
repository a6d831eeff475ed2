//! The three passes, which settle how many CPUs each task takes from each NUMA node. A task is served from its
//! GPUs' slices if it can be, then from its local NUMA nodes, and otherwise from the nearest others.

use super::locality::NumaIndex;
use super::quota::Group;
use super::request::Task;
use crate::sys::CpuSet;

/// How many CPUs a task takes from one NUMA node. Which CPUs they are is decided later.
#[derive(Debug, Clone, Copy)]
pub(super) struct Part {
    pub numa: usize,
    pub cpus: usize,
    /// Whether they fit in the slices of the task's GPUs.
    pub in_slice: bool,
}

impl Part {
    fn new(numa: usize, cpus: usize, in_slice: bool) -> Self {
        Self {
            numa,
            cpus,
            in_slice,
        }
    }
}

/// The state of the passes: what is still free, and what each task has got.
pub(super) struct Passes<'a> {
    machine: &'a NumaIndex<'a>,
    tasks: &'a [Task],
    gpu_numa: &'a [Vec<usize>],
    /// The free CPUs of each NUMA node.
    supply: Vec<usize>,
    parts: Vec<Vec<Part>>,
}

/// A task's group and class, if its locality is known.
type Slot = Option<(usize, usize)>;

impl<'a> Passes<'a> {
    pub fn new(
        machine: &'a NumaIndex<'a>,
        tasks: &'a [Task],
        gpu_numa: &'a [Vec<usize>],
        supply: Vec<usize>,
    ) -> Self {
        Self {
            machine,
            tasks,
            gpu_numa,
            supply,
            parts: vec![Vec::new(); tasks.len()],
        }
    }

    /// Fills the groups' places, then gives `share` CPUs to each task that is left.
    pub fn run(mut self, mut groups: Vec<Group>, pool: &CpuSet, share: usize) -> Vec<Vec<Part>> {
        let mut slots: Vec<Slot> = vec![None; self.tasks.len()];
        for (index, group) in groups.iter().enumerate() {
            for (class, members) in group.0.iter().enumerate() {
                for &task in &members.tasks {
                    slots[task] = Some((index, class));
                }
            }
        }
        let threads = |&core: &usize| self.machine.node.cores[core].threads_in(pool).count();
        let mut slice_room: Vec<usize> = (self.machine.slices().iter())
            .map(|cores| cores.iter().map(threads).sum())
            .collect();

        self.for_open_places(&mut groups, &slots, |this, task, group, class| {
            this.in_slice(task, group, class, &mut slice_room)
        });
        self.for_open_places(&mut groups, &slots, |this, task, group, class| {
            let gpu_numa = this.gpu_numa;
            this.in_one_of(&gpu_numa[task], task, group, class);
        });
        self.for_open_places(&mut groups, &slots, |this, task, group, class| {
            let nodes = this.nearest_first(task, group.0[class].nodes.clone());
            this.in_one_of(&nodes, task, group, class);
        });
        self.for_open_places(&mut groups, &slots, Self::across_local_nodes);
        self.far(share);
        self.parts
    }

    /// Calls `place` for each task that has no CPUs yet, and whose class has a place left for it.
    fn for_open_places(
        &mut self,
        groups: &mut [Group],
        slots: &[Slot],
        mut place: impl FnMut(&mut Self, usize, &mut Group, usize),
    ) {
        for (task, slot) in slots.iter().enumerate() {
            if let Some((group, class)) = *slot
                && self.parts[task].is_empty()
                && groups[group].0[class].is_open_to(task)
            {
                place(self, task, &mut groups[group], class);
            }
        }
    }

    /// Serves a task from its GPUs' slices on one NUMA node, if they have room.
    fn in_slice(&mut self, task: usize, group: &mut Group, class: usize, slice_room: &mut [usize]) {
        let node = self.machine.node;
        let cpus = group.0[class].cpus_each;
        for &numa in &self.gpu_numa[task] {
            let lives_here =
                |gpu: &usize| node.gpus[*gpu].pci.numa.first() == Some(&node.numa[numa].id);
            let gpus = self.tasks[task].gpus.iter().map(|gpu| gpu.0);
            let gpus: Vec<usize> = gpus.filter(lives_here).collect();
            let fits = gpus.iter().map(|&gpu| slice_room[gpu]).sum::<usize>() >= cpus;
            if fits && self.claim(task, group, class, vec![Part::new(numa, cpus, true)]) {
                let mut rest = cpus;
                for gpu in gpus {
                    let taken = rest.min(slice_room[gpu]);
                    slice_room[gpu] -= taken;
                    rest -= taken;
                }
                return;
            }
        }
    }

    /// Serves a task wholly from the first of these NUMA nodes that can take it.
    fn in_one_of(&mut self, nodes: &[usize], task: usize, group: &mut Group, class: usize) {
        let cpus = group.0[class].cpus_each;
        for &numa in nodes {
            if self.claim(task, group, class, vec![Part::new(numa, cpus, false)]) {
                return;
            }
        }
    }

    /// Splits a task over its local NUMA nodes. It takes the nearest first if that leaves enough for the other
    /// tasks. Otherwise it follows the group's flow, which always leaves enough.
    fn across_local_nodes(&mut self, task: usize, group: &mut Group, class: usize) {
        let nodes = group.0[class].nodes.clone();
        let cpus = group.0[class].cpus_each;
        let nearest = self.nearest_first(task, nodes.clone());
        let parts = gather(
            nearest.into_iter().map(|numa| (numa, self.supply[numa])),
            cpus,
        );
        if !self.claim(task, group, class, parts)
            && let Ok(flow) = group.route(&self.supply)
        {
            let routed = nodes.into_iter().zip(flow[class].iter().copied());
            self.claim(task, group, class, gather(routed, cpus));
        }
    }

    /// Takes one of the class's places, unless that would cost another task its own.
    fn claim(&mut self, task: usize, group: &mut Group, class: usize, parts: Vec<Part>) -> bool {
        if parts.iter().any(|part| part.cpus > self.supply[part.numa]) {
            return false;
        }
        self.take(task, parts);
        group.0[class].places -= 1;
        let others_fit = group.0.len() == 1 || group.route(&self.supply).is_ok();
        if others_fit {
            group.0[class].kept_for.retain(|&it| it != task);
        } else {
            group.0[class].places += 1;
            for part in self.parts[task].drain(..) {
                self.supply[part.numa] += part.cpus;
            }
        }
        others_fit
    }

    /// Gives `share` CPUs to each task that is left: from the nearest NUMA node with room for all of them, or
    /// else from several.
    fn far(&mut self, share: usize) {
        // Tasks of unknown locality gain nothing from any NUMA node, so they choose last.
        let mut left: Vec<usize> = (0..self.tasks.len())
            .filter(|&task| self.parts[task].is_empty())
            .collect();
        left.sort_by_key(|&task| self.gpu_numa[task].is_empty());
        let every = 0..self.supply.len();
        for &task in &left {
            let roomy = every.clone().filter(|&numa| self.supply[numa] >= share);
            if let Some(numa) =
                roomy.min_by_key(|&numa| self.machine.remoteness(&self.gpu_numa[task], numa))
            {
                self.take(task, vec![Part::new(numa, share, false)]);
            }
        }
        for &task in &left {
            if self.parts[task].is_empty() {
                let with_room = every.clone().filter(|&numa| self.supply[numa] > 0);
                let nodes = self.nearest_first(task, with_room.collect());
                let room = nodes.into_iter().map(|numa| (numa, self.supply[numa]));
                self.take(task, gather(room, share));
            }
        }
    }

    fn take(&mut self, task: usize, parts: Vec<Part>) {
        for part in &parts {
            self.supply[part.numa] -= part.cpus;
        }
        self.parts[task] = parts;
    }

    fn nearest_first(&self, task: usize, mut nodes: Vec<usize>) -> Vec<usize> {
        nodes.sort_by_cached_key(|&numa| self.machine.remoteness(&self.gpu_numa[task], numa));
        nodes
    }
}

/// Takes `wanted` CPUs from (NUMA node, available CPUs) pairs, in their order.
fn gather(sources: impl Iterator<Item = (usize, usize)>, mut wanted: usize) -> Vec<Part> {
    let mut parts = Vec::new();
    for (numa, available) in sources {
        let cpus = wanted.min(available);
        if cpus > 0 {
            parts.push(Part::new(numa, cpus, false));
            wanted -= cpus;
        }
    }
    parts
}

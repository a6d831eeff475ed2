//! Which NUMA nodes are local to a task, and how far any other CPU is.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use super::slices;
use crate::config::Within;
use crate::node::{GpuIndex, Node};
use crate::sys::CpuSet;

/// How far a task's farthest CPU is from its GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Locality {
    /// On a GPU's NUMA node.
    Numa,
    /// On a GPU's socket.
    Socket,
    /// On another socket.
    Remote,
    /// The machine does not say, or the GPUs are not known.
    Unknown,
}

impl Locality {
    /// Whether this counts as local.
    pub fn is_within(self, within: Within) -> bool {
        self == Self::Numa || (self == Self::Socket && within == Within::Socket)
    }
}

/// A machine, indexed for planning. NUMA nodes go by their position in [`Node::numa`].
pub struct NumaIndex<'a> {
    pub(super) node: &'a Node,
    /// For each NUMA node, its cores' positions in [`Node::cores`], ordered by L3 group.
    pub(super) cores: Vec<Vec<usize>>,
    sockets: Vec<BTreeSet<u32>>,
    slices: OnceLock<Vec<Vec<usize>>>,
}

impl<'a> NumaIndex<'a> {
    /// Indexes a machine.
    pub fn new(node: &'a Node) -> Self {
        let mut cores = vec![Vec::new(); node.numa.len()];
        let mut sockets = vec![BTreeSet::new(); node.numa.len()];
        for (index, core) in node.cores.iter().enumerate() {
            if let Some(position) = node.numa_position(core.numa) {
                cores[position].push(index);
                sockets[position].insert(core.socket);
            }
        }
        for cores in &mut cores {
            cores.sort_by_key(|&core| node.cores[core].l3);
        }
        Self {
            node,
            cores,
            sockets,
            slices: OnceLock::new(),
        }
    }

    /// For each GPU, the positions in [`Node::cores`] of its slice.
    pub(super) fn slices(&self) -> &[Vec<usize>] {
        self.slices
            .get_or_init(|| slices::of_gpus(self.node, &self.cores))
    }

    /// The NUMA nodes of these GPUs, in the GPUs' order. Empty if any GPU's is unknown.
    pub(super) fn gpu_numa(&self, gpus: &[GpuIndex]) -> Vec<usize> {
        let mut gpu_numa = Vec::new();
        for &gpu in gpus {
            let near = &self.node.gpu(gpu).pci.numa;
            if near.is_empty() {
                return Vec::new();
            }
            for position in near.iter().filter_map(|&id| self.node.numa_position(id)) {
                if !gpu_numa.contains(&position) {
                    gpu_numa.push(position);
                }
            }
        }
        gpu_numa
    }

    /// The NUMA nodes that count as local to these, ascending.
    pub(super) fn local(&self, gpu_numa: &[usize], within: Within) -> Vec<usize> {
        let mut local: Vec<usize> = match within {
            Within::Numa => gpu_numa.to_vec(),
            Within::Socket => (0..self.cores.len())
                .filter(|&numa| self.on_socket_of(gpu_numa, numa))
                .collect(),
        };
        local.sort_unstable();
        local
    }

    /// A sort key that puts the NUMA nodes nearest to `gpu_numa` first. Firmware often gives all NUMA nodes of
    /// a socket the same distance. The one with the closest number then comes first, as in vendors' own
    /// layouts.
    pub(super) fn remoteness(&self, gpu_numa: &[usize], numa: usize) -> (u32, bool, usize) {
        let distance = |&home: &usize| {
            *self.node.numa[home]
                .distances
                .get(numa)
                .unwrap_or(&u32::MAX)
        };
        let gap = gpu_numa
            .iter()
            .map(|it| it.abs_diff(numa))
            .min()
            .unwrap_or(0);
        (
            gpu_numa.iter().map(distance).min().unwrap_or(0),
            !self.on_socket_of(gpu_numa, numa),
            gap,
        )
    }

    /// How far the farthest of `cpus` is from the nearest of `gpus`.
    pub fn locality(&self, gpus: &[GpuIndex], cpus: &CpuSet) -> Locality {
        let gpu_numa = self.gpu_numa(gpus);
        if gpu_numa.is_empty() {
            return Locality::Unknown;
        }
        let far = cpus - &self.cpus(&gpu_numa);
        if far.is_empty() {
            return if cpus.is_empty() {
                Locality::Unknown
            } else {
                Locality::Numa
            };
        }
        if far.is_subset(&self.cpus(&self.local(&gpu_numa, Within::Socket))) {
            Locality::Socket
        } else {
            Locality::Remote
        }
    }

    /// Whether a task has only CPUs that count as local.
    pub fn is_local(&self, task: &super::Task, within: Within) -> bool {
        self.locality(&task.gpus, &task.cpus).is_within(within)
    }

    /// The positions in [`Node::cores`] of these GPUs' slices.
    pub(super) fn slice_of(&self, gpus: &[GpuIndex]) -> impl Iterator<Item = usize> {
        gpus.iter().flat_map(|gpu| &self.slices()[gpu.0]).copied()
    }

    /// The CPUs that count as local to these GPUs. Empty if that is unknown.
    pub fn local_cpus(&self, gpus: &[GpuIndex], within: Within) -> CpuSet {
        self.cpus(&self.local(&self.gpu_numa(gpus), within))
    }

    pub(super) fn cpus(&self, nodes: &[usize]) -> CpuSet {
        nodes.iter().map(|&it| &self.node.numa[it].cpus).collect()
    }

    fn on_socket_of(&self, gpu_numa: &[usize], numa: usize) -> bool {
        let shared = |socket: &u32| gpu_numa.iter().any(|&it| self.sockets[it].contains(socket));
        !self.sockets[numa].is_empty() && self.sockets[numa].iter().all(shared)
    }
}

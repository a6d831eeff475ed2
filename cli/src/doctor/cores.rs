//! Cores as Slurm numbers them, which is hwloc's logical order and not the kernel's.

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::node::{Core, Gpu, Node};

use super::cluster::{Cluster, field};

/// A node's cores, by Slurm's number.
pub struct Cores<'a>(Vec<&'a Core>);

impl<'a> Cores<'a> {
    /// hwloc walks its tree depth first, and orders siblings by their first CPU.
    pub fn of(node: &'a Node) -> Self {
        let first = |same: &dyn Fn(&Core) -> bool| node.cores.iter().position(same);
        let mut cores: Vec<&Core> = node.cores.iter().collect();
        cores.sort_by_cached_key(|core| {
            let numa = first(&|other| other.numa == core.numa);
            let l3 = first(&|other| other.l3 == core.l3);
            // Whichever of the two holds the other begins no later.
            (core.socket, numa.min(l3), numa.max(l3))
        });
        Self(cores)
    }

    pub fn all(&self) -> CpuSet {
        (0..self.0.len() as u32).collect()
    }

    /// The cores of a GPU's NUMA nodes. Empty if those are unknown.
    pub fn near(&self, gpu: &Gpu) -> CpuSet {
        let numbered = (0..).zip(&self.0);
        numbered
            .filter(|(_, core)| gpu.pci.numa.contains(&core.numa))
            .map(|(n, _)| n)
            .collect()
    }

    /// The cores in each NUMA node, if all have equally many, as Slurm requires of sockets.
    pub fn per_numa_node(&self) -> Option<u32> {
        let mut sizes = self.0.chunk_by(|a, b| a.numa == b.numa).map(<[_]>::len);
        let size = sizes.next()?;
        sizes.all(|other| other == size).then_some(size as u32)
    }

    /// The cores in what Slurm takes for a socket: the finest grain at which it ties cores to GPUs.
    pub fn per_socket(&self, cluster: &Cluster) -> u32 {
        let configured = cluster
            .node()
            .and_then(|(_, full)| field(&full, "CoresPerSocket")?.parse().ok());
        let by_l3 = cluster.lists("SlurmdParameters", "l3cache_as_socket");
        let by_numa = cluster.lists("SlurmdParameters", "numa_node_as_socket");
        let together = |a: &&Core, b: &&Core| {
            a.socket == b.socket && (!by_l3 || a.l3 == b.l3) && (!by_numa || a.numa == b.numa)
        };
        let detected = self
            .0
            .chunk_by(together)
            .next()
            .map(|socket| socket.len() as u32);
        configured
            .or(detected)
            .unwrap_or(1)
            .clamp(1, self.0.len().max(1) as u32)
    }
}

/// Every core of the sockets that hold any of these.
pub fn whole_sockets(cores: &CpuSet, per_socket: u32) -> CpuSet {
    let mut firsts: Vec<u32> = cores.iter().map(|core| core - core % per_socket).collect();
    firsts.dedup();
    firsts
        .into_iter()
        .flat_map(|first| first..first + per_socket)
        .collect()
}

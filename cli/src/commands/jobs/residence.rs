//! Where a process's threads may run, and where its pages are.

use std::collections::BTreeMap;

use gpu_affinity_core::node::{Gpu, Node, NumaId};
use gpu_affinity_core::sys::process::{Mapping, status, threads};
use gpu_affinity_core::sys::{CpuSet, Directory, Files, Pid};

/// The KiB of a process's anonymous memory on each NUMA node.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Memory(BTreeMap<NumaId, u64>);

/// The CPUs on which a process's threads may run. Empty if it has ended.
///
/// AMD's runtime gives its own threads the whole `cpuset`, whatever the process has. So threads with the
/// whole `cpuset` are ignored, unless the main thread has it too.
pub fn cpus(files: &Directory, pid: Pid, cpuset: &CpuSet) -> CpuSet {
    let of_thread = |thread| status::<CpuSet>(files, pid, thread, "Cpus_allowed_list");
    let mut masks: Vec<CpuSet> = threads(files, pid)
        .into_iter()
        .filter_map(of_thread)
        .collect();
    if of_thread(pid).is_some_and(|main| !cpuset.is_subset(&main)) {
        masks.retain(|mask| !cpuset.is_subset(mask));
    }
    masks.iter().collect()
}

/// The NUMA nodes that count as near to a GPU. On Grace, the GPU's own memory is such a NUMA node.
pub fn near_memory(machine: &dyn Files, node: &Node, gpu: &Gpu) -> Vec<NumaId> {
    let may_have_own = node.numa.iter().any(|it| it.cpus.is_empty());
    let own = if may_have_own {
        gpu.own_numa(machine)
    } else {
        None
    };
    gpu.pci.numa.iter().copied().chain(own).collect()
}

impl Memory {
    pub fn read(files: &Directory, pid: Pid) -> Option<Self> {
        Mapping::read_all(files, pid).map(Self::of)
    }

    fn of(mappings: Vec<Mapping>) -> Self {
        let mut memory = Self::default();
        // A mapping that also has pages of a file is skipped: numa_maps does not say where its anonymous
        // pages are.
        let is_anonymous = |it: &&Mapping| {
            it.is_shared || it.anonymous == it.pages.iter().map(|it| it.1).sum::<u64>()
        };
        for mapping in mappings.iter().filter(is_anonymous) {
            for &(numa, pages) in &mapping.pages {
                *memory.0.entry(NumaId(numa)).or_default() += pages * mapping.page_kib;
            }
        }
        memory
    }

    /// The total over all NUMA nodes.
    pub fn kib(&self) -> u64 {
        self.0.values().sum()
    }

    /// The share of the memory that is on these NUMA nodes, to a hundredth. `None` if the process has no memory.
    pub fn share_on(&self, nodes: &[NumaId]) -> Option<f64> {
        let near = self.0.iter().filter(|(numa, _)| nodes.contains(numa));
        let near: u64 = near.map(|(_, kib)| kib).sum();
        let all = self.kib();
        (all > 0).then(|| (100.0 * near as f64 / all as f64).round() / 100.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(maps: &str) -> Memory {
        Memory::of(maps.lines().filter_map(Mapping::parse).collect())
    }

    #[test]
    fn anonymous_pages_count_by_their_size() {
        let memory = parse(
            "5600 default file=/usr/bin/python mapped=900 N0=900 kernelpagesize_kB=4\n\
            5700 default file=/usr/bin/python anon=2 dirty=2 mapped=70 N0=68 N3=2 kernelpagesize_kB=4\n\
            5800 prefer (many):1,3 heap anon=1024 dirty=1024 N1=512 N3=512 kernelpagesize_kB=4\n\
            7f00 default file=/anon_hugepage\\040(deleted) huge anon=2 dirty=2 N3=2 kernelpagesize_kB=2048\n",
        );
        assert_eq!(memory.share_on(&[NumaId(3)]), Some(0.75));
        assert_eq!(memory.share_on(&[NumaId(0)]), Some(0.0));
        let pinned = "7e00 default file=/dev/zero\\040(deleted) dirty=9 N0=9 kernelpagesize_kB=4\n7f00 default anon=1 N3=1";
        assert_eq!(parse(pinned).share_on(&[NumaId(3)]), Some(0.1));
        assert_eq!(parse("").share_on(&[NumaId(0)]), None);
    }
}

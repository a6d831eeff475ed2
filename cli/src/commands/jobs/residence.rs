//! Where a process's threads may run, and where its pages are.

use std::collections::BTreeMap;

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::node::{Directory, Files, NumaId};
use gpu_affinity_core::worker::process::{Pid, threads};

use super::scan::field;

/// Enough for half a million mappings.
const MAPS_BYTES: usize = 64 << 20;

/// The KiB of a process's anonymous memory on each NUMA node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Memory(BTreeMap<NumaId, u64>);

/// The CPUs on which any of a process's threads may run. Empty if it has ended.
pub fn cpus(files: &Directory, pid: Pid) -> CpuSet {
    let of_thread = |thread| {
        let status = files
            .text(&format!("proc/{pid}/task/{thread}/status"))
            .ok()?;
        field(&status, "Cpus_allowed_list:")?.parse().ok()
    };
    let masks: Vec<CpuSet> = threads(files, pid)
        .into_iter()
        .filter_map(of_thread)
        .collect();
    masks.iter().collect()
}

impl Memory {
    /// The kernel walks the process's page tables for this, and holds its memory lock for reading.
    pub fn read(files: &Directory, pid: Pid) -> Option<Self> {
        let maps = files
            .read(&format!("proc/{pid}/numa_maps"), MAPS_BYTES)
            .ok()?;
        (maps.len() < MAPS_BYTES).then(|| Self::parse(&String::from_utf8_lossy(&maps)))
    }

    fn parse(maps: &str) -> Self {
        let mut memory = Self::default();
        for line in maps.lines().filter(|line| line.contains(" anon=")) {
            let pairs = line.split(' ').filter_map(|word| word.split_once('='));
            let numbers: BTreeMap<&str, u64> = pairs
                .filter_map(|(key, it)| Some((key, it.parse().ok()?)))
                .collect();
            let nodes = || {
                let numa = |key: &str| key.strip_prefix('N')?.parse().ok().map(NumaId);
                numbers
                    .iter()
                    .filter_map(move |(key, &pages)| Some((numa(key)?, pages)))
            };
            // Where a mapping also has a file's pages, the line does not say which are where.
            if numbers.get("anon") != Some(&nodes().map(|(_, pages)| pages).sum()) {
                continue;
            }
            let page_kib = numbers.get("kernelpagesize_kB").unwrap_or(&4);
            nodes()
                .for_each(|(numa, pages)| *memory.0.entry(numa).or_default() += pages * page_kib);
        }
        memory
    }

    /// The share of it on these NUMA nodes, to a hundredth. `None` if there is none anywhere.
    pub fn share_on(&self, nodes: &[NumaId]) -> Option<f64> {
        let near = self.0.iter().filter(|(numa, _)| nodes.contains(numa));
        let (near, all) = (
            near.map(|(_, kib)| kib).sum::<u64>(),
            self.0.values().sum::<u64>(),
        );
        (all > 0).then(|| (100.0 * near as f64 / all as f64).round() / 100.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anonymous_pages_count_by_their_size() {
        let memory = Memory::parse(
            "5600 default file=/usr/bin/python mapped=900 N0=900 kernelpagesize_kB=4\n\
            5700 default file=/usr/bin/python anon=2 dirty=2 mapped=70 N0=68 N3=2 kernelpagesize_kB=4\n\
            5800 prefer (many):1,3 heap anon=1024 dirty=1024 N1=512 N3=512 kernelpagesize_kB=4\n\
            7f00 default file=/anon_hugepage\\040(deleted) huge anon=2 dirty=2 N3=2 kernelpagesize_kB=2048\n",
        );
        assert_eq!(memory.share_on(&[NumaId(3)]), Some(0.75));
        assert_eq!(memory.share_on(&[NumaId(0)]), Some(0.0));
        assert_eq!(Memory::parse("").share_on(&[NumaId(0)]), None);
    }
}

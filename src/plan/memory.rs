//! The memory policy that goes with a task's CPUs.

use crate::config::Mem;
use crate::node::Node;
use crate::sys::CpuSet;
use crate::sys::memory::MemoryPolicy;

/// The policy that `mem=` asks for. A policy that covers every NUMA node would change nothing, and is not set.
pub(super) fn for_word(node: &Node, cpus: &CpuSet, mem: Mem) -> MemoryPolicy {
    let with_memory = node.numa.iter().filter(|numa| numa.has_memory).count();
    if memory_near(node, cpus).len() < with_memory {
        next_to(node, cpus, mem)
    } else {
        MemoryPolicy::None
    }
}

/// A policy of this kind on the NUMA nodes of these CPUs.
pub(super) fn next_to(node: &Node, cpus: &CpuSet, mem: Mem) -> MemoryPolicy {
    let near = memory_near(node, cpus);
    if near.is_empty() {
        return MemoryPolicy::None;
    }
    match mem {
        Mem::Preferred => MemoryPolicy::Preferred(near),
        Mem::Bind => MemoryPolicy::Bind(near),
        Mem::Local => MemoryPolicy::Local,
        Mem::Off => MemoryPolicy::None,
    }
}

/// The numbers of the NUMA nodes that hold these CPUs' memory.
fn memory_near(node: &Node, cpus: &CpuSet) -> CpuSet {
    let with_memory = || node.numa.iter().enumerate().filter(|it| it.1.has_memory);
    let mut nodes = Vec::new();
    for home in node.numa_nodes_of(cpus) {
        if home.has_memory {
            nodes.push(home.id);
            continue;
        }
        // A NUMA node without memory uses the nearest one that has some. Those without CPUs, such as a GPU's
        // own memory, come last.
        let remoteness = |(position, numa): &(usize, &crate::node::NumaNode)| {
            (
                numa.cpus.is_empty(),
                home.distances.get(*position).copied(),
                numa.id.0.abs_diff(home.id.0),
            )
        };
        nodes.extend(with_memory().min_by_key(remoteness).map(|it| it.1.id));
    }
    nodes.into_iter().map(|id| id.0).collect()
}

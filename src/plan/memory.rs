//! The memory policy that goes with a task's CPUs.

use std::fmt;

use crate::config::Mem;
use crate::cpuset::{CpuSet, ranges};
use crate::node::{Node, NumaId};
use crate::os::memory::KernelPolicy;

/// A kind of memory policy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MemoryPolicy {
    /// No policy: pages come from the node of the CPU that first touches them.
    #[default]
    None,
    /// These nodes first, then any.
    Preferred,
    /// These nodes only.
    Bind,
    /// Pages are spread over these nodes. Read back from the kernel, never planned.
    Interleave,
}

impl fmt::Display for MemoryPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Preferred => "preferred",
            Self::Bind => "bind",
            Self::Interleave => "interleave",
        })
    }
}

/// A memory policy and its NUMA nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Memory {
    /// The kind.
    pub policy: MemoryPolicy,
    /// Its nodes, ascending.
    pub nodes: Vec<NumaId>,
}

/// `preferred:3`, or `none`.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.policy {
            MemoryPolicy::None => self.policy.fmt(f),
            policy => write!(f, "{policy}:{}", ranges(self.nodes.iter().map(|id| id.0))),
        }
    }
}

impl From<&Memory> for KernelPolicy {
    fn from(memory: &Memory) -> Self {
        let nodes = memory.nodes.iter().map(|id| id.0).collect();
        match memory.policy {
            MemoryPolicy::None => Self::None,
            MemoryPolicy::Preferred => Self::Preferred(nodes),
            MemoryPolicy::Bind => Self::Bind(nodes),
            MemoryPolicy::Interleave => Self::Interleave(nodes),
        }
    }
}

/// The policy that `mem=` asks for. One on every node would change nothing, and is not set.
pub(super) fn for_word(node: &Node, cpus: &CpuSet, mem: Mem) -> Memory {
    let policy = match mem {
        Mem::Preferred => MemoryPolicy::Preferred,
        Mem::Bind => MemoryPolicy::Bind,
        Mem::Off => return Memory::default(),
    };
    let memory = next_to(node, cpus, policy);
    let mut with_memory = node.numa.iter().filter(|numa| numa.has_memory);
    if with_memory.nth(memory.nodes.len()).is_some() {
        memory
    } else {
        Memory::default()
    }
}

/// A policy on the NUMA nodes of these CPUs.
pub(super) fn next_to(node: &Node, cpus: &CpuSet, policy: MemoryPolicy) -> Memory {
    let with_memory = || {
        node.numa
            .iter()
            .enumerate()
            .filter(|(_, numa)| numa.has_memory)
    };
    let mut nodes = Vec::new();
    for home in node.numa_nodes_of(cpus) {
        if home.has_memory {
            nodes.push(home.id);
            continue;
        }
        // A node without memory borrows from the nearest that has some, and not from a GPU's.
        let remoteness = |(position, numa): &(usize, &crate::node::NumaNode)| {
            (
                numa.cpus.is_empty(),
                home.distances.get(*position).copied(),
                numa.id.0.abs_diff(home.id.0),
            )
        };
        nodes.extend(
            with_memory()
                .min_by_key(remoteness)
                .map(|(_, numa)| numa.id),
        );
    }
    nodes.sort_unstable();
    nodes.dedup();
    if nodes.is_empty() {
        return Memory::default();
    }
    Memory { policy, nodes }
}

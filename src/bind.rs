//! Applying a placement to this process, and reading back what the kernel made of it.
#![forbid(unsafe_code)]

use std::io;

use crate::cpuset::CpuSet;
use crate::node::{Driver, GpuIndex, Node, NumaId};
use crate::plan::{Memory, MemoryPolicy, Placement};
use crate::sys;

/// Linux 5.15 and later.
const MPOL_PREFERRED_MANY: i32 = 5;
/// Linux 6.9 and later.
const MPOL_WEIGHTED_INTERLEAVE: i32 = 6;
/// The mode's low bits. The high ones are flags.
const MODE_BITS: i32 = 0xff;

/// The GPUs that this process can open. `None` if a GPU's device file is not known, since then no
/// runtime's numbers can be followed.
pub fn openable(node: &Node) -> Option<Vec<GpuIndex>> {
    let mut openable = Vec::new();
    for gpu in node.gpu_indices() {
        match node.gpu(gpu).device_file() {
            Some(path) => openable.extend(sys::access(&path).is_ok().then_some(gpu)),
            // KFD hides a GPU that the device cgroup denies.
            None if node.gpu(gpu).driver == Driver::Amd(None) => {}
            None => return None,
        }
    }
    Some(openable)
}

/// The CPUs of a process; 0 is this one.
pub fn cpus_of(pid: i32) -> io::Result<CpuSet> {
    sys::affinity(pid)
}

/// Binds a process to exactly these CPUs; 0 is this one.
pub fn set_cpus(pid: i32, cpus: &CpuSet) -> io::Result<()> {
    sys::set_affinity(pid, cpus)?;
    // The kernel drops, in silence, what the cpuset does not allow.
    match cpus_of(pid)? {
        got if got == *cpus => Ok(()),
        got => Err(io::Error::other(format!(
            "asked for CPUs {cpus}, but the kernel gave {got}"
        ))),
    }
}

/// This process's memory policy.
pub fn memory() -> io::Result<Memory> {
    let (mode, nodes) = match sys::memory_policy() {
        // A kernel without NUMA.
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Memory::default()),
        other => other?,
    };
    let policy = match mode & MODE_BITS {
        _ if nodes.is_empty() => MemoryPolicy::None,
        libc::MPOL_BIND => MemoryPolicy::Bind,
        libc::MPOL_INTERLEAVE | MPOL_WEIGHTED_INTERLEAVE => MemoryPolicy::Interleave,
        _ => MemoryPolicy::Preferred,
    };
    Ok(Memory {
        policy,
        nodes: nodes.iter().map(NumaId).collect(),
    })
}

/// Gives this process a placement's CPUs, if `binds_cpus`, and its memory policy. On an error the
/// process keeps both as they were.
pub fn apply(placement: &Placement, binds_cpus: bool) -> io::Result<()> {
    let before = cpus_of(0)?;
    let bound = if binds_cpus {
        set_cpus(0, &placement.cpus)
    } else {
        Ok(())
    };
    let applied =
        bound.and_then(|()| set_memory(&placement.memory, sys::set_memory_policy, memory));
    if applied.is_err() {
        sys::set_affinity(0, &before)?;
    }
    applied
}

fn set_memory(
    wanted: &Memory,
    set: impl Fn(i32, &CpuSet) -> io::Result<()>,
    get: impl Fn() -> io::Result<Memory>,
) -> io::Result<()> {
    let nodes: CpuSet = wanted.nodes.iter().map(|id| id.0).collect();
    let mode = match wanted.policy {
        MemoryPolicy::None | MemoryPolicy::Interleave => return Ok(()),
        MemoryPolicy::Bind => libc::MPOL_BIND,
        MemoryPolicy::Preferred if nodes.len() == 1 => libc::MPOL_PREFERRED,
        MemoryPolicy::Preferred => MPOL_PREFERRED_MANY,
    };
    let clear = || set(libc::MPOL_DEFAULT, &CpuSet::default());
    match set(mode, &nodes) {
        // An older kernel can prefer only one node. With no policy, pages come from the node of
        // the CPU that touches them, which is one of those wanted.
        Err(error) if mode == MPOL_PREFERRED_MANY && error.raw_os_error() == Some(libc::EINVAL) => {
            clear()
        }
        Err(error) => Err(io::Error::other(format!(
            "cannot set memory policy {wanted}: {error}"
        ))),
        Ok(()) => match get()? {
            got if got == *wanted => Ok(()),
            got => clear().and(Err(io::Error::other(format!(
                "asked for memory policy {wanted}, but the kernel gave {got}"
            )))),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn a_kernel_without_preferred_many_gets_no_policy() {
        let calls = RefCell::new(Vec::new());
        let old_kernel = |mode, _: &CpuSet| {
            calls.borrow_mut().push(mode);
            if mode >= 5 {
                Err(io::Error::from_raw_os_error(libc::EINVAL))
            } else {
                Ok(())
            }
        };
        let wanted = Memory {
            policy: MemoryPolicy::Preferred,
            nodes: vec![NumaId(1), NumaId(3)],
        };
        set_memory(&wanted, old_kernel, || Ok(Memory::default())).unwrap();
        assert_eq!(*calls.borrow(), [5, libc::MPOL_DEFAULT]);
    }

    #[test]
    fn cpus_that_the_kernel_drops_are_an_error() {
        let mut cpus = cpus_of(0).unwrap();
        cpus.insert(16_000);
        assert!(
            set_cpus(0, &cpus)
                .unwrap_err()
                .to_string()
                .contains("but the kernel gave")
        );
    }
}

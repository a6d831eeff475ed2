//! This process's memory policy.
#![forbid(unsafe_code)]

use std::{fmt, io};

use super::calls;
use crate::sys::cpuset::CpuSet;

/// Linux 5.15 and later.
const MPOL_PREFERRED_MANY: i32 = 5;
/// Linux 6.9 and later.
const MPOL_WEIGHTED_INTERLEAVE: i32 = 6;
/// The mode's low bits. The high ones are flags.
const MODE_BITS: i32 = 0xff;

/// A memory policy as the kernel has it. The sets hold NUMA nodes' numbers.
#[derive(Debug, Clone, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum MemoryPolicy {
    /// None is set.
    #[default]
    None,
    /// Pages come from wherever the thread runs.
    Local,
    /// These NUMA nodes first, then any.
    Preferred(CpuSet),
    /// Pages come from these NUMA nodes only.
    Bind(CpuSet),
    /// Pages are spread over these NUMA nodes.
    Interleave(CpuSet),
}

impl MemoryPolicy {
    /// The policy's name in tables and in JSON.
    pub fn word(&self) -> &'static str {
        self.into()
    }

    /// The NUMA nodes that it names.
    pub fn numa_nodes(&self) -> CpuSet {
        match self {
            Self::None | Self::Local => CpuSet::default(),
            Self::Preferred(nodes) | Self::Bind(nodes) | Self::Interleave(nodes) => nodes.clone(),
        }
    }
}

/// `preferred:3`, `local` or `none`.
impl fmt::Display for MemoryPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.numa_nodes() {
            nodes if nodes.is_empty() => f.write_str(self.word()),
            nodes => write!(f, "{}:{nodes}", self.word()),
        }
    }
}

/// Reads the policy.
pub fn get() -> io::Result<MemoryPolicy> {
    let (mode, nodes) = match calls::memory_policy() {
        // A kernel without NUMA.
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(MemoryPolicy::None),
        other => other?,
    };
    Ok(match mode & MODE_BITS {
        libc::MPOL_DEFAULT => MemoryPolicy::None,
        // Before Linux 5.14 the local policy reads as a preference for no NUMA node.
        _ if nodes.is_empty() => MemoryPolicy::Local,
        libc::MPOL_BIND => MemoryPolicy::Bind(nodes),
        libc::MPOL_INTERLEAVE | MPOL_WEIGHTED_INTERLEAVE => MemoryPolicy::Interleave(nodes),
        _ => MemoryPolicy::Preferred(nodes),
    })
}

/// Sets the policy, and reads it back. [`MemoryPolicy::None`] leaves it as it is.
pub fn set(wanted: &MemoryPolicy) -> io::Result<()> {
    set_with(wanted, calls::set_memory_policy, get)
}

fn set_with(
    wanted: &MemoryPolicy,
    set: impl Fn(i32, &CpuSet) -> io::Result<()>,
    get: impl Fn() -> io::Result<MemoryPolicy>,
) -> io::Result<()> {
    let mode = match wanted {
        MemoryPolicy::None => return Ok(()),
        MemoryPolicy::Local => libc::MPOL_LOCAL,
        MemoryPolicy::Bind(_) => libc::MPOL_BIND,
        MemoryPolicy::Interleave(_) => libc::MPOL_INTERLEAVE,
        MemoryPolicy::Preferred(nodes) if nodes.len() == 1 => libc::MPOL_PREFERRED,
        MemoryPolicy::Preferred(_) => MPOL_PREFERRED_MANY,
    };
    let clear = || set(libc::MPOL_DEFAULT, &CpuSet::default());
    match set(mode, &wanted.numa_nodes()) {
        // An older kernel can prefer only one NUMA node. With no policy, a page comes from the NUMA
        // node of the CPU that touches it, which is one of the wanted NUMA nodes.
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
        let wanted = MemoryPolicy::Preferred([1, 3].into_iter().collect());
        set_with(&wanted, old_kernel, || Ok(MemoryPolicy::None)).unwrap();
        assert_eq!(*calls.borrow(), [5, libc::MPOL_DEFAULT]);
    }
}

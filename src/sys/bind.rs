//! A process's CPU affinity.
#![forbid(unsafe_code)]

use std::io;

use super::{calls, limits};
use crate::sys::cpuset::CpuSet;

/// The CPUs of a process; 0 is this one.
pub fn cpus_of(pid: i32) -> io::Result<CpuSet> {
    calls::affinity(pid)
}

/// Binds a process to exactly these CPUs; 0 is this one.
pub fn set_cpus(pid: i32, cpus: &CpuSet) -> io::Result<()> {
    calls::set_affinity(pid, cpus)?;
    // The kernel drops, in silence, what the cpuset does not allow.
    match cpus_of(pid)? {
        got if got == *cpus => Ok(()),
        got => Err(io::Error::other(format!(
            "asked for CPUs {cpus}, but the kernel gave {got}"
        ))),
    }
}

/// All the CPUs that this process's cpuset now allows.
pub fn whole_cpuset() -> io::Result<CpuSet> {
    let own = cpus_of(0)?;
    calls::set_affinity(0, &every_cpu())?;
    let whole = cpus_of(0)?;
    give_back(0, &own, &whole)?;
    Ok(whole)
}

/// Gives a thread a CPU mask that it had before. `whole` is its whole cpuset.
///
/// From Linux 6.2 the kernel remembers the CPU mask that was asked for, and keeps a thread within that
/// mask when its cpuset grows. So a thread that had the whole cpuset asks for every CPU.
pub fn give_back(thread: i32, cpus: &CpuSet, whole: &CpuSet) -> io::Result<()> {
    if cpus == whole {
        calls::set_affinity(thread, &every_cpu())
    } else {
        calls::set_affinity(thread, cpus)
    }
}

/// Moves a runnable thread onto one of the `brief` CPUs, and gives it its `real` CPU mask back at once.
/// False if the thread no longer had that mask. A mask that the program sets in between is left as it is.
pub fn steer(thread: i32, brief: &CpuSet, real: &CpuSet, whole: &CpuSet) -> io::Result<bool> {
    if cpus_of(thread)? != *real {
        return Ok(false);
    }
    calls::set_affinity(thread, brief)?;
    let found = cpus_of(thread)?;
    // The cpuset may have shrunk meanwhile.
    if found == *brief || found == brief & &whole_cpuset()? {
        give_back(thread, real, whole)?;
    }
    Ok(true)
}

fn every_cpu() -> CpuSet {
    CpuSet::from_words(vec![u64::MAX; limits::CPUS as usize / 64])
}

#[cfg(test)]
mod tests {
    use super::*;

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

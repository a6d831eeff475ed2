//! The system calls that neither the standard library nor rustix makes safe.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::{io, ptr, slice};

use libc::{c_int, c_long};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::cpuset::CpuSet;
use super::limits;

/// Turns a C return value into a result.
pub fn check<T: Into<i64> + Copy>(value: T) -> io::Result<T> {
    if value.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(value)
    }
}

/// Ends this process at once. A forked child must not run its parent's exit handlers.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` takes any code and does not return.
    unsafe { libc::_exit(code) }
}

/// A type that processes can share.
///
/// # Safety
/// Zeroed memory is a value of it, and it is changed only by atomic operations.
pub unsafe trait Shared {}
// SAFETY: it is an atomic integer.
unsafe impl Shared for AtomicU8 {}
// SAFETY: likewise.
unsafe impl Shared for AtomicU32 {}

/// Zeroed memory that forked children share. Only the pages that are touched take room, and it stays
/// mapped until the process ends or calls `exec`.
pub fn shared_memory<T: Shared>(count: usize) -> io::Result<&'static [T]> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::NORESERVE;
    let bytes = count.max(1).saturating_mul(size_of::<T>());
    // SAFETY: a new anonymous mapping disturbs no other memory.
    let start = unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, flags) }?;
    // SAFETY: the mapping is page-aligned, zeroed, of this length and never unmapped.
    Ok(unsafe { slice::from_raw_parts(start.cast(), count) })
}

/// The paths that a pattern matches, by the C library's rules and in its order, as Slurm has them.
pub fn glob(pattern: &Path) -> Vec<PathBuf> {
    let Ok(pattern) = CString::new(pattern.as_os_str().as_bytes()) else {
        return Vec::new();
    };
    // SAFETY: all zeroes is an empty `glob_t`.
    let mut found: libc::glob_t = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live locals. On an error the list stays empty.
    unsafe { libc::glob(pattern.as_ptr(), 0, None, &mut found) };
    let path = |index| {
        // SAFETY: `gl_pathv` has `gl_pathc` entries.
        let entry = unsafe { *found.gl_pathv.wrapping_add(index) };
        // SAFETY: each is a C string until `globfree`.
        PathBuf::from(OsStr::from_bytes(
            unsafe { CStr::from_ptr(entry) }.to_bytes(),
        ))
    };
    let paths = (0..found.gl_pathc).map(path).collect();
    // SAFETY: `found` came from `glob`, and is not used again.
    unsafe { libc::globfree(&mut found) };
    paths
}

/// The CPUs that a process may run on; 0 is the calling thread.
pub(crate) fn affinity(pid: i32) -> io::Result<CpuSet> {
    let mut words = vec![0u64; limits::CPUS as usize / 64];
    // SAFETY: the kernel writes at most the given number of bytes, which is the size of `words`.
    check(unsafe {
        libc::syscall(
            libc::SYS_sched_getaffinity,
            pid,
            words.len() * 8,
            words.as_mut_ptr(),
        )
    })?;
    // The clone allocates only as many words as the CPU mask needs.
    Ok(CpuSet::from_words(words).clone())
}

/// Sets the CPUs that a process may run on. The raw call has no limit of 1,024.
pub(crate) fn set_affinity(pid: i32, cpus: &CpuSet) -> io::Result<()> {
    let words = cpus.words();
    let (bytes, mask) = (words.len() * 8, words.as_ptr());
    // SAFETY: the kernel reads the given number of bytes, which is the size of `words`.
    check(unsafe { libc::syscall(libc::SYS_sched_setaffinity, pid, bytes, mask) }).map(drop)
}

const NODE_WORDS: usize = limits::NUMA_NODES as usize / 64;
/// The kernel's calls take one more than the number of bits.
const MAX_NODE: c_long = limits::NUMA_NODES as c_long + 1;

/// The calling thread's memory policy: its mode, and its NUMA nodes as a bit set.
pub(crate) fn memory_policy() -> io::Result<(c_int, CpuSet)> {
    let mut mode: c_int = 0;
    let mut words = [0u64; NODE_WORDS];
    // SAFETY: the kernel writes one int, and `MAX_NODE - 1` bits, which is the size of `words`.
    check(unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut mode,
            words.as_mut_ptr(),
            MAX_NODE,
            0usize,
            0usize,
        )
    })?;
    Ok((mode, CpuSet::from_words(words.to_vec())))
}

/// Sets the calling thread's memory policy, which `exec` keeps.
pub(crate) fn set_memory_policy(mode: c_int, nodes: &CpuSet) -> io::Result<()> {
    let mut words = [0u64; NODE_WORDS];
    for (word, bits) in words.iter_mut().zip(nodes.words()) {
        *word = *bits;
    }
    // SAFETY: the kernel reads `MAX_NODE - 1` bits, which is the size of `words`.
    check(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, words.as_ptr(), MAX_NODE) })
        .map(drop)
}

/// Moves a process's pages to a NUMA node, or with `None` only asks. The answer is each page's NUMA
/// node afterwards, or a negative error number.
pub fn move_pages(pid: i32, addresses: &[usize], to: Option<u32>) -> io::Result<Vec<i32>> {
    /// Moves only the pages that no other process maps.
    const MPOL_MF_MOVE: c_int = 2;
    let targets = to.map(|numa| vec![numa as c_int; addresses.len()]);
    let mut found = vec![-libc::EBUSY; addresses.len()];
    // SAFETY: each array has the given length. The addresses are the other process's, and are not
    // followed in this one.
    check(unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            pid,
            addresses.len(),
            addresses.as_ptr(),
            targets.as_ref().map_or(ptr::null(), Vec::as_ptr),
            found.as_mut_ptr(),
            MPOL_MF_MOVE,
        )
    })?;
    Ok(found)
}

/// The CPU time of this process's children that have ended.
pub fn cpu_time_of_children() -> std::time::Duration {
    // SAFETY: all zeroes is a valid `rusage`.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage) };
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    std::time::Duration::from_micros(micros(usage.ru_utime) + micros(usage.ru_stime))
}

/// The time for which all a process's threads have run. `None` if it is gone. This opens no file, and
/// so is cheap enough to ask of thousands of processes.
pub fn cpu_time_of(pid: i32) -> Option<std::time::Duration> {
    let mut clock = 0;
    // SAFETY: the pointer is to a live local.
    if unsafe { libc::clock_getcpuclockid(pid, &mut clock) } != 0 {
        return None;
    }
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is to a live local.
    check(unsafe { libc::clock_gettime(clock, &mut time) }).ok()?;
    Some(std::time::Duration::new(
        time.tv_sec as u64,
        time.tv_nsec as u32,
    ))
}

/// Has this process ignore a signal.
pub fn ignore_signal(signal: c_int) {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

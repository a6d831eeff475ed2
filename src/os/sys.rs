//! The core's system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{c_int, c_long};

use crate::cpuset::CpuSet;
use crate::limits;

/// Turns a C return value into a result.
pub fn check<T: Into<i64> + Copy>(value: T) -> io::Result<T> {
    if value.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(value)
    }
}

/// Whether this process acts as root.
pub fn is_root() -> bool {
    // SAFETY: geteuid takes nothing and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

/// Looks a user up by name.
pub(crate) fn user_id(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let mut strings = vec![0; 16_384];
    let mut found = std::ptr::null_mut();
    // SAFETY: every pointer is to a live local, and the length is that of `strings`.
    unsafe {
        libc::getpwnam_r(
            name.as_ptr(),
            entry.as_mut_ptr(),
            strings.as_mut_ptr(),
            strings.len(),
            &mut found,
        )
    };
    // SAFETY: `found` is null, or points to `entry`, which the call has filled in.
    unsafe { found.as_ref() }.map(|entry| entry.pw_uid)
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

/// What a pipe holds now. A grandchild that keeps it open cannot make this wait.
pub(crate) fn drain(mut pipe: impl Read + AsRawFd) -> Vec<u8> {
    let mut bytes = Vec::new();
    // SAFETY: the descriptor is open for as long as `pipe` lives.
    if check(unsafe { libc::fcntl(pipe.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) }).is_ok() {
        // "Would block" ends the read, and what came before it is kept.
        let _ = pipe
            .by_ref()
            .take(limits::FILE_BYTES as u64)
            .read_to_end(&mut bytes);
    }
    bytes
}

/// Whether this process may open a file to read and write. The device cgroup answers this too, and
/// no driver is called.
pub(crate) fn access(path: &str) -> io::Result<()> {
    let path = CString::new(path)?;
    // SAFETY: `path` is a valid C string that outlives the call.
    check(unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK) }).map(drop)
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
    words.truncate(
        words
            .iter()
            .rposition(|&word| word != 0)
            .map_or(0, |last| last + 1),
    );
    words.shrink_to_fit();
    Ok(CpuSet::from_words(words))
}

/// Sets the CPUs that a process may run on. The raw call has no limit of 1,024.
pub(crate) fn set_affinity(pid: i32, cpus: &CpuSet) -> io::Result<()> {
    let words = cpus.words();
    // SAFETY: the kernel reads the given number of bytes, which is the size of `words`.
    check(unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            pid,
            words.len() * 8,
            words.as_ptr(),
        )
    })
    .map(drop)
}

const NODE_WORDS: usize = limits::NUMA_NODES as usize / 64;
/// The kernel's calls take one more than the number of bits.
const MAX_NODE: c_long = limits::NUMA_NODES as c_long + 1;

/// The calling thread's memory policy: its mode, and its nodes as a bit set.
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
    words
        .iter_mut()
        .zip(nodes.words())
        .for_each(|(word, bits)| *word = *bits);
    // SAFETY: the kernel reads `MAX_NODE - 1` bits, which is the size of `words`.
    check(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, words.as_ptr(), MAX_NODE) })
        .map(drop)
}

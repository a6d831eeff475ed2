//! The plugin's system calls. All of its `unsafe` blocks are here.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;
use std::{io, ptr};

use gpu_affinity_core::sys::check;

/// Ends this process at once. A forked task must not run slurmstepd's exit handlers.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` takes any code and does not return.
    unsafe { libc::_exit(code) }
}

/// Descriptor 2, without the standard library's lock, which a fork could have copied while held.
pub fn stderr() -> ManuallyDrop<File> {
    // SAFETY: the file is never dropped, so the descriptor is only borrowed.
    ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) })
}

/// Sets a variable of srun's, which passes it to the step.
pub fn set_own_variable(name: &str, value: &str) {
    // SAFETY: this runs on srun's main thread while it handles its options, where srun changes its
    // environment in the same way, and as the SPANK manual tells local plugins to.
    unsafe { std::env::set_var(name, value) }
}

/// Maps zeroed memory that forked children share: four futex words, then `count` data words. It
/// stays mapped until the process ends or calls `exec`.
pub fn shared_words(count: usize) -> io::Result<(&'static [AtomicU32; 4], &'static [AtomicU64])> {
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
    );
    // SAFETY: a new anonymous mapping disturbs no other memory.
    let start = unsafe { libc::mmap(ptr::null_mut(), 16 + count * 8, access, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the mapping is page-aligned, zeroed and never unmapped, and these are its first 16 bytes.
    let futexes = unsafe { &*start.cast() };
    // SAFETY: likewise, for the `count` words after them.
    let words = unsafe { std::slice::from_raw_parts(start.wrapping_byte_add(16).cast(), count) };
    Ok((futexes, words))
}

/// Sleeps while a shared word has this value. It may return early, so callers check again.
pub fn wait_while(word: &AtomicU32, value: u32, limit: Duration) {
    let limit = libc::timespec {
        tv_sec: limit.as_secs() as _,
        tv_nsec: limit.subsec_nanos().into(),
    };
    // SAFETY: both pointers are to live values, which the kernel only reads.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            libc::FUTEX_WAIT,
            value,
            &raw const limit,
        )
    };
}

/// Wakes every process that sleeps on a shared word.
pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the pointer is to a live value, and serves the kernel only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Locks a file until it is closed, or fails with "would block".
pub fn try_lock(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open for as long as `file` lives.
    check(unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) }).map(drop)
}

/// Reads an extended attribute.
pub fn attribute(path: &Path, name: &CStr) -> io::Result<String> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // The kernel's limit for a value.
    let mut value = vec![0u8; 65_536];
    // SAFETY: both names are C strings, and the kernel writes at most the length of `value`.
    let length = unsafe {
        libc::getxattr(
            path.as_ptr(),
            name.as_ptr(),
            value.as_mut_ptr().cast(),
            value.len(),
        )
    };
    value.truncate(check(length as i64)? as usize);
    String::from_utf8(value).map_err(io::Error::other)
}

/// Writes an extended attribute.
pub fn set_attribute(path: &Path, name: &CStr, value: &str) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: both names are C strings, and the kernel reads the length of `value`.
    check(unsafe {
        libc::setxattr(
            path.as_ptr(),
            name.as_ptr(),
            value.as_ptr().cast(),
            value.len(),
            0,
        )
    })
    .map(drop)
}

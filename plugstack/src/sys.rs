//! The plugin's system calls. All of its `unsafe` blocks are here, but for those of `root/cores`.
#![allow(unsafe_code)]

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;
use std::{io, ptr};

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

/// Sets or unsets a variable of srun's, which passes it to the step.
pub fn set_own_variable(name: &str, value: Option<&str>) {
    match value {
        // SAFETY: this runs on srun's main thread while it handles its options, where srun changes its
        // environment in the same way, and as the SPANK manual tells local plugins to.
        Some(value) => unsafe { std::env::set_var(name, value) },
        // SAFETY: likewise.
        None => unsafe { std::env::remove_var(name) },
    }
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

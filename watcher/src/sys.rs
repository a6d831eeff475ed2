//! The watcher's system calls that the standard library lacks. All of its `unsafe` is here.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{io, ptr};

use gpu_affinity_core::os::sys::check;
use gpu_affinity_core::worker::process::Pid;

/// Moves only the pages that no other process maps.
const MPOL_MF_MOVE: libc::c_int = 2;

/// Slurm may send a job's signals to all of its processes, and these are meant for the program.
pub fn ignore_the_jobs_signals() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Has the kernel kill this process when the thread that started it ends.
pub fn die_with_parent() {
    // SAFETY: the call takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
}

/// The CPU time that the calling thread has used.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the kernel writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sleeps until a process ends, or for `limit`. Before Linux 5.3 it always sleeps for `limit`.
pub fn sleep_while_alive(pid: Pid, limit: Duration) {
    // SAFETY: the call takes only numbers.
    let opened = check(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) });
    let process = match opened {
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(descriptor) => unsafe { OwnedFd::from_raw_fd(descriptor as _) },
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return,
        Err(_) => return std::thread::sleep(limit),
    };
    let mut wanted = libc::pollfd {
        fd: process.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the pointer is to one live `pollfd`.
    unsafe { libc::poll(&raw mut wanted, 1, limit.as_millis() as _) };
}

pub fn page_bytes() -> usize {
    // SAFETY: the call takes only a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Moves a process's pages to a NUMA node, or with `None` only asks. The answer is each page's NUMA
/// node afterwards, or a negative error number.
pub fn move_pages(pid: Pid, addresses: &[usize], to: Option<u32>) -> io::Result<Vec<i32>> {
    let targets = to.map(|numa| vec![numa as libc::c_int; addresses.len()]);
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

//! Starts a program that is no task's child, and holds none of the job's descriptors.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{mem, ptr};

use gpu_affinity_core::os::sys::check;

use crate::{guarded, sys};

/// Runs `work` in a grandchild, which then ends. This waits for two forks, and not for the work.
pub fn run(keeps_stderr: bool, work: impl FnOnce()) -> io::Result<()> {
    let child = fork()?;
    if child == 0 {
        // Its own session keeps a terminal's signals from it.
        // SAFETY: the call takes nothing.
        unsafe { libc::setsid() };
        if matches!(fork(), Ok(0)) {
            // Neither a panic nor an error may return into Slurm, which would run the task again.
            let _ = guarded(|| close_descriptors(keeps_stderr).map(|()| work()));
        }
        sys::exit_now(0);
    }
    // SAFETY: the status may be null.
    while check(unsafe { libc::waitpid(child, ptr::null_mut(), 0) })
        .is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
    {}
    Ok(())
}

fn fork() -> io::Result<libc::pid_t> {
    // SAFETY: a task is itself a fork, and so has one thread.
    check(unsafe { libc::fork() })
}

fn close_descriptors(keeps_stderr: bool) -> io::Result<()> {
    let null = File::options()
        .read(true)
        .write(true)
        .open("/dev/null")?
        .into_raw_fd();
    for standard in 0..if keeps_stderr { 2 } else { 3 } {
        // SAFETY: nothing in this process uses the descriptor that is replaced.
        check(unsafe { libc::dup2(null, standard) })?;
    }
    let names = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<i32> = names
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: their owners never run again in this process, which ends in `exec` or `_exit`.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

/// Becomes `program`, with no variables and with this text on its input. Returns only on failure.
pub fn exec(program: &Path, input: &str) -> io::Error {
    match in_memory(input) {
        Ok(input) => Command::new(program)
            .env_clear()
            .current_dir("/")
            .stdin(input)
            .exec(),
        Err(error) => error,
    }
}

fn in_memory(text: &str) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = check(unsafe { libc::memfd_create(c"brief".as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file)
}

/// The file that Slurm loaded this plugin from.
pub fn plugin_file() -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`, of null pointers.
    let mut found: libc::Dl_info = unsafe { mem::zeroed() };
    // SAFETY: the address is only looked up, and `found` is live.
    unsafe { libc::dladdr(plugin_file as *const libc::c_void, &raw mut found) };
    // SAFETY: a name that is not null is the loader's C string, which lives as long as the plugin.
    let name = (!found.dli_fname.is_null()).then(|| unsafe { CStr::from_ptr(found.dli_fname) })?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

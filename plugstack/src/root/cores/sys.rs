//! The system calls behind the core map. All of its `unsafe` blocks are here.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpu_affinity_core::os::sys::check;
use libc::c_int;

/// Gives `fcntl` an `F_OFD_` command for one byte of a file, and returns the kind of lock that it
/// answers with. Such a lock belongs to the open file, and ends with it.
pub fn lock_byte(file: &File, command: c_int, kind: c_int, offset: i64) -> io::Result<c_int> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and these commands read and write only the live `lock`.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) })?;
    Ok(lock.l_type.into())
}

/// Reads an extended attribute. `None` if the file has none of that name.
pub fn attribute(path: &Path, name: &CStr) -> io::Result<Option<String>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let get = |value: &mut [u8]| {
        let (start, room) = (value.as_mut_ptr().cast(), value.len());
        // SAFETY: both names are C strings, and the kernel writes at most the length of `value`.
        check(unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), start, room) } as i64)
    };
    // The kernel's limit for a value.
    let mut value = vec![0u8; 65_536];
    match get(&mut value) {
        Ok(length) => Ok(Some(
            String::from_utf8_lossy(&value[..length as usize]).into(),
        )),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENODATA | libc::ENOTSUP)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Writes an extended attribute.
pub fn set_attribute(path: &Path, name: &CStr, value: &str) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let (start, length) = (value.as_ptr().cast(), value.len());
    // SAFETY: both names are C strings, and the kernel reads the length of `value`.
    check(unsafe { libc::setxattr(path.as_ptr(), name.as_ptr(), start, length, 0) }).map(drop)
}

/// Whether this process may open a device to read and write. No driver is called.
pub fn may_open(device: &CStr) -> bool {
    // SAFETY: `device` is a C string.
    unsafe { libc::access(device.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
}

/// Runs `work` in a copy of this process, and returns its id for [`reap`]. The copy's end sends no
/// signal, so slurmstepd's own waits never see it, and no fork handler runs.
///
/// Other threads may hold any lock, so `work` must make system calls only, and not allocate.
pub fn in_child(work: impl FnOnce()) -> io::Result<i32> {
    // SAFETY: without flags or a stack this is `fork`, and the child runs only `work`.
    let pid =
        check(unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) })?;
    if pid == 0 {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        // SAFETY: `_exit` does not return, and runs none of slurmstepd's exit handlers.
        unsafe { libc::_exit(0) }
    }
    Ok(pid as i32)
}

/// Ends a child of [`in_child`]. It waits only for one that has answered, and so is not stuck.
pub fn reap(pid: i32, has_answered: bool) {
    // SAFETY: the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(pid, libc::SIGKILL) };
    let flags = libc::__WCLONE | if has_answered { 0 } else { libc::WNOHANG };
    // SAFETY: a null status is allowed.
    unsafe { libc::waitpid(pid, std::ptr::null_mut(), flags) };
}

//! Opening files from a directory's descriptor, which the standard library cannot do.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::sys::check;

/// A directory that is held open, so that the kernel does not walk its path for each file in it.
#[derive(Debug)]
pub(crate) struct Anchor(File);

impl Anchor {
    pub fn new(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        let flags = libc::O_PATH | libc::O_DIRECTORY;
        options.read(true).custom_flags(flags).open(path).map(Self)
    }

    /// Opens a file to read. It is non-blocking, so that a pipe in its place cannot hang the reader.
    pub fn open(&self, path: &str) -> io::Result<File> {
        let path = CString::new(path)?;
        let flags = libc::O_RDONLY | libc::O_NONBLOCK | libc::O_CLOEXEC;
        // SAFETY: the descriptor is open, and `path` is a C string that outlives the call.
        let opened = check(unsafe { libc::openat(self.0.as_raw_fd(), path.as_ptr(), flags) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(unsafe { File::from_raw_fd(opened) })
    }
}

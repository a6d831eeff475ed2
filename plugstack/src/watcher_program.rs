//! The watcher's program, held open so that a task can start it from any root directory.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;

use gpu_affinity_core::worker::find_watcher;

use crate::sys::{hold, is_same_file, path_of, plugin_file};

#[derive(Default)]
pub struct WatcherProgram {
    /// The program's real path on the node. If the program is missing, the path where it should be.
    pub path: PathBuf,
    file: Option<OwnedFd>,
}

impl WatcherProgram {
    /// Looks beside the plugin, and in one fixed place.
    pub fn find() -> Self {
        let path = find_watcher(&plugin_file()).unwrap_or_else(|absent| absent);
        Self {
            file: hold(&path).ok(),
            path: fs::canonicalize(&path).unwrap_or(path),
        }
    }

    /// The descriptor that must stay open for [`Self::path_from_here`].
    pub fn descriptor(&self) -> Option<RawFd> {
        self.file.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// A path by which this process can run the program.
    pub fn path_from_here(&self) -> PathBuf {
        match &self.file {
            Some(file) if !is_same_file(file, &self.path) => path_of(file),
            _ => self.path.clone(),
        }
    }
}

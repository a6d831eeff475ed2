//! The watcher's decisions: which GPU a process uses, how many CPUs it wants, and what is to be done about it.
//!
//! A process's variables give an early guess at its GPU, and the drivers' accounts give the certain answer.
//!
//! Everything is read through [`Files`](crate::sys::files::Files), from a tree with `proc/` and `sys/`.
#![forbid(unsafe_code)]

pub mod brief_mask;
pub mod config;
mod crossed;
pub mod driver;
pub mod driving;
pub mod facts;
pub mod lift;
pub mod load;
pub mod policy;
mod rank;
pub mod steer;
pub mod variables;
pub mod workers;

pub use rank::{Launcher, LocalRank};

use std::path::{Path, PathBuf};

/// The watcher's program.
pub const WATCHER_FILE: &str = "gpu-affinity-watcher";

/// What the watcher prints for `--version`.
pub const WATCHER_VERSION: &str = concat!("gpu-affinity-watcher ", env!("CARGO_PKG_VERSION"));

/// Finds the watcher's program beside the plugin's file, or else in `/usr/local/bin`. The user's `PATH` is
/// never searched. The error is the place where the watcher should be.
pub fn find_watcher(plugin: &Path) -> Result<PathBuf, PathBuf> {
    let beside = plugin.with_file_name(WATCHER_FILE);
    let places = [
        beside.clone(),
        Path::new("/usr/local/bin").join(WATCHER_FILE),
    ];
    let found = places
        .into_iter()
        .find(|it| it.is_absolute() && it.is_file());
    found.ok_or(beside)
}

#[cfg(test)]
pub(crate) mod fixture;

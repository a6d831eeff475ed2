//! Which GPU a process uses: early from its variables, and surely from the drivers' accounts.
//!
//! Everything is read through [`Files`](crate::node::Files), from a tree with `proc/` and `sys/`.
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod brief;
#[doc(hidden)]
pub mod claim;
#[doc(hidden)]
pub mod driver;
#[doc(hidden)]
pub mod process;
mod rank;
#[doc(hidden)]
pub mod seats;

pub use rank::{Launcher, Worker};

/// The watcher's program.
#[doc(hidden)]
pub const WATCHER_FILE: &str = "gpu-affinity-watcher";

/// The watcher's [name](process::Process::name), and that of its child that asks NVML.
#[doc(hidden)]
pub const WATCHER_NAME: &str = "gpu-affinity-wa";

#[cfg(test)]
pub(crate) mod fixture;

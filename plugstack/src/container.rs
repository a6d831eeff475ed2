//! Placing a task that an earlier plugin, such as pyxis, has already put into a container.
//!
//! An image may lack the GPUs' device files, `scancel` and the watcher's C library. So the task does
//! our work under the root directory that it had before, and then returns to the container. It can
//! do so because such a plugin leaves the task all capabilities in the container's user namespace
//! until its program starts.

use std::os::fd::OwnedFd;
use std::path::Path;

use gpu_affinity_core::sys::calls::exit_now;
use rustix::process::chroot;

use crate::slurm;
use crate::sys::{hold, is_same_file, path_of};

/// A task's root directory. It is closed when the task's program starts.
pub struct RootDirectory(OwnedFd);

impl RootDirectory {
    pub fn current() -> Option<Self> {
        hold(Path::new("/")).ok().map(Self)
    }

    /// Makes this the root directory. The working directory is left as it is.
    fn enter(&self) -> rustix::io::Result<()> {
        chroot(path_of(&self.0))
    }

    /// Leaves the container for this directory, and returns the container's root directory. `None` if the
    /// task is in no container, or has no right to leave it.
    fn leave_container(&self) -> Option<Self> {
        if is_same_file(&self.0, Path::new("/")) {
            return None;
        }
        // The container is entered first, to prove that the task will be able to return.
        let container = Self::current()?;
        container.enter().and_then(|()| self.enter()).ok()?;
        Some(container)
    }
}

/// Runs `work` under the root directory from before the task's container, if it can.
pub fn outside<T>(before: Option<RootDirectory>, work: impl FnOnce() -> T) -> T {
    let container = before.and_then(|it| it.leave_container());
    let result = work();
    if let Some(container) = container
        && let Err(error) = container.enter()
    {
        // The task's program must not start outside its container.
        slurm::print_stderr(&format!("cannot return to the container: {error}"));
        exit_now(1);
    }
    result
}

//! Ends the watcher with the step's tasks.
//!
//! Slurm's next act is to kill what is left in the step, and to sleep for a second if anything has
//! not gone at once. The watcher ends by itself, but on a busy node it may not have had a turn yet.

use std::thread;
use std::time::{Duration, Instant};

use gpu_affinity_core::node::Directory;
use gpu_affinity_core::slurm::cgroup::StepCgroup;
use gpu_affinity_core::worker::WATCHER_NAME;
use gpu_affinity_core::worker::process::{self, Pid, Process};

const LIMIT: Duration = Duration::from_millis(200);

/// Kills the processes of the step's cgroup that have the watcher's name, and waits for them to go.
pub fn end() {
    let Some(step) = StepCgroup::own() else {
        return;
    };
    let is_watcher = |pid: &Pid| {
        Process::read(&Directory::live(), *pid)
            .is_some_and(|process| process.name == WATCHER_NAME && !process.has_ended)
    };
    let mut left = process::by_cgroup(&step.tasks()).concat();
    left.retain(is_watcher);
    left.iter().copied().for_each(kill);
    let killed = Instant::now();
    while left.iter().any(is_watcher) && killed.elapsed() < LIMIT {
        thread::sleep(Duration::from_micros(200));
    }
}

#[allow(unsafe_code)]
fn kill(pid: Pid) {
    // SAFETY: the call takes only numbers. This one is above 0, since `/proc` has it.
    unsafe { libc::kill(pid, libc::SIGKILL) };
}

//! Starts the watcher, which places the workers that the step's tasks start.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpu_affinity_core::sys::child;
use gpu_affinity_core::sys::child::Child;
use gpu_affinity_core::worker::config::WatcherConfig;
use gpu_affinity_core::worker::facts::FACTS_VARIABLE;
use gpu_affinity_core::worker::policy::POLICY_VARIABLE;

use crate::launch::Launch;
use crate::watcher_program::WatcherProgram;

/// The timeout for starting the watcher. Only a file server that does not answer takes this long.
const LIMIT: Duration = Duration::from_secs(5);

/// Called in the first task, once it is bound. Returns a warning if the watcher did not start.
pub fn start(config: &WatcherConfig, launch: &Launch) -> Option<String> {
    let started = start_orphan(config, &launch.watcher, launch.counts.as_ref()?);
    let why = started.unwrap_or_else(|error| Some(error.to_string()))?;
    let lost = if config.policy.acts() {
        "placed"
    } else {
        "counted"
    };
    Some(format!("workers are not {lost}: {why}"))
}

/// Forks a child that starts the watcher and ends, so that the watcher is no task's child. Returns the
/// child's error, if it had one.
fn start_orphan(
    config: &WatcherConfig,
    program: &WatcherProgram,
    counts: &File,
) -> io::Result<Option<String>> {
    // Only under `verbose` does the watcher keep a descriptor of the job's.
    let stderr = if config.settings.verbose {
        Some(io::stderr().as_fd().try_clone_to_owned()?)
    } else {
        None
    };
    let mut kept = Vec::new();
    kept.extend(stderr.as_ref().map(AsRawFd::as_raw_fd));
    kept.push(counts.as_raw_fd());
    kept.extend(program.descriptor());
    let mut child = Child::fork(&kept, || {
        let run = || {
            // In a session of its own, the watcher gets no signals from a terminal.
            rustix::process::setsid()?;
            let mut input = child::memory_file("config")?;
            input.write_all(config.to_text().as_bytes())?;
            input.rewind()?;
            let mut command = Command::new(program.path_from_here());
            command.arg0(&program.path);
            command.env_clear().current_dir("/");
            command.env(POLICY_VARIABLE, serde_json::to_string(&config.policy)?);
            command.env(FACTS_VARIABLE, serde_json::to_string(&config.facts)?);
            command.stdin(input).stdout(counts.try_clone()?);
            command
                .stderr(stderr.map_or(Stdio::null(), Stdio::from))
                .spawn()
        };
        let error = run().err();
        child::answer(&error.map(|error| format!("{}: {error}", program.path.display())));
    })?;
    child.result(LIMIT)
}

//! What the watcher tells the user under `verbose`.

use std::io::{self, Write};

use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::place::report::with_prefix;
use gpu_affinity_core::sys::{list, printable};
use gpu_affinity_core::worker::config::WatcherConfig;

use crate::process::WatchedProcess;

/// A step that starts workers without end must not fill its own output.
const MOST_LINES: usize = 200;

pub struct VerboseLog<'a> {
    config: &'a WatcherConfig,
    lines: usize,
}

impl<'a> VerboseLog<'a> {
    pub fn new(config: &'a WatcherConfig) -> Self {
        Self { config, lines: 0 }
    }

    pub fn say(&mut self, message: &str) {
        if !self.config.settings.verbose || self.lines > MOST_LINES {
            return;
        }
        let message = if self.lines == MOST_LINES {
            "workers are still placed, but no more are listed"
        } else {
            message
        };
        self.lines += 1;
        let line = with_prefix(&format!(
            "{}: step {}: {message}",
            self.config.host, self.config.step
        ));
        // If the step's output is closed, there is nobody to tell.
        let _ = io::stderr().write_all(line.as_bytes());
    }

    /// Says who a worker is, how its GPUs are known, and then `what` became of it.
    pub fn of_process(&mut self, watched: &WatchedProcess, gpus: &[GpuIndex], what: &str) {
        let name = printable(&watched.process.name);
        let pid = watched.process.pid;
        let from_env = &watched.variables.gpus;
        let evidence = if !watched.gpus.by_driver.is_empty() {
            "by the driver".into()
        } else if from_env.gpus != gpus {
            "like its parent or task".into()
        } else if let Some(rank) = from_env.rank {
            format!("as rank {} of {}", rank.rank, rank.of)
        } else {
            "by its variables".into()
        };
        let gpus = list(gpus.iter().map(|&gpu| self.config.node.gpu(gpu)));
        self.say(&format!(
            "{name} (process {pid}) uses GPU {gpus} {evidence}: {what}"
        ));
    }
}

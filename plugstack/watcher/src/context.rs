//! The facts about a step that all parts of the watcher need.

use std::cell::Cell;

use gpu_affinity_core::plan::NumaIndex;
use gpu_affinity_core::sys::{CpuSet, Files, Pid, bind, process};
use gpu_affinity_core::worker::config::WatcherConfig;

pub struct StepContext<'a> {
    pub files: &'a dyn Files,
    pub config: &'a WatcherConfig,
    pub machine: NumaIndex<'a>,
    /// The step's whole cpuset, when the watcher started.
    pub allowed: CpuSet,
    /// CPUs on which the scheduler would leave a thread for ever.
    pub isolated: CpuSet,
    /// The mount namespace outside any container.
    pub mounts: Option<String>,
    /// Whether a search of the user's files has run out of time, so that no other is started.
    pub files_hang: Cell<bool>,
}

impl<'a> StepContext<'a> {
    pub fn new(files: &'a dyn Files, config: &'a WatcherConfig) -> Self {
        let isolated = files
            .text("sys/devices/system/cpu/isolated")
            .unwrap_or_default();
        Self {
            files,
            config,
            machine: NumaIndex::new(&config.node),
            allowed: bind::whole_cpuset().unwrap_or_default(),
            isolated: isolated.parse().unwrap_or_default(),
            mounts: process::mounts(files, std::process::id() as Pid),
            files_hang: Cell::new(false),
        }
    }
}

//! What the plugin tells the watcher: the machine, the step's settings and CPUs, and its tasks.
//!
//! The watcher reads none of this for itself, since a GPU driver can block whoever reads its files.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::WATCHER_VERSION;
use super::facts::StepFacts;
use super::policy::Policy;
use crate::config::Settings;
use crate::node::{GpuIndex, Node};
use crate::sys::{CpuSet, Pid};

/// One step on one node, as the plugin left it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatcherConfig {
    /// Slurm's name for the node.
    pub host: String,
    /// The step's name, such as `0` or `batch`.
    pub step: String,
    /// The machine.
    pub node: Node,
    /// The settings that the step's SPEC gives.
    pub settings: Settings,
    /// The CPUs that workers may be given.
    pub pool: CpuSet,
    /// What may be done to the step.
    pub policy: Policy,
    /// The facts that advice on the step needs.
    pub facts: StepFacts,
    /// The job's CPUs, if a cpuset tells them.
    pub job: Option<CpuSet>,
    /// The cgroup that holds the tasks. In a container's cgroup namespace the watcher could not find it.
    pub cgroup: Option<PathBuf>,
    /// False where Slurm knows of no GPU, so that the step may never open one.
    pub was_given_gpus: bool,
    /// The tasks, by local rank.
    pub tasks: Vec<WatchedTask>,
}

/// One task, as the plugin left it. Its GPUs are in PCI order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchedTask {
    /// Its process.
    pub pid: Pid,
    /// Its CPUs. Under `report`, those that `auto` would have given it.
    pub cpus: CpuSet,
    /// The CPUs that it really starts with.
    pub at_launch: CpuSet,
    /// The CPUs that Slurm gave it, or those that its step traded them for.
    pub given: CpuSet,
    /// The GPUs that it was placed for. Empty for a launcher, and where they are uncertain.
    pub placed_for: Vec<GpuIndex>,
    /// The GPUs that Slurm selected for it.
    pub selected: Vec<GpuIndex>,
    /// The GPUs that it can open.
    pub openable: Vec<GpuIndex>,
}

impl WatcherConfig {
    /// The text for the watcher's input: the version on a line, and then JSON.
    pub fn to_text(&self) -> String {
        format!(
            "{WATCHER_VERSION}\n{}",
            serde_json::to_string(self).unwrap_or_default()
        )
    }

    /// Reads the text of [`Self::to_text`]. An upgrade may have replaced the watcher since the plugin was loaded.
    pub fn parse(text: &str) -> Result<Self, String> {
        let json = text
            .strip_prefix(WATCHER_VERSION)
            .filter(|rest| rest.starts_with('\n'));
        let config = json.and_then(|json| serde_json::from_str(json).ok());
        config.ok_or_else(|| format!("the plugin is of another version than {WATCHER_VERSION}"))
    }
}

//! What the launch knows of a step that bears on advice, and that nobody could find out later.

use serde::{Deserialize, Serialize};

/// The watcher's variable that holds its step's [`StepFacts`] as JSON, for `gpu-affinity jobs`.
pub const FACTS_VARIABLE: &str = "GPU_AFFINITY_FACTS";

/// What a step asked for and was given, on one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepFacts {
    /// Whether its job has all the node's CPUs.
    pub holds_node: bool,
    /// Whether a cpuset holds it to CPUs of its own.
    pub is_confined: bool,
    /// Whether it is a job's script or shell, and not a step of srun's.
    pub is_script: bool,
    /// Whether its task starts the workers.
    pub is_launcher: bool,
    /// The number of its tasks.
    pub tasks: usize,
    /// The CPUs of each task. Where the tasks share their CPUs, an even part of those.
    pub cpus_per_task: usize,
    /// The tasks that `-c` is multiplied by. A script has the CPUs of all its job's tasks.
    pub tasks_asked_for: usize,
    /// What kept it from taking nearer cores of its job.
    pub no_trade: Option<NoTrade>,
    /// Why its tasks were not given CPUs of their own.
    pub left_unbound: Option<LeftUnbound>,
}

/// Why a step did not trade its cores.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NoTrade {
    /// `trade=no`.
    Forbidden,
    /// It has a `--mem-bind` that names NUMA nodes, or a `--cpu-freq`.
    SrunOption,
    /// Its command could not be read.
    Unread,
    /// Its job's script binds itself.
    ScriptBinds,
    /// Other steps of its job have the cores.
    Siblings,
}

/// Why a step's tasks still share their CPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeftUnbound {
    /// Even shares would leave many CPUs idle.
    Uneven,
    /// The tasks outnumber the CPUs.
    Overcommitted,
}

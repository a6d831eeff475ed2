//! The values that a SPEC's words can have.

use serde::{Deserialize, Serialize};

/// How hard to try, weakest first.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Places nothing.
    Off,
    /// Changes nothing, and logs what `auto` would change.
    Report,
    /// Never gives a task fewer CPUs than its even share, and never refuses a step.
    #[default]
    Auto,
    /// `strict`'s placement where that is possible, and otherwise `auto`'s.
    Near,
    /// Binds each task to CPUs next to its GPUs, and refuses the step if that is impossible. Launchers, and
    /// steps that bind themselves, may still have far CPUs.
    Strict,
}

impl Mode {
    /// Whether the mode is `near` or `strict`. These bind a task at once, even if its GPU is only a likely
    /// guess.
    pub fn is_hard(self) -> bool {
        self >= Self::Near
    }
}

/// Which GPUs a task's variables show.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Visible {
    /// All the step's, in PCI order.
    #[default]
    All,
    /// Only the task's own.
    Own,
    /// What Slurm wrote.
    Keep,
}

/// Which of ROCm's GPU masks lists the GPUs. ROCm applies one mask on top of the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AmdMask {
    /// `ROCR_VISIBLE_DEVICES`.
    Rocr,
    /// `HIP_VISIBLE_DEVICES` and `CUDA_VISIBLE_DEVICES`.
    Hip,
}

/// The memory policy to set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mem {
    /// Near memory first, then any.
    Preferred,
    /// Near memory only.
    Bind,
    /// Memory from wherever a thread runs.
    Local,
    /// No memory policy.
    Off,
}

/// What counts as local.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Within {
    /// The GPU's NUMA node.
    #[default]
    Numa,
    /// The GPU's socket.
    Socket,
}

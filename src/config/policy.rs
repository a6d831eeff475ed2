//! What the words of a SPEC add up to.

use std::fmt;

/// A mode as users name it, weakest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PlaceMode {
    /// Places nothing.
    Off,
    /// Changes nothing, and logs what `auto` would change.
    Report,
    /// Never cuts a task below its share, and never refuses.
    #[default]
    Auto,
    /// `strict`'s placement where that is possible, and otherwise `auto`'s.
    Near,
    /// Never gives a task a far CPU.
    Strict,
}

impl PlaceMode {
    /// The planner's mode that this one falls back to.
    pub fn for_planner(self) -> Mode {
        match self {
            Self::Off => Mode::Off,
            Self::Report => Mode::Report,
            Self::Auto | Self::Near => Mode::Auto,
            Self::Strict => Mode::Strict,
        }
    }
}

impl From<Mode> for PlaceMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Off => Self::Off,
            Mode::Report => Self::Report,
            Mode::Auto => Self::Auto,
            Mode::Strict => Self::Strict,
        }
    }
}

impl fmt::Display for PlaceMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Near => f.pad("near"),
            other => other.for_planner().fmt(f),
        }
    }
}

/// How hard the planner tries, weakest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// Places nothing.
    Off,
    /// Changes nothing, and logs what `auto` would change.
    Report,
    /// Never cuts a task below its share, and never refuses.
    #[default]
    Auto,
    /// Never gives a task a far CPU.
    Strict,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Report => "report",
            Self::Auto => "auto",
            Self::Strict => "strict",
        })
    }
}

/// Which GPUs a task's variables show.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Visible {
    /// All the step's, in PCI order.
    #[default]
    All,
    /// Only the task's own.
    Own,
    /// What Slurm wrote.
    Keep,
}

/// Which of ROCm's stacked masks holds the list.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AmdMask {
    /// `ROCR_VISIBLE_DEVICES`.
    #[default]
    Rocr,
    /// `HIP_VISIBLE_DEVICES` and `CUDA_VISIBLE_DEVICES`.
    Hip,
}

/// The memory policy to set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mem {
    /// Near memory first, then any.
    #[default]
    Preferred,
    /// Near memory only.
    Bind,
    /// None.
    Off,
}

/// What counts as local.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Within {
    /// The GPU's NUMA node.
    #[default]
    Numa,
    /// The GPU's socket.
    Socket,
}

/// The words that the planner follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    /// `strict`, `auto`, `report` or `off`.
    pub mode: Mode,
    /// `visible=`.
    pub visible: Visible,
    /// `amd=`.
    pub amd: AmdMask,
    /// `mem=`.
    pub mem: Mem,
    /// `nic=`.
    pub nic: bool,
    /// `within=`.
    pub within: Within,
    /// `trade=`.
    pub trade: bool,
    /// `verbose`.
    pub verbose: bool,
    /// The weakest mode that the site lets a user choose.
    pub floor: Mode,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            visible: Visible::default(),
            amd: AmdMask::default(),
            mem: Mem::default(),
            nic: true,
            within: Within::default(),
            trade: true,
            verbose: false,
            floor: Mode::Off,
        }
    }
}

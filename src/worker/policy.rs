//! What the watcher is to do for a step.
//!
//! [`PlannedStep::policy`](crate::place::PlannedStep::policy) decides it once. The watcher is handed it, `plan`
//! prints it, and `jobs` reads it.

use serde::{Deserialize, Serialize};

/// The watcher's variable that holds its step's [`Policy`] as JSON, for `gpu-affinity jobs`.
pub const POLICY_VARIABLE: &str = "GPU_AFFINITY_POLICY";

/// A task has this variable if its step was to have a watcher, so that `jobs` can tell one that is gone.
/// A step that binds itself gets no variable of ours, and so not this one.
pub const WATCHED_VARIABLE: &str = "GPU_AFFINITY_WATCHED";

/// What may be done to a step's processes once they run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Policy {
    /// Nothing is changed, as under `report`.
    Observe {
        /// The policy that `auto` would have had.
        under_auto: Box<Policy>,
    },
    /// Threads are only steered, and each task keeps its CPUs.
    Steer(Option<OwnBinding>),
    /// Threads are steered. Each task has an even share, which may be lifted.
    Lift,
    /// Threads are steered. Each task has CPUs of its own, and may exchange them for as many nearer ones.
    Swap,
    /// Each worker is bound next to its GPU, as under `near` and `strict`. A worker that is
    /// not bound is steered.
    Bind {
        /// The CPUs that the user asked for, for each task.
        need: Option<usize>,
        /// If the job binds itself, only the processes that it has not bound are placed.
        own_binding: Option<OwnBinding>,
    },
}

/// How a job has chosen its own CPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum OwnBinding {
    /// By srun's `--cpu-bind` or `--distribution`.
    SrunOption,
    /// In its command. The text says where, and quotes the user's files.
    Command(String),
}

impl Policy {
    /// How the job has chosen its own CPUs, if it has.
    pub fn own_binding(&self) -> Option<&OwnBinding> {
        match self {
            Self::Observe { under_auto } => under_auto.own_binding(),
            Self::Steer(own_binding) | Self::Bind { own_binding, .. } => own_binding.as_ref(),
            Self::Lift | Self::Swap => None,
        }
    }

    /// Whether the step's command sets CPUs.
    pub fn binds_itself(&self) -> bool {
        matches!(self.own_binding(), Some(OwnBinding::Command(_)))
    }

    /// Whether the watcher may change anything.
    pub fn acts(&self) -> bool {
        !matches!(self, Self::Observe { .. })
    }
}

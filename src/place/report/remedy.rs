//! What a user can change to have a step's workers nearer, or less short of CPUs.
//!
//! Remedies are plain data and not text, because the watcher hands them to root, which trusts no text from a user.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The changes that together bring far workers nearer. If it holds no change, nothing would help.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Remedy {
    /// The job is to hold the whole node.
    pub whole_node: bool,
    /// The job is also to state its number of tasks. Otherwise `srun -c` would fill the whole node with tasks.
    pub task_count: bool,
    /// The step is to have a watcher that acts.
    pub watcher: bool,
    /// Any other change that is needed.
    pub change: Option<Change>,
}

/// One change to a job. No change leaves a task with fewer CPUs, unless its text says so.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[allow(missing_docs, reason = "each has its text")]
pub enum Change {
    #[strum(to_string = "the watcher steers the threads that drive each GPU to CPUs next to it")]
    Steering,
    #[strum(to_string = "none is needed for workers that run for longer")]
    NoneNeeded,
    #[strum(
        to_string = "give srun --cpu-bind=none, so that its tasks share their CPUs and are steered within them"
    )]
    ShareStep,
    #[strum(
        to_string = "give srun --cpu-bind=none and the largest -c that the job allows, here -c{0}, so that its tasks share the job's CPUs and are steered within them"
    )]
    // srun ignores `--whole` beside `-c`, even one that it inherits.
    ShareJob(u16),
    #[strum(to_string = "leave out --cpu-bind and --distribution")]
    DropSrunBinding,
    #[strum(
        to_string = "remove the command's own binding, whose line `gpu-affinity plan -- COMMAND` names"
    )]
    DropCommandBinding,
    #[strum(to_string = "leave out trade=no")]
    AllowTrade,
    #[strum(to_string = "leave out --mem-bind and --cpu-freq")]
    DropSrunOption,
    #[strum(to_string = "give the step --gpu-affinity=near, which takes nearer cores of the job")]
    TradeUnderNear,
    #[strum(to_string = "start the step before the job's other steps")]
    StartFirst,
    #[strum(
        to_string = "use --gpu-affinity=near, which leaves each worker only the CPUs next to its GPU"
    )]
    BindUnderNear,
    #[strum(to_string = "unset OMP_PROC_BIND and OMP_PLACES")]
    DropOpenMpBinding,
    #[strum(to_string = "give mpirun --bind-to none")]
    DropMpirunBinding,
    #[strum(to_string = "turn the program's own binding off")]
    DropProgramBinding,
    #[strum(to_string = "leave out --mem-bind or numactl's memory option")]
    DropMemoryPolicy,
    #[strum(to_string = "ask an administrator to run `gpu-affinity doctor` on the node")]
    AskAdministrator,
}

impl Remedy {
    /// The remedy that consists of just this change.
    pub fn of(change: Change) -> Self {
        Self {
            change: Some(change),
            ..Self::default()
        }
    }
}

/// The remedy as a clause of a sentence.
impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        if self.whole_node && self.task_count {
            parts.push("submit the job with --exclusive and its number of tasks (-n)".to_owned());
        } else if self.whole_node {
            parts.push("submit the job with --exclusive".to_owned());
        }
        if self.watcher {
            parts.push("use --gpu-affinity=auto,workers=on".to_owned());
        }
        parts.extend(self.change.map(|change| change.to_string()));
        if parts.is_empty() {
            return f.write_str("nothing would help");
        }
        f.write_str(&parts.join(", and "))
    }
}

/// What would give workers that wait for CPUs more of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShortRemedy {
    /// Ask for this `-c` for the step.
    MoreCpus(u16),
    /// Ask for this `-c` for the step and for its job, which is too small as it is.
    LargerJob(u16),
    /// The workers have enough CPUs between them, but `near` or `strict` binds each worker to fewer.
    UseAuto,
    /// The task has enough CPUs, and its threads do not use them.
    Unbind,
    /// The node has no more CPUs.
    FewerThreads,
}

/// The remedy as a clause of a sentence.
impl fmt::Display for ShortRemedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MoreCpus(cpus) => write!(f, "ask for -c{cpus}, or run fewer threads"),
            Self::LargerJob(cpus) => write!(
                f,
                "ask for -c{cpus} for the job and for its step, or run fewer threads"
            ),
            Self::UseAuto => f.write_str(
                "use --gpu-affinity=auto, which lets each worker use all its task's CPUs",
            ),
            Self::Unbind => f.write_str(
                "more CPUs would not help, so look for a binding that crowds its threads together",
            ),
            Self::FewerThreads => {
                f.write_str("the node has no more CPUs to give, so run fewer threads")
            }
        }
    }
}

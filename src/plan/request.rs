//! What the planner is asked: the tasks of one step on one node, and what they hold.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::config::Mem;
use crate::node::GpuIndex;
use crate::sys::CpuSet;

/// One task, before placement.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Task {
    /// Its GPUs in PCI order. Empty if their identity is uncertain.
    pub gpus: Vec<GpuIndex>,
    /// The CPUs that it has now.
    pub cpus: CpuSet,
}

impl Task {
    /// A task for each list of GPUs, all on the same CPUs.
    pub fn all_on(gpus: Vec<Vec<GpuIndex>>, cpus: &CpuSet) -> Vec<Self> {
        let pairs = gpus.into_iter().zip(std::iter::repeat(cpus.clone()));
        pairs.map(|(gpus, cpus)| Self { gpus, cpus }).collect()
    }
}

/// What the tasks are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ProcessRole {
    /// srun's tasks. A lone one with several GPUs still counts as a launcher.
    #[default]
    Task,
    /// Processes that run already and hold GPUs, so that none is a launcher.
    Worker,
    /// The script of a one-GPU job. It may start steps, so it gets no NIC.
    Script,
    /// A process that starts workers, which would inherit any narrowing.
    Launcher,
}

/// The `--cpu-bind` that the user typed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CpuBind {
    /// None was typed.
    #[default]
    Unset,
    /// `none`.
    Unbound,
    /// `cores`, `sockets` and the like.
    Automatic,
    /// None was typed, but under `auto` the user gave a `--distribution` that orders CPUs.
    Distribution,
    /// A map or mask, which names the CPUs.
    Explicit,
}

/// How much may be done to a step at its launch, given what its command is known to do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CommandKind {
    /// Each task uses the GPU of its rank, and is placed for it.
    #[default]
    Plain,
    /// Each task is bound for the GPU of its rank but may pick another. So it gets nothing that the watcher
    /// could not take back: no memory policy and no port.
    CpusOnly,
    /// It is not known which GPU each task will use. The tasks keep Slurm's pattern of CPU masks, and the step
    /// may trade its cores as a set.
    GpuUncertain,
    /// Like `GpuUncertain`, but without a trade, since the command may also bind itself.
    Unread,
    /// The command binds itself, so nothing is changed.
    BindsItself,
}

impl CommandKind {
    /// Whether each task is bound for a GPU, and the GPUs are renumbered.
    pub fn places_tasks(self) -> bool {
        matches!(self, Self::Plain | Self::CpusOnly)
    }

    /// Whether the command may name CPUs that only Slurm's own choice of cores is sure to have.
    pub fn may_name_cpus(self) -> bool {
        matches!(self, Self::Unread | Self::BindsItself)
    }
}

/// The `--mem-bind` that the user gave.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MemBind {
    /// None was given.
    #[default]
    Unset,
    /// `local`, with this kind of policy. Slurm has applied it to the CPUs that the task had, so it
    /// follows a task that moves.
    Local(Mem),
    /// Any other value, which is left as it is.
    Fixed,
}

/// How many CPUs the user asked for, for each task.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CpuRequest {
    /// They did not say.
    #[default]
    Unstated,
    /// By `-c`.
    PerTask(usize),
    /// By `--cpus-per-gpu`, worked out for one task.
    PerGpu(usize),
}

impl CpuRequest {
    pub(super) fn cpus(self) -> Option<usize> {
        match self {
            Self::Unstated => None,
            Self::PerTask(cpus) | Self::PerGpu(cpus) => Some(cpus.max(1)),
        }
    }
}

/// The CPUs that the tasks may be placed on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Pool {
    /// Nothing confines the step, so no CPU is known to be its own.
    #[default]
    Unconfined,
    /// A step's CPUs, which its tasks share evenly.
    Step(CpuSet),
    /// A job's CPUs, of which each task takes its stated need, or else an even share.
    Job(CpuSet),
}

impl Pool {
    /// The CPUs, if any are known.
    pub fn cpus(&self) -> Option<&CpuSet> {
        match self {
            Self::Unconfined => None,
            Self::Step(cpus) | Self::Job(cpus) => Some(cpus),
        }
    }
}

/// The other CPUs of its job that a step could trade its own for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TradableCpus {
    /// The step's cpuset.
    pub step: CpuSet,
    /// The job's cpuset.
    pub job: CpuSet,
    /// Whether the job would keep its CPUs if the step asked for fewer.
    pub job_is_fixed: bool,
    /// Whether Slurm picks each task's GPUs by a rule that the trade cannot foresee. Then only
    /// cores far from every GPU are given up, which can leave no task worse off.
    pub keep_local: bool,
}

impl TradableCpus {
    /// For the only step of a job.
    pub fn within(job: &CpuSet, step: CpuSet) -> Self {
        Self {
            step,
            job: job.clone(),
            job_is_fixed: true,
            keep_local: false,
        }
    }
}

/// One step on one node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Request {
    /// The tasks, by local rank.
    pub tasks: Vec<Task>,
    /// The CPUs to place them on.
    pub pool: Pool,
    /// `--threads-per-core`, which leaves the other threads out of the pool.
    pub threads_per_core: Option<usize>,
    /// `--cpu-bind=cores`, which gives a task every thread of the cores that it is on.
    pub whole_cores: bool,
    /// What the user asked for.
    pub need: CpuRequest,
    /// What the tasks are.
    pub role: ProcessRole,
    /// What may be done to them.
    pub handling: CommandKind,
    /// The user's `--cpu-bind`.
    pub cpu_bind: CpuBind,
    /// The user's `--mem-bind`.
    pub mem_bind: MemBind,
    /// What the step could trade for, if it may trade.
    pub tradable: Option<TradableCpus>,
}

impl Request {
    /// The GPUs of all its tasks.
    pub fn gpus(&self) -> BTreeSet<GpuIndex> {
        self.tasks.iter().flat_map(|it| it.gpus.clone()).collect()
    }

    /// The same tasks, each on its entry of `cpus`.
    pub fn tasks_on(&self, cpus: &[CpuSet]) -> Vec<Task> {
        let gpus = self.tasks.iter().map(|task| task.gpus.clone());
        gpus.zip(cpus.to_vec())
            .map(|(gpus, cpus)| Task { gpus, cpus })
            .collect()
    }
}

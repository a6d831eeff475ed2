//! The causes of a process being far from its GPU, with their names and sentences. `advice.rs` decides which
//! one applies.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// The `cause=` of the log line.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    IntoStaticStr,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "kebab-case")]
pub enum FarCause {
    /// The job holds too few CPUs near its GPUs.
    JobCpus,
    /// The job holds enough CPUs near its GPUs, but this step could not take them.
    StepCpus,
    /// The tasks' even shares add up to more CPUs than there are near their GPUs.
    Share,
    /// The step's CPUs do not divide among its tasks without leaving many idle.
    Uneven,
    /// The user's own binding is left as it is.
    UserBinding,
    /// Nothing confines the step to CPUs of its own.
    Unconfined,
    /// Tasks outnumber CPUs.
    Overcommitted,
    /// It is not known which GPU a task has, or which CPUs are next to that GPU.
    Unknown,
    /// The step sets its own CPUs, and is left as Slurm made it.
    BindsItself,
    /// The step may pick its GPUs itself, so it is left to the watcher.
    GpuUncertain,
    /// The step does not trade cores, because its job's script binds itself.
    ScriptBinds,
    /// The plugin is absent, or was told to move nothing.
    NotPlaced,
    /// The workers keep too many CPUs busy to be steered, or no core next to their GPUs is idle.
    Busy,
    /// A task uses another GPU than its own, and there is no watcher.
    OtherGpu,
    /// The OpenMP runtime binds the threads.
    OpenmpBinding,
    /// mpirun bound the rank.
    LauncherBinding,
    /// The program bound itself.
    ProgramBinding,
    /// The workers slept, or ran too briefly to be steered.
    Brief,
    /// The workers' memory policy names other NUMA nodes than their GPUs'.
    MemoryPolicy,
    /// The workers are real-time processes.
    RealTime,
    /// The kernel kept undoing the watcher's moves.
    PulledBack,
}

impl FarCause {
    /// Every cause.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Its word in the log, which is a documented format.
    pub fn word(self) -> &'static str {
        self.into()
    }

    /// What happened, as a clause.
    pub fn reason(self) -> &'static str {
        match self {
            Self::JobCpus => "Slurm gave the job too few CPUs next to its GPUs",
            Self::StepCpus => {
                "the job has CPUs next to the GPUs, but this step could not take them"
            }
            Self::Share => "the tasks have more CPUs than there are next to their GPUs",
            Self::Uneven => "dividing the CPUs among the tasks would leave many idle",
            Self::UserBinding => "the job's own binding is left as it is",
            Self::Unconfined => "nothing confines the step to CPUs of its own",
            Self::Overcommitted => "the tasks outnumber the step's CPUs",
            Self::Unknown => "it is not known which CPUs are next to a task's GPU",
            Self::BindsItself => "the command sets its own CPUs",
            Self::GpuUncertain => "it is not certain at the launch which GPU a task will use",
            Self::ScriptBinds => {
                "the job's script sets CPUs by hand, so its steps keep Slurm's cores"
            }
            Self::NotPlaced => "the job has CPUs next to its GPUs, but the plugin did not place it",
            Self::Busy => {
                "the workers each keep more than four CPUs busy, or no core next to their GPUs is idle"
            }
            Self::OtherGpu => {
                "a wrapper or the program picked another GPU than the task was placed for"
            }
            Self::OpenmpBinding => {
                "the OpenMP runtime bound the threads, as its variables told it to"
            }
            Self::LauncherBinding => "mpirun chose the CPUs",
            Self::ProgramBinding => "the program chose its own CPUs",
            Self::Brief => "the workers mostly slept, or ran too briefly to be steered",
            Self::MemoryPolicy => {
                "a memory policy puts the workers' memory on other NUMA nodes than their GPUs'"
            }
            Self::RealTime => "the workers are real-time processes, which are not steered",
            Self::PulledBack => "the kernel kept moving the workers away again",
        }
    }

    /// What most often helps, as a clause. It is printed with the totals of many jobs, where only the cause is known.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::JobCpus => {
                "use --exclusive, or ask an administrator for the settings that `gpu-affinity doctor` prints"
            }
            Self::StepCpus => {
                "use --gpu-affinity=near without trade=no or --mem-bind, and start it before the job's other steps"
            }
            Self::Share => {
                "give srun --cpu-bind=none, so that its tasks share their CPUs and are steered within them"
            }
            Self::Uneven => "use --gpu-affinity=near",
            Self::UserBinding => "leave out --cpu-bind and --distribution",
            Self::Unconfined => {
                "use --exclusive with srun --cpu-bind=none, or ask an administrator to set ConstrainCores=yes"
            }
            Self::Overcommitted => "start fewer tasks, or ask for more CPUs",
            Self::Unknown => "ask an administrator to run `gpu-affinity doctor` on the node",
            Self::BindsItself | Self::GpuUncertain => {
                "`gpu-affinity plan -- COMMAND` names the line of the script that is the cause"
            }
            Self::ScriptBinds => "use --gpu-affinity=near for this step",
            Self::NotPlaced => {
                "submit with --gpu-affinity=auto, or without the plugin start each worker through `gpu-affinity exec --`"
            }
            Self::Busy => "run fewer threads or data loaders",
            Self::OtherGpu => "leave out workers=off, or use the GPU in GPU_AFFINITY_DEVICES",
            Self::OpenmpBinding => {
                "start each worker through `gpu-affinity exec --`, or unset OMP_PROC_BIND and OMP_PLACES"
            }
            Self::LauncherBinding => "give mpirun --bind-to none",
            Self::ProgramBinding => {
                "turn the program's own binding off, or start it through `gpu-affinity exec --`"
            }
            Self::Brief => {
                "none is needed for a longer run, and --gpu-affinity=near binds workers without waiting"
            }
            Self::MemoryPolicy => {
                "leave out --mem-bind or numactl's memory option, or name the GPU's NUMA node there"
            }
            Self::RealTime | Self::PulledBack => "use --gpu-affinity=near, which binds them",
        }
    }
}

//! What the core map is told of a new step.

use crate::config::Settings;
use crate::node::GpuIndex;
use crate::plan::Request;
use crate::sys::CpuSet;

/// A step whose tasks are forked and still held.
#[derive(Debug, Clone, Default)]
pub struct NewStep {
    /// The job's CPUs on the node.
    pub job: CpuSet,
    /// The job's GPUs on the node, if they are known.
    pub job_gpus: Option<Vec<GpuIndex>>,
    /// The CPUs that Slurm gave the step.
    pub cpuset: CpuSet,
    /// Whether it was started with `--overlap`.
    pub overlaps: bool,
    /// Whether it stays on Slurm's CPUs unless another step has moved onto them.
    pub stays: bool,
    /// Whether Slurm gave it a GPU.
    pub has_gpus: bool,
    /// Its tasks, if they are to be placed.
    pub placed: Option<GpuStep>,
}

/// What a step that is to be placed asks for.
#[derive(Debug, Clone)]
pub struct GpuStep {
    /// Its tasks on the CPUs that Slurm gave them.
    pub request: Request,
    /// The step's settings.
    pub settings: Settings,
    /// See [`crate::plan::TradableCpus::keep_local`].
    pub keep_local: bool,
}

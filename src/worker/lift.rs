//! Decides when a CPU mask that the job did not ask for is given up. It uses only samples and a clock.
//!
//! To *lift* a task is to give it back, for good, the CPUs that it would have under Slurm alone.

use std::time::Duration;

use super::steer::GpuProcess;
use crate::node::Node;
use crate::sys::CpuSet;

/// For how long a task has to want more cores than it has.
const PATIENCE: Duration = Duration::from_secs(1);
/// Waking up counts as a wait, so a task that just fills its cores seems to want this many CPUs more.
const SLACK: f64 = 0.25;

/// Why a task is lifted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LiftReason {
    /// Its share has no CPU next to the GPU that it uses.
    Far,
    /// It wants more cores than its share has.
    Short,
    /// The kernel does not tell what it wants.
    Unmeasured,
}

/// What a task did between two samples.
#[derive(Debug, Clone, Copy)]
pub struct CpuDemand {
    /// The time that its threads ran or waited to run, in CPUs.
    pub cpus: f64,
    /// When the sample began.
    pub since: Duration,
}

/// The even share that a task was given at its launch, since Slurm had left it unbound.
#[derive(Debug, Clone)]
pub struct Share {
    cpus: CpuSet,
    /// The CPUs that lifting would add.
    withheld: CpuSet,
    /// The share's number of cores. Two hardware threads count as one.
    cores: usize,
    short_since: Option<Duration>,
}

impl Share {
    /// For a task that has `cpus` in place of those that it was `given`.
    pub fn new(node: &Node, cpus: &CpuSet, given: &CpuSet) -> Self {
        Self {
            cpus: cpus.clone(),
            withheld: given - cpus,
            cores: node.count_cores(cpus),
            short_since: None,
        }
    }

    /// Whether it has no CPU next to the GPUs of one of the task's processes.
    pub fn is_far_for(&self, process: &GpuProcess) -> bool {
        !process.near.all.is_empty() && !process.near.all.intersects(&self.cpus)
    }

    /// Whether the task wanted more cores in the last sample.
    pub fn is_short(&self) -> bool {
        self.short_since.is_some()
    }

    /// Takes a sample. True once the task has been short for long enough, beside an idle core.
    pub fn is_too_small(
        &mut self,
        demand: CpuDemand,
        idle_cores: &[CpuSet],
        now: Duration,
    ) -> bool {
        if demand.cpus <= self.cores as f64 + SLACK {
            self.short_since = None;
            return false;
        }
        let since = *self.short_since.get_or_insert(demand.since);
        now >= since + PATIENCE
            && idle_cores
                .iter()
                .any(|core| core.intersects(&self.withheld))
    }
}

/// Whether an Open MPI rank is to have its task's CPUs in place of mpirun's `default` binding.
pub fn lifts_rank(rank: &GpuProcess, default: &CpuSet, of_task: &CpuSet) -> bool {
    let near = &rank.near.all;
    // A wider mask helps only a rank that will then be steered.
    rank.may_be_steered()
        && rank
            .threads
            .first()
            .is_some_and(|main| main.mask == *default)
        && !default.intersects(near)
        && of_task.intersects(near)
        && of_task.len() >= default.len()
}

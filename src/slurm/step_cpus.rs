//! What root learns about a step's CPUs while the forked tasks are held, and then tells the tasks.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Step;
use super::cgroup::{StepCgroup, node_cpus, usable_cpus};
use crate::config::Settings;
use crate::node::GpuIndex;
use crate::plan::{CommandKind, CpuBind, Pool, Request, TradableCpus};
use crate::sys::{CpuSet, Env};

/// The step's CPUs, as root found and left them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepCpus {
    /// The CPUs that Slurm gave each task.
    pub given: Vec<CpuSet>,
    /// The CPUs that each task has after any trade. Under `report`, the CPUs that it would have.
    pub held: Vec<CpuSet>,
    /// The step's cpuset after any trade, if Slurm set one. Under `report`, the cpuset that it would have.
    pub cpuset: Option<CpuSet>,
    /// The job's cpuset, if Slurm set one.
    pub job: Option<CpuSet>,
    /// The cgroup that holds the tasks, if Slurm made one.
    pub cgroup: Option<PathBuf>,
    /// The node's CPUs, if Slurm set no cpuset and the job holds them all.
    pub whole_node: Option<CpuSet>,
    /// What the step could trade for: the job's CPUs that no other step claims.
    pub tradable: Option<TradableCpus>,
    /// Whether the step's cpuset was rewritten.
    pub moved: bool,
    /// Whether the step moved because it traded cores itself. Under `report`, whether it would have.
    pub traded: bool,
}

impl StepCpus {
    /// The CPUs of a step as Slurm made it, given its tasks' CPU masks.
    pub fn as_given(masks: Vec<CpuSet>, cgroup: Option<&StepCgroup>) -> Self {
        Self {
            held: masks.clone(),
            given: masks,
            cpuset: cgroup.and_then(StepCgroup::cpus),
            job: cgroup.and_then(|cgroup| usable_cpus(cgroup.job())),
            cgroup: cgroup.map(StepCgroup::tasks),
            ..Self::default()
        }
    }

    /// Records the node's CPUs, if nothing confines the step and its job holds them all.
    pub fn note_whole_node(&mut self, step: &Step) {
        if self.cpuset.is_none() {
            self.whole_node = node_cpus().filter(|cpus| step.job_holds(cpus));
        }
    }

    /// The planner's request for a step with these CPUs, given each task's GPUs.
    pub fn request(
        &self,
        step: &Step,
        settings: &Settings,
        handling: CommandKind,
        gpus: Vec<Vec<GpuIndex>>,
        task_env: &Env,
    ) -> Request {
        let mut request = step.plan_request(gpus, &self.held, self.cpuset.as_ref(), task_env);
        if request.cpu_bind == CpuBind::Unset && step.keeps_distribution(settings) {
            request.cpu_bind = CpuBind::Distribution;
        }
        if let Some(cpus) = &self.whole_node
            && settings.mode.is_hard()
        {
            request.pool = Pool::Job(cpus.clone());
        }
        Request {
            handling,
            tradable: self.tradable.clone(),
            ..request
        }
    }

    /// The job's CPUs that this step could not take, because the job's other steps claim them.
    pub fn busy(&self) -> CpuSet {
        match (&self.job, &self.tradable) {
            (Some(job), Some(tradable)) => job - &tradable.job,
            _ => CpuSet::default(),
        }
    }
}

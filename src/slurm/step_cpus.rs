//! What root learns between the fork and the tasks' release, and tells them.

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
    /// The CPUs that each has after any trade. Under `report`, those that it would have.
    pub held: Vec<CpuSet>,
    /// The step's cpuset, likewise, if Slurm set one.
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
    /// Whether that was a trade of its own, or under `report` would have been.
    pub traded: bool,
}

impl StepCpus {
    /// Those of a step whose tasks have these masks, as Slurm made it.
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

    /// Notes the node's CPUs, if nothing confines the step and they are all its job's.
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
        if request.cpu_bind == CpuBind::Unset && step.distribution_stands(settings) {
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

    /// The job's CPUs that its other steps kept this one from.
    pub fn busy(&self) -> CpuSet {
        let both = self.job.as_ref().zip(self.tradable.as_ref());
        both.map_or_else(CpuSet::default, |(job, tradable)| job - &tradable.job)
    }
}

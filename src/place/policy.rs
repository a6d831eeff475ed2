//! The one decision on what the watcher may do for a step.

use super::PlannedStep;
use crate::config::Mode;
use crate::node::GpuIndex;
use crate::plan::{CommandKind, CpuBind, CpuRequest};
use crate::script::Sign;
use crate::sys::CpuSet;
use crate::worker::policy::{OwnBinding, Policy};

impl PlannedStep<'_> {
    /// The step's policy. `sign` is the sign that decided the step's kind. `granted` is the number of CPUs that
    /// Slurm says the job has on this node.
    pub fn policy(&self, sign: Option<&Sign>, granted: Option<usize>) -> Policy {
        let policy = self.active_policy(self.own_binding(sign), self.worker_pool(granted));
        if self.context.settings.mode < Mode::Auto {
            let under_auto = Box::new(policy);
            return Policy::Observe { under_auto };
        }
        policy
    }

    /// The CPUs that workers may be given. `None` if no CPU is known to be the step's own.
    pub fn worker_pool(&self, granted: Option<usize>) -> Option<CpuSet> {
        let confined = self.request.pool.cpus();
        if self.is_launcher() {
            // A launcher's workers share the CPUs that they inherit from it.
            let own = &self.plan.tasks.first()?.cpus;
            let is_granted = granted.is_some_and(|count| own.len() <= count);
            return (confined.is_some() || is_granted).then(|| own.clone());
        }
        let threads = self.request.threads_per_core.unwrap_or(usize::MAX);
        Some(self.context.node.limit_threads(confined?, threads))
    }

    fn active_policy(&self, own_binding: Option<OwnBinding>, pool: Option<CpuSet>) -> Policy {
        let Some(pool) = pool else {
            return Policy::Steer(own_binding);
        };
        let tasks = &self.request.tasks;
        let were_unbound = tasks.iter().all(|task| pool.is_subset(&task.cpus));
        let keeps_own_binding = match own_binding {
            Some(OwnBinding::SrunOption) => true,
            // A process that still has all the step's CPUs has not been bound by anybody.
            Some(OwnBinding::Command(_)) => !were_unbound,
            None => false,
        };
        let is_hard = self.context.settings.mode.is_hard();
        if !is_hard && were_unbound && self.plan.binds_cpus {
            return Policy::Lift;
        }
        let has_nearer_cpus = self.gpus_are_located() && self.context.node.numa_of(&pool).len() > 1;
        if keeps_own_binding || !has_nearer_cpus {
            Policy::Steer(own_binding)
        } else if is_hard {
            let need = self.stated_need();
            Policy::Bind { need, own_binding }
        } else if self.tasks_are_apart() {
            Policy::Swap
        } else {
            Policy::Steer(own_binding)
        }
    }

    fn own_binding(&self, sign: Option<&Sign>) -> Option<OwnBinding> {
        if self.request.handling == CommandKind::BindsItself {
            let text = sign.map(Sign::to_string).unwrap_or_default();
            return Some(OwnBinding::Command(text));
        }
        match self.request.cpu_bind {
            CpuBind::Unset => None,
            // Users and MPI launchers give these options to make room for a launcher's workers.
            CpuBind::Unbound | CpuBind::Distribution if self.is_launcher() => None,
            _ if self.plan.binds_cpus => None,
            _ => Some(OwnBinding::SrunOption),
        }
    }

    /// The CPUs that the user asked for, for each task. A launcher's `-c` is for all its workers.
    fn stated_need(&self) -> Option<usize> {
        match self.request.need {
            CpuRequest::PerTask(cpus) | CpuRequest::PerGpu(cpus) if !self.is_launcher() => {
                Some(cpus)
            }
            _ => None,
        }
    }

    /// Whether each task has a GPU whose NUMA node is known.
    fn gpus_are_located(&self) -> bool {
        let is_located = |&gpu: &GpuIndex| !self.context.node.gpu(gpu).pci.numa.is_empty();
        let mut tasks = self.request.tasks.iter();
        tasks.all(|task| task.gpus.iter().any(is_located))
    }

    /// Whether there are several tasks, and no two have a CPU in common.
    fn tasks_are_apart(&self) -> bool {
        let masks = || self.plan.tasks.iter().map(|task| &task.cpus);
        let in_all: CpuSet = masks().collect();
        self.plan.tasks.len() > 1 && masks().map(CpuSet::len).sum::<usize>() == in_all.len()
    }
}

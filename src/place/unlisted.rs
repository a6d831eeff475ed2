//! What the watcher is told of a step that may use any GPU or none, because Slurm knows of no GPU.

use crate::config::{Mode, Settings};
use crate::node::Node;
use crate::numbering::VisibleGpus;
use crate::plan::CommandKind;
use crate::script::{CommandSigns, Sign};
use crate::slurm::{Step, StepCpus, StepType};
use crate::sys::{CpuSet, Pid};
use crate::worker::config::{WatchedTask, WatcherConfig};
use crate::worker::facts::StepFacts;
use crate::worker::policy::{OwnBinding, Policy};

/// What the first task of such a step knows.
pub struct UnlistedStep<'a> {
    /// The machine.
    pub node: &'a Node,
    /// The settings in force.
    pub settings: &'a Settings,
    /// The step.
    pub step: &'a Step,
    /// The signs that were found in the step's command.
    pub finding: &'a CommandSigns,
    /// The step's CPUs, as root reported them.
    pub cpus: &'a StepCpus,
    /// The GPUs that the task's variables select.
    pub visible: &'a VisibleGpus,
    /// Slurm's name for the node.
    pub host: &'a str,
}

impl UnlistedStep<'_> {
    /// The watcher's configuration, or `None` if the step can have no watcher. Whatever the mode, this watcher
    /// at most steers the step's processes, and never binds them.
    pub fn watcher_config(&self, pids: &[Pid]) -> Option<WatcherConfig> {
        if self.step.waits_for_children() {
            return None;
        }
        let settings = self.settings.under(self.settings.mode.min(Mode::Auto));
        let task = |(&pid, cpus): (&Pid, &CpuSet)| WatchedTask {
            pid,
            cpus: cpus.clone(),
            at_launch: cpus.clone(),
            given: cpus.clone(),
            placed_for: Vec::new(),
            selected: self.visible.gpus.clone(),
            openable: self.visible.openable.clone(),
        };
        Some(WatcherConfig {
            host: self.host.into(),
            step: self.step.name(),
            node: self.node.clone(),
            settings,
            pool: self.cpus.held.iter().collect(),
            policy: self.policy(&settings),
            facts: self.facts(),
            job: self.cpus.job.clone(),
            cgroup: self.cpus.cgroup.clone(),
            was_given_gpus: false,
            tasks: pids.iter().zip(&self.cpus.held).map(task).collect(),
        })
    }

    fn facts(&self) -> StepFacts {
        let tasks = self.step.tasks;
        let in_all = CpuSet::from_iter(&self.cpus.held);
        StepFacts {
            holds_node: self.step.job_holds(&self.node.cpus()),
            is_confined: self.cpus.cpuset.is_some(),
            is_script: !matches!(self.step.kind, StepType::Srun(_)),
            is_launcher: tasks == 1,
            tasks,
            cpus_per_task: (in_all.len() / tasks.max(1)).max(1),
            tasks_asked_for: tasks,
            ..StepFacts::default()
        }
    }

    fn policy(&self, settings: &Settings) -> Policy {
        let judgement = self.step.judge(self.finding, settings, self.visible, false);
        let own_binding = if judgement.handling == CommandKind::BindsItself {
            let text = judgement.sign.as_ref().map(Sign::to_string);
            Some(OwnBinding::Command(text.unwrap_or_default()))
        } else {
            None
        };
        let policy = Policy::Steer(own_binding);
        if settings.mode < Mode::Auto {
            let under_auto = Box::new(policy);
            return Policy::Observe { under_auto };
        }
        policy
    }
}

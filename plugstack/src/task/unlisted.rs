//! A task of a step that is only watched, because Slurm knows of no GPU.

use gpu_affinity_core::config::Mode;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::numbering::{self, Masks, VisibleGpus};
use gpu_affinity_core::place::UnlistedStep;
use gpu_affinity_core::place::report::StepResult;
use gpu_affinity_core::slurm::StepType;

use super::{Task, watcher};
use crate::slurm;

const WHY: &str = "Slurm knows of no GPU, so only a job that holds the whole node has GPUs of its own; use --exclusive";

impl Task<'_> {
    /// Starts the watcher. The task's CPUs and variables are left as they are.
    pub(super) fn watch(&self, node: &Node) {
        let launch = self.launch;
        let settings = &launch.settings;
        if settings.mode == Mode::Strict && matches!(launch.step.kind, StepType::Srun(_)) {
            let message = format!("strict placement is impossible: {WHY}");
            self.refuse(&message, (StepResult::Refused, "unknown"), false);
        }
        if self.rank != 0 {
            return;
        }
        if settings.typed_mode.is_some_and(Mode::is_hard) {
            self.warn(&format!("placed as under auto: {WHY}"));
        }
        let (Some(cpus), Some(_)) = (&self.cpus, &launch.counts) else {
            return;
        };
        let env = slurm::env(self.spank);
        let step = UnlistedStep {
            node,
            settings,
            step: &launch.step,
            finding: &self.finding(&env),
            cpus,
            visible: &VisibleGpus::read(node, numbering::openable(node), &env, Masks::All),
            host: &self.variable("SLURMD_NODENAME").unwrap_or_default(),
        };
        let config = step.watcher_config(&self.pids);
        if let Some(warning) = config.and_then(|it| watcher::start(&it, launch)) {
            self.warn(&warning);
        }
    }
}

//! Steps to which Slurm gave no GPU.

use gpu_affinity_core::config::Mode;
use gpu_affinity_core::slurm::cgroup::node_cpus;
use gpu_affinity_core::slurm::{JOB_SPEC, StepType};
use slurm_spank::SpankHandle;

use crate::launch::{Launch, LaunchAction};
use crate::slurm;

impl Launch {
    /// Where Slurm knows of no GPU, `near` and `strict` give all the node's GPUs to a job that holds the
    /// whole node. Any other step is only watched, in case it opens a GPU.
    pub(super) fn settle_unlisted_gpus(&mut self, action: LaunchAction) -> LaunchAction {
        if self.step.has_gpus() {
            return action;
        }
        let holds_node = || node_cpus().is_some_and(|cpus| self.step.job_holds(&cpus));
        match action {
            LaunchAction::Off => LaunchAction::Nothing,
            LaunchAction::Place(node, _) if node.gpus.is_empty() => {
                self.counts = None;
                LaunchAction::Nothing
            }
            LaunchAction::Place(node, network) if self.settings.mode.is_hard() && holds_node() => {
                self.step.take_all_gpus(&node);
                LaunchAction::Place(node, network)
            }
            LaunchAction::Place(node, _) => LaunchAction::Watch(node),
            other => other,
        }
    }

    /// Tells a user who typed `near` or `strict` for this very step that it has no GPU. A CPU step
    /// that only inherits its job's words is no mistake.
    pub(super) fn warn_if_no_gpu(&mut self, spank: &SpankHandle) {
        let Some(mode @ (Mode::Near | Mode::Strict)) = self.settings.typed_mode else {
            return;
        };
        let env = &self.step.env;
        let was_meant = match self.step.kind {
            StepType::Srun(_) => slurm::option(spank, env).as_ref() != env.get(JOB_SPEC),
            _ => !env.contains_key("SLURM_JOB_GPUS"),
        };
        if was_meant && spank.job_nodeid().is_ok_and(|id| id == 0) {
            let warning = format!("this step has no GPU, so {mode} places nothing");
            self.warnings.push(warning);
        }
    }
}

//! What a task knows of its command, and what follows for the job.

use std::path::PathBuf;

use gpu_affinity_core::config::{Mode, Settings};
use gpu_affinity_core::script::{self, Command, CommandSigns};
use gpu_affinity_core::slurm::{StepType, finding};
use gpu_affinity_core::sys::{Changes, Env};

use super::Task;
use crate::slurm;

impl Task<'_> {
    /// What the step's command shows. Usually srun has searched the command already. A batch script has
    /// no srun, so its task does the search. So does the first task of a step without GPUs, in the rare
    /// case that the step has had to move aside.
    pub(super) fn finding(&self, env: &Env) -> CommandSigns {
        let step = &self.launch.step;
        let sruns_suffices = step.kind != StepType::Batch && step.has_gpus();
        if sruns_suffices || self.launch.settings.mode == Mode::Off {
            return self.launch.finding.clone();
        }
        let directory: PathBuf = std::env::current_dir().unwrap_or_default();
        let command = Command {
            words: &slurm::command(self.spank),
            directory: &directory,
            env,
        };
        finding::with_variables(
            script::scan_in_time(|disk| script::scan(command, disk)),
            env,
        )
    }

    /// For a batch script that binds itself: the variable that tells its steps so.
    pub(super) fn mark_for_steps(&self, found: &CommandSigns) -> Changes {
        // A step may be under `auto` whatever the job's mode is.
        let binds =
            self.launch.step.kind == StepType::Batch && found.binds_itself(&Settings::default());
        if binds {
            Changes::from([(finding::JOB_BINDS.into(), Some("yes".into()))])
        } else {
            Changes::new()
        }
    }

    /// Steps never share cores, so even a step that names its CPUs has to leave the cores that another
    /// step took. The step may then fail, so the user is told whatever their SPEC is.
    pub(super) fn warn_if_displaced(&self) {
        let launch = self.launch;
        let cpus = self.cpus.as_ref().and_then(|cpus| cpus.cpuset.as_ref());
        if let Some(cpus) = cpus
            && self
                .finding(&slurm::env(self.spank))
                .binds_itself(&launch.settings)
        {
            let message = format!(
                "this step sets its own CPUs, but another step of the job has taken some that Slurm gave it, so it has CPUs {cpus}; start the other steps with --gpu-affinity=trade=no"
            );
            self.print_stderr(&message);
            slurm::log(&format!("job {}: {message}", launch.step.job));
        }
    }
}

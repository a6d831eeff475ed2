//! What a task says, to the user and to the log.

use std::time::Duration;

use gpu_affinity_core::place::TaskActions;
use gpu_affinity_core::place::report::{StepLog, StepResult};
use gpu_affinity_core::sys::host;

use super::Task;
use crate::page::OncePerNode;
use crate::slurm;

impl Task<'_> {
    /// To the user if they gave a SPEC or the site wants `verbose`, and else only to the log.
    pub(super) fn warn(&self, message: &str) {
        let settings = &self.launch.settings;
        if settings.gave_spec || settings.verbose {
            self.print_stderr(message);
        }
        let first_line = message.lines().next().unwrap_or("");
        slurm::log(&format!("job {}: {first_line}", self.launch.step.job));
    }

    /// To the user, under this node's name. `verbose` says much, and so names the step too.
    pub(super) fn print_stderr(&self, message: &str) {
        let message = match self.launch.settings.verbose {
            true => format!("step {}: {message}", self.launch.step.name()),
            false => message.into(),
        };
        match self.variable("SLURMD_NODENAME") {
            Some(node) => slurm::print_stderr(&format!("{node}: {message}")),
            None => slurm::print_stderr(&message),
        }
    }

    /// The step's line in the slurmd log, unless another task has written it.
    pub(super) fn log(
        &self,
        result: StepResult,
        outcome: Option<&TaskActions>,
        reason: Option<&'static str>,
    ) {
        let line = StepLog {
            step: &self.launch.step,
            mode: self.launch.settings.mode,
            result,
            local: outcome.and_then(|outcome| outcome.local),
            traded: self.cpus.as_ref().is_some_and(|cpus| cpus.traded),
            user: &self.variable("SLURM_JOB_USER").unwrap_or_default(),
            cause: outcome.and_then(|outcome| outcome.cause),
            reason,
            host: &host::name(),
        };
        let write = || slurm::log_step(&line.to_string());
        self.page
            .once(OncePerNode::Log, self.rank, Duration::ZERO, write);
    }

    pub(super) fn variable(&self, name: &str) -> Option<String> {
        self.spank.getenv_lossy(name).ok().flatten()
    }
}

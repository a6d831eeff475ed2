//! What a task says, to the user and to the log.

use std::time::Duration;

use gpu_affinity_core::place::TaskActions;
use gpu_affinity_core::place::report::{StepLog, StepResult};
use gpu_affinity_core::sys::host;

use super::Task;
use crate::page::OncePerNode;
use crate::slurm;

impl Task<'_> {
    /// Logs a warning. The user sees it too if they gave a SPEC or the site wants `verbose`.
    pub(super) fn warn(&self, message: &str) {
        let settings = &self.launch.settings;
        if settings.gave_spec || settings.verbose {
            self.print_stderr(message);
        }
        let first_line = message.lines().next().unwrap_or("");
        slurm::log(&format!("job {}: {first_line}", self.launch.step.job));
    }

    /// Prints for the user, after this node's name. `verbose` prints many lines, so it names the step too.
    pub(super) fn print_stderr(&self, message: &str) {
        let message = if self.launch.settings.verbose {
            format!("step {}: {message}", self.launch.step.name())
        } else {
            message.into()
        };
        match self.variable("SLURMD_NODENAME") {
            Some(node) => slurm::print_stderr(&format!("{node}: {message}")),
            None => slurm::print_stderr(&message),
        }
    }

    /// Writes the step's line to the slurmd log, unless another task has written it.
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

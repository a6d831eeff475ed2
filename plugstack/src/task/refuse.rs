//! How a task goes on, or ends, when it cannot be placed.

use std::time::Duration;

use gpu_affinity_core::place::report::StepResult;
use gpu_affinity_core::slurm::{StepType, run};
use gpu_affinity_core::sys::calls::exit_now;

use super::Task;
use crate::launch::REFUSED;
use crate::page::OncePerNode;
use crate::slurm;

const SCANCEL_WAIT: Duration = Duration::from_secs(5);

impl Task<'_> {
    /// Handles a failure of the plugin itself. The task runs as Slurm made it, unless the user typed
    /// `strict`. `is_alone` says that the failure may have hit only this task.
    pub(super) fn give_up(&self, reason: &'static str, why: &str, is_alone: bool) {
        if self.launch.user_typed_strict() {
            let message = format!("strict placement is impossible: {why}");
            self.refuse(&message, (StepResult::Error, reason), is_alone);
        }
        self.log(StepResult::Error, None, Some(reason));
        let warn = || self.warn(&format!("not placed: {why}"));
        self.page
            .once(OncePerNode::Explain, self.rank, Duration::ZERO, warn);
    }

    /// Exits, because under `optional` Slurm would ignore a returned error and run the task. If other
    /// tasks of the step might go on, the step is cancelled.
    pub(super) fn refuse(
        &self,
        message: &str,
        (result, reason): (StepResult, &'static str),
        is_alone: bool,
    ) -> ! {
        let step = &self.launch.step;
        let patience = SCANCEL_WAIT + Duration::from_secs(1);
        self.page
            .once(OncePerNode::Explain, self.rank, patience, || {
                self.log(result, None, Some(reason));
                self.print_stderr(message);
                slurm::log(message);
            });
        let has_others = step.nodes > 1 || step.env.contains_key("SLURM_HET_SIZE");
        if let StepType::Srun(id) = step.kind
            && (has_others || (is_alone && step.tasks > 1))
        {
            let name = format!("{}.{id}", step.job);
            self.page
                .once(OncePerNode::Cancel, self.rank, patience, || {
                    if let Err(why) =
                        run(&self.launch.site.slurm, "scancel", &[&name], SCANCEL_WAIT)
                    {
                        self.print_stderr(&format!(
                            "the step's other tasks may still run; scancel {name}: {why}"
                        ));
                    }
                });
        }
        exit_now(REFUSED)
    }
}

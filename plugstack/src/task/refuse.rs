//! How a task goes on, or ends, when it cannot be placed.

use std::time::Duration;

use gpu_affinity_core::report::Verdict;
use gpu_affinity_core::slurm::{Kind, run};

use super::Task;
use crate::{slurm, sys};

/// `EX_CONFIG` of sysexits.h.
const REFUSED: i32 = 78;
const SCANCEL_WAIT: Duration = Duration::from_secs(5);

impl Task<'_> {
    /// The plugin's own trouble leaves the task as Slurm made it, unless the user typed `strict`.
    pub(super) fn give_up(&self, why: &str) {
        if self.launch.user_typed_strict() {
            self.refuse(
                &format!("strict placement is impossible: {why}"),
                Verdict::Error,
            );
        }
        self.page.once(self.rank, Duration::ZERO, || {
            self.log(Verdict::Error, None);
            self.warn(&format!("not placed: {why}"));
        });
    }

    /// Ends the task itself, because under `optional` Slurm would ignore an error and run it.
    pub(super) fn refuse(&self, message: &str, verdict: Verdict) -> ! {
        self.page
            .once(self.rank, SCANCEL_WAIT + Duration::from_secs(1), || {
                self.log(verdict, None);
                self.print_stderr(message);
                slurm::log(message);
                self.end_step_elsewhere();
            });
        sys::exit_now(REFUSED)
    }

    fn end_step_elsewhere(&self) {
        let step = &self.launch.step;
        if let Kind::Srun(id) = step.kind
            && (step.nodes > 1 || step.env.contains_key("SLURM_HET_SIZE"))
        {
            let name = format!("{}.{id}", step.job);
            let why = match run(&self.launch.site.slurm, "scancel", &[&name], SCANCEL_WAIT) {
                Ok(output) if output.status.success() => return,
                Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
                Err(error) => error.to_string(),
            };
            self.print_stderr(&format!(
                "the step may still run on other nodes; scancel {name}: {why}"
            ));
        }
    }
}

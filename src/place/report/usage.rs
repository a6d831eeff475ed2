//! The closing line's fields that say which run of a job it was, and what it held for how long.

use std::time::Duration;

use crate::slurm::Step;

/// One run of a step. It is all numbers, so no text of the user's reaches the log through it.
#[derive(Debug, Clone, Copy)]
pub struct StepRun {
    /// From its launch to the end of its last task.
    pub elapsed: Duration,
    /// For an element of an array, the array's id and its own index.
    pub array: Option<(u32, u32)>,
    /// How often its job has been restarted.
    pub restarts: u32,
}

impl StepRun {
    pub(super) fn fields(self, step: &Step) -> String {
        let seconds = self.elapsed.as_secs_f64();
        let gpus = step.gpu_count().unwrap_or(0);
        let mut fields = format!("seconds={seconds:.0} gpus={gpus}");
        if let Some((array, element)) = self.array {
            fields += &format!(" array={array}_{element}");
        }
        if self.restarts > 0 {
            fields += &format!(" restart={}", self.restarts);
        }
        fields
    }
}

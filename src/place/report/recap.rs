//! `recap`: one line in the job's own output at a step's end.

use std::time::Duration;

use super::{FarCause, StepEnd, WatcherState};
use crate::config::Mode;
use crate::slurm::Step;

impl StepEnd {
    /// This node's recap of the step. The step's first node prints one if there is anything to say. Any other
    /// node prints one only if something should be put right.
    pub fn recap(
        &self,
        step: &Step,
        mode: Mode,
        elapsed: Duration,
        is_first_node: bool,
    ) -> Option<String> {
        let sentences = self.sentences();
        if sentences.is_empty() || !(is_first_node || self.needs_attention()) {
            return None;
        }
        let job = step.job;
        let name = step.name();
        let seconds = elapsed.as_secs_f64();
        Some(format!(
            "step {job}.{name} took {seconds:.0} s under {mode}. {}",
            sentences.join(" ")
        ))
    }

    fn needs_attention(&self) -> bool {
        let is_incomplete = !matches!(self.watcher, WatcherState::Ok | WatcherState::Missing);
        let counts = self.counts.unwrap_or_default();
        let is_far = counts.local < counts.workers
            && counts.advice.is_none_or(|it| it.cause != FarCause::Brief);
        let is_short = counts.waits.is_some_and(|(short, _)| short > 0);
        is_incomplete || is_far || is_short
    }
}

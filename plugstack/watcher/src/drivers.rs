//! When NVML is asked, and what its answer settles.

use std::time::Duration;

use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::sys::calls::cpu_time_of_children;
use gpu_affinity_core::worker::config::WatcherConfig;
use gpu_affinity_services::nvml::{Accounts, NvmlError, Query};

use crate::pace::SIDE_REST;
use crate::process::WatchedProcess;

/// NVML starts in turn with the workers' own contexts, which can take seconds.
const LIMIT: Duration = Duration::from_secs(15);
/// The least time between an answer and the next question.
const REST: Duration = Duration::from_millis(250);
/// Each question takes the driver's locks. So the rest grows by this for each one of the last minute.
const REST_FOR_EACH: Duration = Duration::from_millis(125);
const MINUTE: Duration = Duration::from_secs(60);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// The first questions often come before a worker has its context. Their cost must not delay the next.
const FREE_QUESTIONS: u32 = 3;
/// After this many failures in a row, NVML is not asked again, and workers' variables decide.
const MOST_FAILURES: u8 = 3;

/// The watcher's questions to NVML. At most one is under way, and the watcher never waits for it.
#[derive(Default)]
pub struct Nvidia {
    query: Option<Query<Accounts>>,
    not_before: Duration,
    failures: u8,
    questions: u32,
    /// When the recent questions were answered.
    answered: Vec<Duration>,
    /// The CPU time that all questions have taken.
    spent: Duration,
    /// The GPUs that the last answer said nothing of.
    unknown: Vec<GpuIndex>,
}

impl Nvidia {
    pub fn is_waiting(&self) -> bool {
        self.query.is_some()
    }

    /// Whether the last question told nothing of some of these GPUs.
    pub fn is_silent_on(&self, gpus: &[GpuIndex]) -> bool {
        self.failures > 0 || gpus.iter().any(|gpu| self.unknown.contains(gpu))
    }

    /// Takes an answer, or asks if some process is unsettled.
    pub fn advance(
        &mut self,
        config: &WatcherConfig,
        processes: &mut [WatchedProcess],
        now: Duration,
    ) -> Result<(), NvmlError> {
        let answer = if self.query.is_some() {
            self.query.take_if(Query::is_over).map(Query::wait)
        } else {
            // A question that cannot even be asked counts as one that failed.
            self.ask_if_due(config, processes, now).err().map(Err)
        };
        let Some(answer) = answer else {
            return Ok(());
        };
        let spent = cpu_time_of_children();
        let cost = spent.saturating_sub(self.spent);
        self.spent = spent;
        self.rest_after(cost, answer.is_ok(), now);
        let accounts = answer?;
        for watched in processes {
            let usage = accounts.processes.get(&watched.process.pid);
            watched.take_answer(config, usage.map_or(&[], Vec::as_slice), now);
        }
        self.unknown = accounts.unknown;
        Ok(())
    }

    /// Decides when the next question may be asked, after one that took `cost` of CPU time.
    fn rest_after(&mut self, cost: Duration, was_answered: bool, now: Duration) {
        self.answered.retain(|&time| now < time + MINUTE);
        let rest = REST + REST_FOR_EACH * self.answered.len() as u32;
        self.answered.push(now);
        self.questions += 1;
        if !was_answered {
            self.failures += 1;
            self.not_before = now + REST_AFTER_FAILURE;
            return;
        }
        self.failures = 0;
        self.not_before = if self.questions <= FREE_QUESTIONS {
            now + rest
        } else {
            now + rest.max(cost * SIDE_REST)
        };
    }

    fn ask_if_due(
        &mut self,
        config: &WatcherConfig,
        processes: &[WatchedProcess],
        now: Duration,
    ) -> Result<(), NvmlError> {
        if self.failures >= MOST_FAILURES || now < self.not_before {
            return Ok(());
        }
        if let Some(watched) = processes.iter().find(|it| it.gpus.has_question(now)) {
            // Asking about another job's GPU could start it up.
            let is_ours = |gpu| config.tasks.iter().any(|task| task.selected.contains(&gpu));
            self.query = Some(Accounts::ask(
                &config.node.gpus,
                is_ours,
                &watched.variables.library_path,
                LIMIT,
            )?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_the_first_three_questions_delays_no_worker() {
        let mut nvidia = Nvidia::default();
        let rests = [0, 1, 2, 3].map(|minute| {
            let now = MINUTE * minute;
            nvidia.rest_after(Duration::from_millis(200), true, now);
            (nvidia.not_before - now).as_millis()
        });
        assert_eq!(rests, [250, 250, 250, 7800]);
    }
}

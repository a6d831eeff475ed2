//! How often the watcher looks: often while things change, and seldom once they have settled.
//!
//! A *scan* lists the step's processes. A *look* reads where the threads that drive GPUs run. A *sample*
//! measures the processes' load.
//!
//! Times are counted from the watcher's start.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The pause while a worker may be waiting to be bound, or NVML is about to answer.
pub const FAST: Duration = Duration::from_millis(25);
/// The pause between two looks at threads that may have to be steered.
pub const LOOK: Duration = Duration::from_millis(100);
/// The time between two samples of the workers' load, and between looks at threads that have stayed.
pub const SAMPLE: Duration = Duration::from_millis(400);
/// The pause while there is nothing to measure.
pub const SLOW: Duration = Duration::from_millis(850);
/// The pause in a step that was given no GPU, until it opens one.
pub const WITHOUT_GPU: Duration = Duration::from_secs(1);
/// No budget makes a pause longer than this.
const LONGEST: Duration = Duration::from_secs(3);
/// Most workers start this early in their step.
pub const OPENING: Duration = Duration::from_secs(60);

/// The watcher keeps to a tenth of a core. Scans, looks, questions to NVML and moves of pages may each use
/// a quarter of that.
const LOOP_SHARE: f64 = 0.025;
/// Questions to NVML and moves of pages rest for so many times the CPU time that they have just taken.
pub const SIDE_REST: u32 = 39;
/// The seconds of CPU time that a budget can save up, for when many processes start at once.
const MOST_SAVED: f64 = 0.5;

/// Holds a part of the loop to its share of a core.
pub struct Budget {
    /// The seconds of CPU time that may be spent without a longer pause.
    saved: f64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { saved: MOST_SAVED }
    }
}

impl Budget {
    /// The pause after a round that took `cost` of CPU time. It is longer than `wanted` only if the
    /// share has been used up.
    pub fn pause(&mut self, wanted: Duration, cost: Duration) -> Duration {
        self.saved -= cost.as_secs_f64() * (1.0 - LOOP_SHARE);
        let owed = Duration::from_secs_f64((-self.saved / LOOP_SHARE).max(0.0));
        let pause = wanted.max(owed).min(LONGEST);
        self.saved = (self.saved + pause.as_secs_f64() * LOOP_SHARE).clamp(0.0, MOST_SAVED);
        pause
    }
}

/// The CPU time that the calling thread has used.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// The schedule of something that is done after an event, at growing intervals.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    since: Duration,
    next: Duration,
    /// The CPU time of the process that was looked at, at the last look.
    cpu_time: Option<Duration>,
}

impl Backoff {
    /// A schedule whose first turn is due at once.
    pub fn start(now: Duration) -> Self {
        Self {
            since: now,
            next: now,
            cpu_time: None,
        }
    }

    /// Starts again if the event has happened anew, at this time.
    pub fn restart_at(&mut self, event: Duration) {
        if event > self.since {
            *self = Self::start(event);
        }
    }

    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.next
    }

    /// Whether to look now at a process that has run for `cpu_time`. The looks go on for as long as it
    /// lives, but one that has not run since the last cannot have changed.
    pub fn take_look(&mut self, cpu_time: Duration, now: Duration) -> bool {
        if !self.is_due(now) || self.cpu_time == Some(cpu_time) {
            return false;
        }
        self.cpu_time = Some(cpu_time);
        self.next = now + ((now - self.since) / 4).min(Duration::from_secs(60));
        true
    }

    /// Notes a question to NVML. Those are expensive, so the interval doubles, and they end after ten minutes.
    pub fn asked(&mut self, now: Duration) {
        self.next = match now - self.since {
            age if age < Duration::from_secs(600) => now + age.max(Duration::from_millis(250)),
            _ => Duration::MAX,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_expensive_rounds_are_free_and_many_are_held_to_a_fortieth_of_a_core() {
        let (mut budget, cost) = (Budget::default(), Duration::from_millis(50));
        let pauses = Vec::from_iter((0..1000).map(|_| budget.pause(LOOK, cost)));
        assert_eq!(pauses[..10], [LOOK; 10]);
        let share = (cost * 1000).div_duration_f64(cost * 1000 + pauses.iter().sum::<Duration>());
        assert!((0.024..0.026).contains(&share), "{share}");
        assert_eq!(budget.pause(LOOK, Duration::from_secs(9)), LONGEST);
    }
}

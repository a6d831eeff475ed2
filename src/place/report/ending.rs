//! What became of a step's workers: the watcher's numbers, and the step's closing line.
//!
//! The watcher runs as the user, so root trusts nothing in its report, and accepts only numbers within bounds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::log::{field, owner_fields, step_fields};
use super::{Advice, ShortRemedy, StepRun};
use crate::config::Mode;
use crate::slurm::Step;
use crate::sys::{counted, limits};

/// The size of the file in which the watcher keeps its [`WorkerCounts`], as JSON with spaces after it.
pub const COUNTS_BYTES: usize = 512;
/// A watcher writes at least every few seconds, so one whose numbers are older than this is stuck.
const STALE: Duration = Duration::from_secs(10);

/// The counts of a step's workers on one node, so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkerCounts {
    /// How many have held a GPU.
    pub workers: u16,
    /// How many were local for most of their time.
    pub local: u16,
    /// How many the watcher moved.
    pub moved: u16,
    /// How many workers were short of CPUs, and the percentage of all workers' demand for CPUs that was spent
    /// waiting. `None` if that was not measured.
    pub waits: Option<(u16, u8)>,
    /// The most CPUs that any one task's workers wanted, averaged over time.
    pub cpus_wanted: u16,
    /// Under `report`, how many `auto` would have made local.
    pub local_auto: Option<u16>,
    /// The main reason why the other workers were far, and what would help.
    pub advice: Option<Advice>,
    /// What would help the workers that were short of CPUs.
    pub short_remedy: Option<ShortRemedy>,
    /// When this was written, in seconds of the monotonic clock.
    pub at: u64,
    /// Whether the watcher has seen the tasks end.
    pub is_final: bool,
}

/// What had become of the watcher when the tasks ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum WatcherState {
    /// It was at work.
    Ok,
    /// It gave no numbers.
    Missing,
    /// It had died. Its numbers cover the time until then.
    Killed,
    /// It was stopped, or had written nothing for a while. Its numbers cover the time until then.
    Stuck,
    /// What it wrote was not a valid [`WorkerCounts`].
    Invalid,
}

/// How root found the watcher's process when the tasks ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WatcherProcess {
    /// It was there.
    Running,
    /// A signal had stopped it.
    Stopped,
    /// It was not there.
    Gone,
}

/// A step's end on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepEnd {
    /// What had become of the watcher.
    pub watcher: WatcherState,
    /// The watcher's numbers, unless they are missing or invalid.
    pub counts: Option<WorkerCounts>,
}

impl WorkerCounts {
    /// The contents of the watcher's file.
    pub fn to_bytes(self) -> Vec<u8> {
        format!(
            "{:COUNTS_BYTES$}",
            serde_json::to_string(&self).unwrap_or_default()
        )
        .into()
    }

    /// Whether every number is within its bounds.
    fn is_possible(&self) -> bool {
        let (short, percent) = self.waits.unwrap_or_default();
        let counts = [self.local, self.moved, short, self.local_auto.unwrap_or(0)];
        counts.iter().all(|&count| count <= self.workers)
            && usize::from(self.workers) <= limits::TASKS
            && u32::from(self.cpus_wanted) <= limits::CPUS
            && percent <= 100
    }
}

impl StepEnd {
    /// Judges the watcher's file at the monotonic time `now`. `found` is `None` if root could not
    /// look for the watcher.
    pub fn judge(bytes: &[u8], found: Option<WatcherProcess>, now: Duration) -> Self {
        let is_blank = bytes.iter().all(|&byte| byte == 0);
        let counts = if !is_blank {
            serde_json::from_slice(bytes)
                .ok()
                .filter(WorkerCounts::is_possible)
        } else if matches!(
            found,
            Some(WatcherProcess::Running | WatcherProcess::Stopped)
        ) {
            Some(WorkerCounts::default())
        } else {
            None
        };
        let watcher = match counts {
            None if is_blank => WatcherState::Missing,
            None => WatcherState::Invalid,
            Some(counts) if found == Some(WatcherProcess::Stopped) && !counts.is_final => {
                WatcherState::Stuck
            }
            Some(counts) if is_blank || counts.is_final => WatcherState::Ok,
            Some(_) if found == Some(WatcherProcess::Gone) => WatcherState::Killed,
            Some(counts) if now.saturating_sub(Duration::from_secs(counts.at)) > STALE => {
                WatcherState::Stuck
            }
            Some(_) => WatcherState::Ok,
        };
        Self { watcher, counts }
    }

    /// The line for the slurmd log.
    pub fn line(&self, step: &Step, mode: Mode, user: &str, host: &str, usage: StepRun) -> String {
        let mut line = format!("ended {} watcher={}", step_fields(step, mode), self.watcher);
        if let Some(WorkerCounts {
            workers,
            local,
            moved,
            waits,
            advice,
            ..
        }) = self.counts
        {
            line += &format!(" workers={workers} local={local} moved={moved}");
            if let Some((short, percent)) = waits {
                let share = f64::from(percent) / 100.0;
                line += &format!(" short_of_cpus={short} cpu_wait={share:.2}");
            }
            if let Some(advice) = advice
                && local < workers
            {
                line += &format!(" cause={}", advice.cause);
            }
        }
        line += &format!(" {} {}", owner_fields(step, user), usage.fields(step));
        if let Some(count) = self.counts.and_then(|counts| counts.local_auto) {
            line += &format!(" local_auto={count}");
        }
        line + &format!(" node={}", field(host))
    }

    /// The step's end as the user is told of it, with a line for each thing that there is to say.
    pub fn sentences(&self) -> Vec<String> {
        let mut said = Vec::from_iter(match self.watcher {
            WatcherState::Ok | WatcherState::Missing => None,
            WatcherState::Invalid => Some("The watcher's record of this step is damaged.".into()),
            state => Some(format!(
                "The watcher was {state} before this step ended. From then on it steered nothing, and its record is incomplete."
            )),
        });
        let Some(counts) = self.counts.filter(|counts| counts.workers > 0) else {
            return said;
        };
        let workers = counted(counts.workers, "worker");
        let WorkerCounts { local, moved, .. } = counts;
        said.push(format!("{local} of {workers} ran next to their GPU for most of the time, and the watcher moved {moved}."));
        if let Some(count) = counts.local_auto {
            said.push(format!(
                "Under auto, {count} would have run next to their GPU."
            ));
        }
        // A watcher that was gone could not steer, whatever it had found before.
        if let Some(Advice { cause, remedy }) = counts.advice
            && local < counts.workers
            && self.watcher == WatcherState::Ok
        {
            said.push(format!(
                "The others were far because {}. Remedy: {remedy}.",
                cause.reason()
            ));
        }
        if let (Some((short, percent)), Some(remedy)) = (counts.waits, counts.short_remedy) {
            let verb = if short == 1 { "was" } else { "were" };
            let wanted = counted(counts.cpus_wanted, "CPU");
            said.push(format!(
                "{short} of {workers} {verb} short of CPUs, and threads spent {percent}% of their time waiting for one. \
                 A task wanted {wanted}. Remedy: {remedy}."
            ));
        }
        said
    }
}

#[cfg(test)]
mod tests {
    use super::WatcherProcess::{Gone, Running, Stopped};
    use super::*;
    use crate::place::report::{Change, FarCause, Remedy};

    const COUNTS: WorkerCounts = WorkerCounts {
        workers: 4,
        local: 3,
        moved: 2,
        waits: Some((1, 75)),
        cpus_wanted: 8,
        local_auto: Some(4),
        advice: Some(Advice {
            cause: FarCause::LauncherBinding,
            remedy: Remedy {
                whole_node: false,
                task_count: false,
                watcher: false,
                change: Some(Change::DropProgramBinding),
            },
        }),
        short_remedy: Some(ShortRemedy::LargerJob(16384)),
        at: 100,
        is_final: false,
    };

    fn state(bytes: &[u8], found: Option<WatcherProcess>, now: u64) -> String {
        let ending = StepEnd::judge(bytes, found, Duration::from_secs(now));
        format!(
            "{} {:?}",
            ending.watcher,
            ending.counts.map(|it| it.workers)
        )
    }

    #[test]
    fn a_watcher_that_is_gone_or_silent_is_told_from_one_at_work() {
        let (bytes, last) = (
            COUNTS.to_bytes(),
            WorkerCounts {
                is_final: true,
                ..COUNTS
            }
            .to_bytes(),
        );
        assert_eq!(state(&bytes, Some(Running), 101), "ok Some(4)");
        assert_eq!(state(&bytes, Some(Stopped), 101), "stuck Some(4)");
        assert_eq!(state(&bytes, None, 101), "ok Some(4)");
        assert_eq!(state(&last, Some(Gone), 900), "ok Some(4)");
        assert_eq!(state(&bytes, Some(Gone), 101), "killed Some(4)");
        assert_eq!(state(&bytes, Some(Running), 200), "stuck Some(4)");
        assert_eq!(state(&[0; COUNTS_BYTES], Some(Running), 1), "ok Some(0)");
        assert_eq!(state(&[0; COUNTS_BYTES], Some(Gone), 1), "missing None");
    }

    #[test]
    fn the_largest_counts_fit_and_anything_else_is_invalid() {
        let most = limits::TASKS as u16;
        let largest = WorkerCounts {
            workers: most,
            local: most,
            moved: most,
            waits: Some((most, 100)),
            cpus_wanted: most,
            at: u64::MAX,
            ..COUNTS
        };
        assert_eq!(largest.to_bytes().len(), COUNTS_BYTES);
        assert_eq!(state(&largest.to_bytes(), None, 1), "ok Some(16384)");
        let text = String::from_utf8(COUNTS.to_bytes()).unwrap();
        for (right, wrong) in [
            (":3", ":5"),
            (",75", ",101"),
            ("LauncherBinding", "x user=root"),
            ("{", "{\"a\":1,"),
            ("}", ""),
        ] {
            assert_eq!(
                state(text.replace(right, wrong).as_bytes(), None, 1),
                "invalid None",
                "{wrong}"
            );
        }
    }
}

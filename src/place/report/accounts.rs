//! Adds up where a step's workers ran and how long they waited, from the watcher's samples.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Advice, StepView, WorkerCounts};
use crate::sys::{Pid, limits};
use crate::worker::driving::RanLocal;
use crate::worker::load::Load;

/// A process's id and its start time.
type ProcessId = (Pid, u64);

/// A load, summed over the time for which it was measured.
#[derive(Debug, Clone, Copy, Default)]
struct LoadOverTime {
    /// The sum, in seconds of one CPU.
    total: Load,
    seconds: f64,
}

impl LoadOverTime {
    fn add(&mut self, load: Load, elapsed: Duration) {
        self.total += load * elapsed.as_secs_f64();
        self.seconds += elapsed.as_secs_f64();
    }

    /// The average load, in CPUs.
    fn average(self) -> Load {
        self.total * self.seconds.max(f64::EPSILON).recip()
    }
}

/// How long `auto` would have had a worker near its GPU, and how long far from it.
#[derive(Debug, Clone, Copy, Default)]
struct Forecast {
    near: Duration,
    far: Duration,
}

/// What the watcher saw of one worker in one look.
#[derive(Debug, Clone, Copy, Default)]
pub struct WorkerSample {
    /// Where it ran.
    pub ran: RanLocal,
    /// Why it was far, if it was.
    pub advice: Option<Advice>,
    /// Under `report`, whether `auto` would have had it near.
    pub near_under_auto: Option<bool>,
}

/// The totals of one process that has held a GPU.
#[derive(Debug, Clone, Default)]
struct Account {
    ran: RanLocal,
    /// The time for which it was far, for each pair of cause and remedy.
    far: BTreeMap<Advice, Duration>,
    /// Under `report`, where `auto` would have had it.
    forecast: Option<Forecast>,
    /// Its own load and its descendants'.
    work: Option<LoadOverTime>,
    was_moved: bool,
}

/// The sums of any number of workers' accounts.
#[derive(Debug, Clone, Default)]
struct Totals {
    workers: u16,
    local: u16,
    moved: u16,
    short: u16,
    local_under_auto: u16,
    /// The workers' load, in seconds of one CPU. `None` if no load was measured.
    load: Option<Load>,
    far: BTreeMap<Advice, Duration>,
}

impl Totals {
    fn add(&mut self, account: &Account) {
        self.workers += 1;
        if account.was_moved {
            self.moved += 1;
        }
        if account.forecast.is_some_and(|it| it.near > it.far) {
            self.local_under_auto += 1;
        }
        if account.ran.is_mostly_near() {
            self.local += 1;
        } else {
            for (&cause, &time) in &account.far {
                *self.far.entry(cause).or_default() += time;
            }
        }
        if let Some(work) = account.work {
            *self.load.get_or_insert_default() += work.total;
            if work.average().is_short() {
                self.short += 1;
            }
        }
    }
}

/// A step's workers on one node. Each process counts once, whatever GPUs it uses.
#[derive(Debug, Clone, Default)]
pub struct StepAccounts {
    running: BTreeMap<ProcessId, Account>,
    ended: Totals,
    /// The combined load of each task's workers, over the time for which the task had any worker.
    tasks: BTreeMap<usize, LoadOverTime>,
}

impl StepAccounts {
    /// Records one look at a worker.
    pub fn add_look(&mut self, id: ProcessId, seen: WorkerSample, elapsed: Duration) {
        let is_full = self.running.len() + usize::from(self.ended.workers) >= limits::TASKS;
        if is_full && !self.running.contains_key(&id) {
            return;
        }
        let account = self.running.entry(id).or_default();
        account.ran += seen.ran;
        if let Some(advice) = seen.advice {
            *account.far.entry(advice).or_default() += elapsed;
        }
        match seen.near_under_auto {
            Some(true) => account.forecast.get_or_insert_default().near += elapsed,
            Some(false) => account.forecast.get_or_insert_default().far += elapsed,
            None => {}
        }
    }

    /// Records one sample of loads. Each entry has a worker, the rank of its task, and its load in CPUs.
    pub fn add_loads(&mut self, loads: &[(ProcessId, usize, Load)], elapsed: Duration) {
        let mut of_task: BTreeMap<usize, Load> = BTreeMap::new();
        for &(id, task, load) in loads {
            *of_task.entry(task).or_default() += load;
            if let Some(account) = self.running.get_mut(&id) {
                account.work.get_or_insert_default().add(load, elapsed);
            }
        }
        for (task, load) in of_task {
            self.tasks.entry(task).or_default().add(load, elapsed);
        }
    }

    /// Records that a worker has been moved. Returns true the first time for each known worker.
    pub fn note_move(&mut self, id: ProcessId) -> bool {
        let Some(account) = self.running.get_mut(&id) else {
            return false;
        };
        let is_first = !account.was_moved;
        account.was_moved = true;
        is_first
    }

    /// Adds the workers that have ended to the totals, and drops their accounts.
    pub fn close_ended(&mut self, is_running: impl Fn(ProcessId) -> bool) {
        self.running.retain(|&id, account| {
            let stays = is_running(id);
            if !stays {
                self.ended.add(account);
            }
            stays
        });
    }

    /// The numbers so far. `now` is the monotonic clock.
    pub fn counts(&self, step: &StepView, now: Duration, is_final: bool) -> WorkerCounts {
        let mut totals = self.ended.clone();
        for account in self.running.values() {
            totals.add(account);
        }
        let demands = self.tasks.values().map(|work| work.average().demand());
        let percent = |load: Load| (100.0 * load.wait_share()).round() as u8;
        let wanted = demands.fold(1.0, f64::max).round().min(limits::CPUS.into()) as u16;
        let longest_far = totals.far.iter().max_by_key(|&(_, time)| time);
        WorkerCounts {
            workers: totals.workers,
            local: totals.local,
            moved: totals.moved,
            waits: totals.load.map(|load| (totals.short, percent(load))),
            local_auto: (!step.policy.acts()).then_some(totals.local_under_auto),
            cpus_wanted: wanted,
            advice: longest_far.map(|(&advice, _)| advice),
            short_remedy: (totals.short > 0).then(|| step.advise_short(wanted.into())),
            at: now.as_secs(),
            is_final,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::fixture::{nvidia, sparse};
    use crate::worker::policy::Policy;

    /// The workers of one task run in these groups, one group after another. Each wants three CPUs.
    fn counts(groups: &[&[Pid]]) -> WorkerCounts {
        let (mut accounts, second) = (StepAccounts::default(), Duration::from_secs(1));
        let load = Load {
            running: 1.0,
            waiting: 2.0,
        };
        for group in groups {
            accounts.close_ended(|(pid, _)| group.contains(&pid));
            for &pid in *group {
                accounts.add_look((pid, 0), WorkerSample::default(), second);
            }
            let loads = Vec::from_iter(group.iter().map(|&pid| ((pid, 0), 0, load)));
            accounts.add_loads(&loads, second);
        }
        let step = StepView {
            node: &sparse(nvidia),
            policy: &Policy::Lift,
            has_watcher: true,
            facts: Default::default(),
            job: None,
            cpus: None,
        };
        accounts.counts(&step, second, true)
    }

    #[test]
    fn workers_that_ran_one_after_another_do_not_add_up_their_cpus() {
        let [together, in_turn] = [counts(&[&[1, 2, 3, 4]]), counts(&[&[1], &[2], &[3], &[4]])];
        assert_eq!((together.workers, together.cpus_wanted), (4, 12));
        assert_eq!((in_turn.workers, in_turn.cpus_wanted), (4, 3));
        assert_eq!(in_turn.waits, Some((4, 67)));
    }
}

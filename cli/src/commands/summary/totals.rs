//! Files each line's numbers under its mode, user, partition, node and cause.

use gpu_affinity_core::place::report::FarCause;

use super::filter::{Filter, FilterResult};
use super::gpu_time::GpuTime;
use super::line::{self, Ended, Event, Job, Line, Names, Step};
use super::rows::Rows;
use super::scripts::{Script, Scripts};
use super::sums::Sums;
use super::table;

/// All that the logs add up to.
#[derive(Debug, Default)]
pub struct Totals {
    pub filter: Filter,
    pub all: Sums,
    pub modes: table::Words,
    pub users: table::Names,
    pub partitions: table::Names,
    pub nodes: table::Names,
    /// Only the steps with tasks or workers that stay far.
    pub causes: table::Words,
    pub forecast: Option<Forecast>,
    pub launchers: u64,
    pub binds_itself: u64,
    pub gpu_uncertain: u64,
    pub refused: u64,
    pub errors: u64,
    pub off: u64,
    /// The refused steps, by reason.
    pub refusal_reasons: table::Words,
    /// The steps with an error, by reason.
    pub error_reasons: table::Words,
    /// The closing lines, by the watcher's state.
    pub watchers: table::Words,
    /// The steps with workers whose lines do not give their GPU time.
    pub untimed_steps: u64,
    /// Every line read.
    pub lines: u64,
    /// The lines of steps that were read whole, and that the filter let through.
    pub used_lines: u64,
    pub damaged_lines: u64,
    pub undated_lines: u64,
    pub damaged_files: u64,
    scripts: Scripts,
}

/// The workers under `report` whose lines say what `auto` would have done.
#[derive(Debug, Default, Clone, Copy, serde::Serialize)]
pub struct Forecast {
    pub workers: u64,
    pub local: u64,
    pub local_auto: u64,
}

impl Totals {
    pub fn new(filter: Filter) -> Self {
        Self {
            filter,
            ..Self::default()
        }
    }

    /// Adds a line, given as the text before our prefix and the text after it.
    pub fn add(&mut self, before: &[u8], after: &[u8]) {
        match line::parse(before, after) {
            Line::Whole(job, event) => match self.filter.judge(before, &job) {
                FilterResult::Counts => self.add_event(&job, &event),
                FilterResult::Undated => self.undated_lines += 1,
                FilterResult::LeftOut => {}
            },
            Line::Damaged => self.damaged_lines += 1,
            Line::Other => {}
        }
    }

    /// After the last line: adds the time of the scripts that were held back.
    pub fn finish(&mut self) {
        for script in self.scripts.take_all() {
            self.add_script(script);
        }
    }

    /// Whether any process was seen to hold a GPU. Otherwise only the launches' tasks are known.
    pub fn has_workers(&self) -> bool {
        self.all.workers.count > 0
    }

    /// The lines that are not about a step, or that the filter left out.
    pub fn other_lines(&self) -> u64 {
        self.lines - self.used_lines - self.damaged_lines
    }

    fn add_event(&mut self, job: &Job, event: &Event) {
        self.used_lines += 1;
        match event {
            Event::Counted(step) => self.add_step(step),
            Event::Launcher => self.launchers += 1,
            Event::BindsItself => self.binds_itself += 1,
            Event::GpuUncertain => self.gpu_uncertain += 1,
            Event::Refused(reason) => {
                self.refused += 1;
                self.refusal_reasons.count_step(*reason);
            }
            Event::Error(reason) => {
                self.errors += 1;
                self.error_reasons.count_step(*reason);
            }
            Event::Ended(ended) => self.add_ending(job, ended),
            Event::Off => self.off += 1,
        }
    }

    fn add_step(&mut self, step: &Step) {
        let rows = self.rows(step.mode, step.names, step.local_after < step.tasks);
        self.add_to(rows, |sums| sums.add_step(step, rows.known_cause));
    }

    fn add_ending(&mut self, job: &Job, ended: &Ended) {
        let workers = ended.workers;
        let node = ended.names.node;
        self.watchers.count_step(Some(ended.watcher));
        if workers.count == 0 && ended.gpu_seconds.is_none() {
            return;
        }
        let rows = self.rows(ended.mode, ended.names, workers.local < workers.count);
        self.add_to(rows, |sums| sums.add_workers(workers, rows.known_cause));
        if let Some(local_auto) = ended.local_auto
            && workers.count > 0
        {
            let forecast = self.forecast.get_or_insert_default();
            forecast.workers += workers.count;
            forecast.local += workers.local;
            forecast.local_auto += local_auto;
        }
        match ended.gpu_seconds {
            None => self.untimed_steps += 1,
            Some(gpu_seconds) if ended.is_script => {
                let script = Script {
                    gpu_seconds,
                    workers,
                    rows,
                };
                self.scripts.hold(job, node, script);
            }
            Some(gpu_seconds) => {
                self.scripts.note_step(job, node, gpu_seconds);
                self.add_time(rows, GpuTime::of_step(gpu_seconds, workers));
            }
        }
        for script in self.scripts.make_room() {
            self.add_script(script);
        }
    }

    fn add_script(&mut self, script: Script) {
        self.add_time(
            script.rows,
            GpuTime::of_step(script.gpu_seconds, script.workers),
        );
    }

    fn add_time(&mut self, rows: Rows, time: GpuTime) {
        self.add_to(rows, |sums| sums.add_time(time, rows.known_cause));
    }

    fn rows(&mut self, mode: &str, names: Names, is_far: bool) -> Rows {
        Rows {
            mode: self.modes.position(Some(mode)),
            user: self.users.position(names.user),
            partition: self.partitions.position(names.partition),
            node: self.nodes.position(names.node),
            cause: is_far.then(|| self.causes.position(names.cause)),
            known_cause: names.cause.and_then(known_cause),
        }
    }

    fn add_to(&mut self, rows: Rows, add: impl Fn(&mut Sums)) {
        add(&mut self.all);
        add(self.modes.at(rows.mode));
        add(self.users.at(rows.user));
        add(self.partitions.at(rows.partition));
        add(self.nodes.at(rows.node));
        if let Some(cause) = rows.cause {
            add(self.causes.at(cause));
        }
    }
}

fn known_cause(word: &str) -> Option<FarCause> {
    FarCause::ALL.iter().copied().find(|it| it.word() == word)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::summary::scripts::JOBS;

    #[test]
    fn a_script_meets_its_step_across_many_other_jobs_and_none_is_lost() {
        let mut totals = Totals::default();
        let mut add = |job: usize, step: &str| {
            let line = format!(
                "ended job={job} step={step} mode=auto watcher=ok seconds=1 gpus=1 node=n1"
            );
            totals.add(b"", line.as_bytes());
        };
        for job in 1..=3 * JOBS {
            add(job, "batch");
            if job > JOBS / 4 {
                add(job - JOBS / 4, "0");
            }
        }
        totals.finish();
        assert_eq!(totals.all.time.unwrap().total, 3000 * JOBS as u64);
    }
}

//! What some steps add up to.

use std::cmp::Reverse;

use gpu_affinity_core::place::report::FarCause;

use super::gpu_time::GpuTime;
use super::line::{Step, Workers};

/// The mode whose lines say what `auto` would have done.
pub const REPORT: &str = "report";

/// The sums of some steps.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Sums {
    pub steps: u64,
    pub tasks: u64,
    pub local_before: u64,
    pub local_after: u64,
    /// The tasks that really ran far. Under `report`, nothing was moved.
    pub ran_far: u64,
    pub workers: Workers,
    /// The steps of which some worker was short of CPUs.
    pub short_steps: u64,
    /// `None` if no line gave a GPU time.
    pub time: Option<GpuTime>,
    far_by_cause: Vec<(FarCause, Far)>,
}

/// The tasks, workers and GPU time that are far for one cause.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
struct Far {
    tasks: u64,
    workers: u64,
    time: u64,
}

impl Sums {
    pub fn add_step(&mut self, step: &Step, cause: Option<FarCause>) {
        self.steps += 1;
        self.tasks += step.tasks;
        self.local_before += step.local_before;
        self.local_after += step.local_after;
        let local = if step.mode == REPORT {
            step.local_before
        } else {
            step.local_after
        };
        self.ran_far += step.tasks - local;
        if let Some(cause) = cause {
            self.far_because(cause).tasks += step.tasks - step.local_after;
        }
    }

    pub fn add_workers(&mut self, workers: Workers, cause: Option<FarCause>) {
        self.workers.count += workers.count;
        self.workers.local += workers.local;
        self.workers.moved += workers.moved;
        self.workers.short_of_cpus += workers.short_of_cpus;
        if workers.short_of_cpus > 0 {
            self.short_steps += 1;
        }
        if let Some(cause) = cause {
            self.far_because(cause).workers += workers.count - workers.local;
        }
    }

    pub fn add_time(&mut self, time: GpuTime, cause: Option<FarCause>) {
        self.time.get_or_insert_default().add(time);
        if let Some(cause) = cause {
            let far = self.far_because(cause);
            far.time = far.time.saturating_add(time.far);
        }
    }

    /// The counts for a cause, which are created if the cause is new.
    fn far_because(&mut self, cause: FarCause) -> &mut Far {
        let causes = &mut self.far_by_cause;
        let position = match causes.iter().position(|it| it.0 == cause) {
            Some(position) => position,
            None => {
                // There may be 150,000 of these lists, and most have one cause.
                causes.reserve_exact(1);
                causes.push((cause, Far::default()));
                causes.len() - 1
            }
        };
        &mut causes[position].1
    }

    pub fn far_workers(&self) -> u64 {
        self.workers.count - self.workers.local
    }

    pub fn far_time(&self) -> u64 {
        self.time.map_or(0, |time| time.far)
    }

    /// The tasks that the plugin did not make local, or under `report` would not.
    pub fn stay_far(&self) -> u64 {
        self.tasks - self.local_after
    }

    /// The cause that keeps the most tasks and workers far.
    pub fn main_cause(&self) -> Option<FarCause> {
        self.worst_cause(|far| (0, far.tasks + far.workers))
    }

    /// The cause that keeps workers far for the most time, or else keeps the most of them far.
    pub fn main_cause_of_workers(&self) -> Option<FarCause> {
        self.worst_cause(|far| (far.time, far.workers))
    }

    fn worst_cause(&self, badness: fn(Far) -> (u64, u64)) -> Option<FarCause> {
        let weighed = self
            .far_by_cause
            .iter()
            .map(|&(cause, far)| (badness(far), Reverse(cause)));
        let (weight, Reverse(cause)) = weighed.max()?;
        if weight > (0, 0) { Some(cause) } else { None }
    }
}

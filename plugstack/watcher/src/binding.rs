//! Binds each worker next to its GPU, as `near` and `strict` do.

use std::collections::HashMap;
use std::time::Duration;

use gpu_affinity_core::place::workers;
use gpu_affinity_core::sys::CpuSet;
use gpu_affinity_core::worker::workers::{Member, Worker, group};

use crate::context::StepContext;
use crate::pace::{Backoff, OPENING};
use crate::pages::PageMigrator;
use crate::process::{ProcessId, WatchedProcess};
use crate::step::StepProcesses;
use crate::threads::Target;
use crate::verbose::VerboseLog;

/// Workers start together, so one that was moved is likely to have siblings.
const AFTER_A_MOVE: Duration = Duration::from_secs(2);

/// Where one process is to run.
struct Bound {
    target: Target,
    /// The position of its worker. `None` if it is only going back to its task's CPUs.
    worker: Option<usize>,
    /// When to look at its threads again.
    looks: Backoff,
    /// Whether the user has been told that the process's own binding is left as it is.
    is_announced: bool,
}

/// The workers of a step under `near` or `strict`, and the CPUs that each of their processes is to have.
pub struct Binding<'a> {
    context: &'a StepContext<'a>,
    workers: Vec<Worker>,
    /// Each worker's CPUs. With `None`, it keeps those of its task.
    shares: Vec<Option<CpuSet>>,
    bound: HashMap<ProcessId, Bound>,
    last_move: Duration,
}

impl<'a> Binding<'a> {
    pub fn new(context: &'a StepContext<'a>) -> Self {
        Self {
            context,
            workers: Vec::new(),
            shares: Vec::new(),
            bound: HashMap::new(),
            last_move: Duration::ZERO,
        }
    }

    /// Whether new workers are likely.
    pub fn expects_workers(&self, now: Duration) -> bool {
        now < OPENING || now < self.last_move + AFTER_A_MOVE
    }

    pub fn advance(
        &mut self,
        step: &mut StepProcesses,
        has_changed: bool,
        pages: &mut PageMigrator,
        log: &mut VerboseLog,
        now: Duration,
    ) {
        if has_changed {
            self.share_out(step, now);
        }
        for watched in &mut step.processes {
            self.enforce(watched, pages, log, now);
        }
    }

    /// Works out which worker each process belongs to, and so which CPUs it is to have.
    fn share_out(&mut self, step: &StepProcesses, now: Duration) {
        let config = self.context.config;
        let members = step
            .processes
            .iter()
            .enumerate()
            .map(|(position, watched)| Member {
                parent: step.parent(position),
                task: watched.task,
                from_env: &watched.variables.gpus,
                held: &watched.gpus.held,
            });
        let grouped = group(&Vec::from_iter(members), &config.tasks, config.pool.len());
        if grouped.workers != self.workers {
            self.shares = workers::share(config, &grouped.workers);
            self.workers = grouped.workers;
        }
        let mut of_process = grouped.of_member;
        let mut earlier = std::mem::take(&mut self.bound);
        for (position, watched) in step.processes.iter().enumerate() {
            // In a job that binds itself, a process that holds no GPU only follows the worker that started it.
            if config.policy.binds_itself() && !watched.is_worker {
                of_process[position] = step.parent(position).and_then(|parent| of_process[parent]);
            }
            let worker = of_process[position];
            let cpus = match worker.and_then(|worker| self.shares[worker].as_ref()) {
                Some(cpus) => cpus,
                None if watched.default_masks.was_moved() => &config.tasks[watched.task].cpus,
                None => continue,
            };
            let bound = match earlier.remove(&watched.id()) {
                Some(bound) if bound.target.cpus == *cpus => Bound { worker, ..bound },
                other => Bound {
                    target: Target::new(cpus),
                    worker,
                    looks: Backoff::start(now),
                    is_announced: other.is_some_and(|it| it.is_announced),
                },
            };
            self.bound.insert(watched.id(), bound);
        }
    }

    fn enforce(
        &mut self,
        watched: &mut WatchedProcess,
        pages: &mut PageMigrator,
        log: &mut VerboseLog,
        now: Duration,
    ) {
        let Some(bound) = self.bound.get_mut(&watched.id()) else {
            return;
        };
        // A library may undo the move as it starts.
        bound.looks.restart_at(watched.last_start);
        if !watched.may_be_bound() || !bound.looks.take_look(watched.cpu_time, now) {
            return;
        }
        let outcome = bound.target.enforce(
            self.context.files,
            watched.process.pid,
            &mut watched.default_masks,
        );
        if outcome.moved > 0 {
            // A thread that was being started may have missed the move.
            bound.looks = Backoff::start(now);
            self.last_move = now;
            watched.was_moved = true;
        }
        let Some(gpus) = bound.worker.map(|worker| &self.workers[worker].gpus) else {
            return;
        };
        if outcome.moved_main {
            log.of_process(
                watched,
                gpus,
                &format!("moved to CPUs {}", bound.target.cpus),
            );
            pages.follow(watched, gpus, &bound.target.cpus);
        } else if let Some(chosen) = outcome.chosen
            && !bound.is_announced
        {
            bound.is_announced = true;
            log.of_process(
                watched,
                gpus,
                &format!("left on CPUs {chosen}, which the job chose"),
            );
        }
    }
}

//! The pipeline as one worker runs it under `gpu-affinity exec`.
//!
//! The workers do not talk to each other. Each plans all the workers from the same input, and takes its own part.

use super::{PlacementContext, PlannedStep, TaskActions, place, record};
use crate::config::Mode;
use crate::numbering::VisibleGpus;
use crate::place::report::{Advice, Change, FarCause, Remedy, task_table};
use crate::plan::{CpuRequest, Note, Pool, Refusal, Request, Task};
use crate::sys::{CpuSet, Env, env};
use crate::worker::LocalRank;
use crate::worker::facts::StepFacts;

/// What a worker knows.
pub struct WorkerInputs<'a> {
    /// The machine and the settings in force.
    pub context: PlacementContext<'a>,
    /// The worker's rank among its launcher's workers.
    pub worker: &'a LocalRank,
    /// The CPUs on which workers may be placed.
    pub pool: &'a Pool,
    /// Whether the pool is for all the workers, and not for this worker alone.
    pub pool_is_shared: bool,
    /// The CPUs that the worker has at its start.
    pub own: &'a CpuSet,
    /// The worker's environment variables.
    pub env: &'a Env,
    /// The GPUs that those variables select.
    pub visible: &'a VisibleGpus,
}

impl WorkerInputs<'_> {
    /// Decides this worker's CPUs, memory policy, variables and messages.
    pub fn decide(&self) -> Result<TaskActions, Refusal> {
        let worker = self.worker;
        let gpus = if self.pool_is_shared {
            let ordered =
                self.visible
                    .in_new_order(self.context.node, self.context.settings, self.env);
            worker.gpus_of_each(&ordered)
        } else {
            vec![self.visible.gpus.clone()]
        };
        let rank = worker.rank % gpus.len();
        let held = self.pool.cpus().unwrap_or(self.own);
        let request = Request {
            tasks: Task::all_on(gpus, held),
            pool: self.pool.clone(),
            threads_per_core: worker.threads_per_core,
            need: worker
                .cpus_per_task
                .map_or(CpuRequest::Unstated, CpuRequest::PerTask),
            mem_bind: worker.mem_bind,
            ..Request::default()
        };
        let mut placed = place(self.context, request)?;
        if !placed.plan.binds_cpus {
            placed.plan.tasks[rank].cpus = self.own.clone();
        }

        // Variables that the plugin exported for the launcher are not the user's own, so they are replaced.
        let mut changes = record::stale_for_worker(self.env);
        let mut env = self.env.clone();
        env::apply(&mut env, &changes);
        if placed.plan.binds_cpus {
            changes.extend(env::unset(env::CPU_BIND));
        }
        changes.extend(placed.variables(rank, self.visible, &env));
        let messages = if self.pool_is_shared && rank != worker.rank {
            vec![format!(
                "worker {} shares the CPUs of worker {rank}, since the launcher sets {} but not the number of workers",
                worker.rank, worker.source
            )]
        } else if rank == 0 {
            self.messages(&placed, &env)
        } else {
            Vec::new()
        };
        Ok(placed.outcome(rank, record::recorded(self.env, changes), messages))
    }

    fn messages(&self, placed: &PlannedStep, env: &Env) -> Vec<String> {
        let settings = self.context.settings;
        let mut messages = Vec::new();
        if placed.shows_table() || settings.mode == Mode::Report {
            messages.push(task_table(&placed.rows(Some(self.visible), env)));
        }
        let advice = if settings.typed_mode.is_some() {
            self.advice(placed)
        } else {
            None
        };
        let cause = advice.map(|advice| advice.cause);
        messages.extend(placed.notes(|note| placed.is_due(note, cause) && *note != Note::Launcher));
        if settings.verbose {
            messages.extend(placed.ports_down());
        }
        messages.extend(placed.reason(advice));
        messages
    }

    /// `exec` binds a worker once and nothing steers it later, so it is local only if all its CPUs are near.
    fn advice(&self, placed: &PlannedStep) -> Option<Advice> {
        let job = self.pool.cpus();
        let facts = StepFacts {
            is_script: true,
            ..placed.facts(job)
        };
        let mut advice = placed.advice(job, facts, true)?;
        if advice.cause == FarCause::Share && !self.context.settings.mode.is_hard() {
            advice.remedy = Remedy::of(Change::BindUnderNear);
        } else if advice.remedy.change == Some(Change::Steering) {
            advice.remedy = Remedy {
                whole_node: advice.cause == FarCause::JobCpus,
                ..Remedy::default()
            };
        }
        Some(advice)
    }
}

//! All that one task of a Slurm step is to do and say, worked out before it does any of it.

use super::{Briefing, Kind, Selection, Step, wishes};
use crate::config::{Mode, NicSettings, Policy};
use crate::env::{self, Changes, Context, Env};
use crate::node::{GpuIndex, Node};
use crate::plan::{self, Map, Note, Placement, Plan, Refusal, Task};
use crate::report::{TaskRow, Verdict, task_table};

/// What a task has learnt of its siblings' GPUs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Siblings {
    /// Slurm bound none, so all have the same as this task.
    Alike,
    /// Each told its own.
    Met(Vec<Vec<GpuIndex>>),
    /// One did not come in time.
    Missing,
}

/// What a task knows in `task_init`.
#[derive(Debug, Clone, Copy)]
pub struct Scene<'a> {
    /// Its step.
    pub step: &'a Step,
    /// The machine.
    pub node: &'a Node,
    /// The policy in force.
    pub policy: &'a Policy,
    /// The site's NIC settings.
    pub nic: &'a NicSettings,
    /// What root told it.
    pub briefing: &'a Briefing,
    /// Its variables.
    pub env: &'a Env,
    /// The GPUs that those select.
    pub selection: &'a Selection,
    /// Its siblings' GPUs.
    pub siblings: &'a Siblings,
}

/// What a task is to do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    /// Its placement.
    pub placement: Placement,
    /// Whether to bind it to the placement's CPUs.
    pub binds_cpus: bool,
    /// The changes to its variables.
    pub changes: Changes,
    /// For the log.
    pub verdict: Verdict,
    /// The step's local tasks under Slurm alone, and now.
    pub local: (usize, usize),
    /// Lines for the user. Only the first task has any.
    pub messages: Vec<String>,
}

impl Scene<'_> {
    /// Decides for the task of this local rank.
    pub fn decide(&self, rank: usize) -> Result<Decision, Refusal> {
        let request = self.step.request(self.gpus(), self.briefing, self.env);
        let plan = plan::plan(self.node, &request, self.policy, self.nic)?;
        let as_given = |(task, cpus): (&Task, _)| Task {
            gpus: task.gpus.clone(),
            cpus,
        };
        let given: Vec<Task> = request
            .tasks
            .iter()
            .zip(self.briefing.given.iter().cloned())
            .map(as_given)
            .collect();
        let mut changes = self.step.stale_binding(plan.binds_cpus);
        if plan.binds_cpus || !plan.tasks[rank].gpus.is_empty() {
            changes.extend(env::variables(
                self.context(&plan, self.selection, self.env),
                rank,
            ));
        }
        Ok(Decision {
            placement: plan.tasks[rank].clone(),
            binds_cpus: plan.binds_cpus,
            changes: env::recorded(self.env, changes),
            verdict: match plan.binds_cpus {
                true => Verdict::Placed,
                false if plan.notes.contains(&Note::Launcher) => Verdict::Launcher,
                false => Verdict::Kept,
            },
            local: (
                plan::local_tasks(&Map::new(self.node), &given, self.policy),
                plan.local_tasks(),
            ),
            messages: if rank == 0 {
                self.messages(&plan)
            } else {
                Vec::new()
            },
        })
    }

    /// Each task's GPUs as Slurm bound them, if it did.
    fn bound(&self) -> Option<&[Vec<GpuIndex>]> {
        let Siblings::Met(each) = self.siblings else {
            return None;
        };
        (wishes::binds_gpus(self.env) || each.iter().any(|gpus| *gpus != each[0])).then_some(each)
    }

    fn gpus(&self) -> Vec<Vec<GpuIndex>> {
        match self.bound() {
            Some(each) => each.to_vec(),
            None if *self.siblings == Siblings::Missing => plan::deal(&[], self.step.tasks),
            None => plan::deal(&self.selection.gpus, self.step.tasks),
        }
    }

    fn context<'a>(
        &'a self,
        plan: &'a Plan,
        selection: &'a Selection,
        env: &'a Env,
    ) -> Context<'a> {
        Context {
            node: self.node,
            plan,
            policy: self.policy,
            nic: self.nic,
            selection,
            env,
        }
    }

    fn messages(&self, plan: &Plan) -> Vec<String> {
        let mut messages = Vec::new();
        if self.policy.verbose {
            let would = if self.policy.mode == Mode::Report {
                "report changes nothing; auto would have "
            } else {
                ""
            };
            let traded = if self.briefing.traded {
                ", on cores traded inside the job"
            } else {
                ""
            };
            let table = task_table(
                &(0..plan.tasks.len())
                    .map(|rank| self.row(plan, rank))
                    .collect::<Vec<_>>(),
            );
            messages.push(format!(
                "{would}{} of {} tasks local{traded}\n{table}",
                plan.local_tasks(),
                plan.tasks.len()
            ));
            let hidden = |gpu| !self.selection.openable.contains(gpu);
            if self
                .bound()
                .is_some_and(|each| each.iter().flatten().any(hidden))
            {
                messages.push("a device cgroup hides each task's peers, which stops direct GPU-to-GPU transfers; use --gpu-bind=none, or from Slurm 23.11 --gres-flags=allow-task-sharing".into());
            }
        }
        if *self.siblings == Siblings::Missing {
            messages.push("locality is unknown: a task did not report its GPUs in time".into());
        } else if plan.tasks.iter().any(|task| task.gpus.is_empty()) {
            messages.push("locality is unknown: it is not certain which GPUs Slurm's variables select, so they stay as they are".into());
        }
        let by_srun = matches!(self.step.kind, Kind::Srun(_));
        let due = |note: &&Note| {
            note.is_due(self.policy)
                && (by_srun || !matches!(note, Note::Launcher | Note::Unconfined))
        };
        messages.extend(plan.notes.iter().filter(due).map(Note::to_string));
        messages
    }

    fn row(&self, plan: &Plan, rank: usize) -> TaskRow {
        // A sibling with GPUs of its own numbers just those.
        let theirs = (Selection::of_all(plan.tasks[rank].gpus.clone()), Env::new());
        let (selection, env) = if self.bound().is_some() {
            (&theirs.0, &theirs.1)
        } else {
            (self.selection, self.env)
        };
        TaskRow::new(
            self.node,
            rank,
            &plan.tasks[rank],
            env::variables(self.context(plan, selection, env), rank),
        )
    }
}

//! Gathers what the launch knows, for the advice on tasks that stay far.

use itertools::Itertools;

use super::PlannedStep;
use crate::node::GpuIndex;
use crate::place::report::{Advice, FarCause, FarProcess, MaskSource, Rivals, Stage, StepView};
use crate::plan::{CommandKind, MemBind, Note, NumaIndex, Pool, ProcessRole};
use crate::sys::CpuSet;
use crate::worker::facts::{LeftUnbound, NoTrade, StepFacts};
use crate::worker::policy::Policy;

impl PlannedStep<'_> {
    /// What the request alone tells of the step. `job` is the job's CPUs, where they are known.
    pub fn facts(&self, job: Option<&CpuSet>) -> StepFacts {
        let (request, tasks) = (&self.request, &self.plan.tasks);
        let in_all: CpuSet = tasks.iter().map(|task| &task.cpus).collect();
        let are_unbound = tasks.len() > 1 && tasks.iter().all(|task| task.cpus == in_all);
        StepFacts {
            holds_node: job.is_some_and(|job| self.context.node.cpus().is_subset(job)),
            is_confined: request.pool != Pool::Unconfined,
            is_script: request.role == ProcessRole::Script,
            is_launcher: self.is_launcher(),
            tasks: tasks.len(),
            cpus_per_task: (in_all.len() / tasks.len().max(1)).max(1),
            tasks_asked_for: tasks.len(),
            no_trade: if !self.context.settings.trade {
                Some(NoTrade::Forbidden)
            } else if request.mem_bind == MemBind::Fixed {
                Some(NoTrade::SrunOption)
            } else {
                (request.handling == CommandKind::Unread).then_some(NoTrade::Unread)
            },
            left_unbound: if self.plan.notes.contains(&Note::Overcommitted) {
                Some(LeftUnbound::Overcommitted)
            } else {
                are_unbound.then_some(LeftUnbound::Uneven)
            },
        }
    }

    /// The cause for the log line. That of a step which is not plain is its kind.
    pub fn cause(&self, advice: Option<Advice>) -> Option<FarCause> {
        match self.request.handling {
            CommandKind::Plain => advice.map(|advice| advice.cause),
            CommandKind::BindsItself => Some(FarCause::BindsItself),
            _ => Some(FarCause::GpuUncertain),
        }
    }

    /// The advice for a plain step's far tasks. A launcher gets any only for GPUs that none of
    /// its CPUs is next to.
    pub fn advice(
        &self,
        job: Option<&CpuSet>,
        facts: StepFacts,
        has_watcher: bool,
    ) -> Option<Advice> {
        if self.request.handling != CommandKind::Plain {
            return None;
        }
        let policy = match self.policy(None, None) {
            Policy::Observe { under_auto } => *under_auto,
            acting => acting,
        };
        let (node, within) = (self.context.node, self.context.settings.within);
        let machine = NumaIndex::new(node);
        let near = |gpus: &[GpuIndex]| machine.local_cpus(gpus, within);
        // Each process's near CPUs, its widest mask, and whether it is far.
        let mut processes: Vec<(CpuSet, &CpuSet, bool)> = Vec::new();
        for (task, given) in self.plan.tasks.iter().zip(&self.request.tasks) {
            if self.is_launcher() {
                let each = task
                    .gpus
                    .chunks(1)
                    .map(near)
                    .filter(|near| !near.is_empty());
                processes.extend(
                    each.map(|near| (near.clone(), &task.cpus, !near.intersects(&task.cpus))),
                );
            } else {
                let mask = if policy == Policy::Lift {
                    &given.cpus
                } else {
                    &task.cpus
                };
                processes.push((near(&task.gpus), mask, !task.local));
            }
        }
        let held: CpuSet = self.plan.tasks.iter().map(|task| &task.cpus).collect();
        let cpus = match &self.request.pool {
            Pool::Step(cpus) | Pool::Job(cpus) => cpus,
            Pool::Unconfined => &held,
        };
        let step = StepView {
            node,
            policy: &policy,
            has_watcher,
            facts,
            job,
            cpus: Some(cpus),
        };
        let far = processes
            .iter()
            .filter(|it| it.2)
            .unique_by(|(near, mask, _)| (near, mask.intersects(near)));
        let advise = |(near, mask, _): &(CpuSet, &CpuSet, bool)| {
            let rivals = Rivals::among(near, processes.iter().map(|it| (&it.0, it.1)));
            let process = FarProcess {
                near,
                mask,
                source: MaskSource::Launch,
                stage: Stage::Launch,
                rivals,
            };
            (mask.intersects(near), step.advise(&process))
        };
        // A task that cannot be steered needs the advice more.
        far.map(advise).min_by_key(|it| it.0).map(|it| it.1)
    }
}

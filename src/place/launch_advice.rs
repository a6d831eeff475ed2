//! Gathers what the launch knows, for the advice on tasks that stay far. `report/advice.rs` decides it.

use super::PlannedStep;
use crate::node::GpuIndex;
use crate::place::report::{Advice, FarCause, FarProcess, MaskSource, Rivals, Stage, StepView};
use crate::plan::{CommandKind, MemBind, Note, NumaIndex, Pool, ProcessRole};
use crate::sys::CpuSet;
use crate::worker::facts::{LeftUnbound, NoTrade, StepFacts};
use crate::worker::policy::Policy;

/// A process of the step, as the launch expects it to run.
struct ExpectedProcess<'a> {
    /// The CPUs next to its GPUs.
    near: CpuSet,
    /// The widest CPU mask that it can come to have.
    mask: &'a CpuSet,
    is_far: bool,
}

impl ExpectedProcess<'_> {
    fn can_be_steered(&self) -> bool {
        self.mask.intersects(&self.near)
    }
}

impl PlannedStep<'_> {
    /// The facts about the step that follow from its request alone. `job` is the job's CPUs, if they are known.
    pub fn facts(&self, job: Option<&CpuSet>) -> StepFacts {
        let request = &self.request;
        let tasks = &self.plan.tasks;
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
            } else if request.handling == CommandKind::Unread {
                Some(NoTrade::Unread)
            } else {
                None
            },
            left_unbound: if self.plan.notes.contains(&Note::Overcommitted) {
                Some(LeftUnbound::Overcommitted)
            } else if are_unbound {
                Some(LeftUnbound::Uneven)
            } else {
                None
            },
        }
    }

    /// The cause for the log line. If the step's command is not plain, the cause is the kind of the command.
    pub fn cause(&self, advice: Option<Advice>) -> Option<FarCause> {
        match self.request.handling {
            CommandKind::Plain => advice.map(|advice| advice.cause),
            CommandKind::BindsItself => Some(FarCause::BindsItself),
            _ => Some(FarCause::GpuUncertain),
        }
    }

    /// The advice for the far tasks of a plain step. A launcher gets advice only about GPUs that have
    /// none of the launcher's CPUs next to them.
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
        let node = self.context.node;
        let processes = self.expected_processes(&policy);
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
        let far = processes.iter().filter(|process| process.is_far);
        // A task that cannot be steered needs the advice more, and `false` sorts first.
        let neediest = far.min_by_key(|process| process.can_be_steered())?;
        let all = processes
            .iter()
            .map(|process| (&process.near, process.mask));
        Some(step.advise(&FarProcess {
            near: &neediest.near,
            mask: neediest.mask,
            source: MaskSource::Launch,
            stage: Stage::Launch,
            rivals: Rivals::among(&neediest.near, all),
        }))
    }

    /// One process for each task. A launcher is expected to start one for each GPU whose near CPUs are known.
    fn expected_processes(&self, policy: &Policy) -> Vec<ExpectedProcess<'_>> {
        let machine = NumaIndex::new(self.context.node);
        let near_cpus = |gpus: &[GpuIndex]| machine.local_cpus(gpus, self.context.settings.within);
        let mut processes = Vec::new();
        for (task, given) in self.plan.tasks.iter().zip(&self.request.tasks) {
            if self.is_launcher() {
                for &gpu in &task.gpus {
                    let near = near_cpus(&[gpu]);
                    if !near.is_empty() {
                        let is_far = !near.intersects(&task.cpus);
                        processes.push(ExpectedProcess {
                            near,
                            mask: &task.cpus,
                            is_far,
                        });
                    }
                }
            } else {
                let mask = if *policy == Policy::Lift {
                    &given.cpus
                } else {
                    &task.cpus
                };
                processes.push(ExpectedProcess {
                    near: near_cpus(&task.gpus),
                    mask,
                    is_far: !task.local,
                });
            }
        }
        processes
    }
}

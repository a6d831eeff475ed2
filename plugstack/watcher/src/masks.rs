//! Replaces CPU masks that are out of date: a share that was lifted, CPUs that were swapped, or a brief mask.
//!
//! Threads are found by their mask's value. So this reaches programs that cannot be read, threads that
//! were born during a change, and a mask that a program has saved and restored.

use std::collections::HashMap;
use std::time::Duration;

use gpu_affinity_core::sys::process::Thread;
use gpu_affinity_core::sys::{CpuSet, Pid, bind, printable, process};
use gpu_affinity_core::worker::brief_mask::{BriefMask, MaskUse, Suspect, UsedMasks};
use gpu_affinity_core::worker::lift::LiftReason;

use crate::context::StepContext;
use crate::pace::Backoff;
use crate::process::{ProcessId, WatchedProcess};
use crate::sampler::Look;
use crate::step::StepProcesses;

/// Why a CPU mask is replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    LiftTask(LiftReason),
    /// Only this Open MPI rank and its descendants are lifted.
    LiftRank(Pid),
    Swap,
}

/// Within one task, threads with the mask `from` are to have `to`.
#[derive(Debug, Clone)]
pub struct Replacement {
    pub task: usize,
    pub from: CpuSet,
    pub to: CpuSet,
    pub change: Change,
}

impl Replacement {
    fn reaches(&self, watched: &WatchedProcess) -> bool {
        // On a share of one core, a thread that OpenMP has bound has the same mask as the share.
        let keeps_binding = watched.variables.has_openmp_binding && self.change != Change::Swap;
        let is_within = match self.change {
            Change::LiftRank(rank) => watched.descends_from(rank),
            Change::LiftTask(_) | Change::Swap => true,
        };
        watched.task == self.task && is_within && !keeps_binding
    }

    /// Whether this takes a process that holds a GPU to other CPUs.
    pub fn swaps(&self, watched: &WatchedProcess) -> bool {
        self.change == Change::Swap && self.reaches(watched) && watched.is_worker
    }

    /// What was done, for `verbose`.
    pub fn describe(&self, step: &StepProcesses) -> String {
        let Self { task, from, to, .. } = self;
        let why = match self.change {
            Change::Swap => return format!("task {task} has exchanged CPUs {from} for CPUs {to}"),
            Change::LiftRank(pid) => {
                let name = step
                    .position(pid)
                    .map(|at| printable(&step.processes[at].process.name));
                let name = name.unwrap_or_default();
                return format!(
                    "{name} (process {pid}) gets CPUs {to}, since mpirun's default, {from}, is far from its GPU"
                );
            }
            Change::LiftTask(LiftReason::Far) => "is far from its GPU",
            Change::LiftTask(LiftReason::Short) => "has too few cores",
            Change::LiftTask(LiftReason::Unmeasured) => {
                "may have too few cores, which this kernel does not tell"
            }
        };
        format!("task {task} gets CPUs {to} back, since its share, {from}, {why}")
    }
}

/// Replaces masks, and later finds the threads that have got an old one back.
pub struct MaskKeeper<'a> {
    context: &'a StepContext<'a>,
    /// Each task's CPUs now, by its rank.
    of_tasks: Vec<CpuSet>,
    /// The replacements that have been made, which also apply to threads that are found later.
    in_force: Vec<Replacement>,
    brief: UsedMasks,
    /// When to look at each process's threads again. One that is not here is due.
    checks: HashMap<ProcessId, Backoff>,
}

impl<'a> MaskKeeper<'a> {
    pub fn new(context: &'a StepContext<'a>) -> Self {
        Self {
            context,
            of_tasks: context
                .config
                .tasks
                .iter()
                .map(|task| task.cpus.clone())
                .collect(),
            in_force: Vec::new(),
            brief: UsedMasks::default(),
            checks: HashMap::new(),
        }
    }

    pub fn of_tasks(&self) -> &[CpuSet] {
        &self.of_tasks
    }

    /// Makes the replacements. All threads are listed before any is moved, so that two tasks which
    /// change places are on each other's CPUs only for a moment.
    pub fn replace(&mut self, step: &StepProcesses, replacements: &[Replacement], now: Duration) {
        let mut moves = Vec::new();
        for new in replacements {
            for watched in step.processes.iter().filter(|it| new.reaches(it)) {
                self.checks.insert(watched.id(), Backoff::start(now));
                let threads = self
                    .threads_of(watched)
                    .filter(|(_, mask)| *mask == new.from);
                moves.extend(threads.map(|(thread, _)| (thread, new.to.clone())));
            }
        }
        give(&moves);
        for new in replacements {
            self.remember(step, new);
        }
    }

    fn remember(&mut self, step: &StepProcesses, new: &Replacement) {
        if !matches!(new.change, Change::LiftRank(_)) {
            self.of_tasks[new.task] = new.to.clone();
            self.brief.replace_real(new.task, &new.from, &new.to);
            for earlier in self.in_force.iter_mut().filter(|it| it.task == new.task) {
                earlier.to = new.to.clone();
            }
        }
        self.in_force.retain(|earlier| match earlier.change {
            Change::LiftRank(rank) => step.position(rank).is_some() && earlier.change != new.change,
            Change::LiftTask(_) | Change::Swap => earlier.from != earlier.to,
        });
        self.in_force.push(new.clone());
    }

    /// Notes that a thread of this process has had a brief mask.
    pub fn note_move(
        &mut self,
        watched: &WatchedProcess,
        brief: &BriefMask,
        used: MaskUse,
        now: Duration,
    ) {
        self.brief.add(brief, used);
        self.checks.insert(watched.id(), Backoff::start(now));
    }

    /// Looks at the threads of the processes that are due, and corrects their masks.
    pub fn check(&mut self, step: &StepProcesses, look: Option<&Look>, now: Duration) {
        if self.in_force.is_empty() && self.brief.is_empty() {
            return;
        }
        self.checks.retain(|&id, _| step.has(id));
        for (position, holder) in look.iter().flat_map(|look| &look.holders) {
            let watched = &step.processes[*position];
            if holder
                .threads
                .iter()
                .any(|it| self.right_mask(watched, it.id, &it.mask).is_some())
            {
                self.checks.remove(&watched.id());
            }
        }
        for watched in &step.processes {
            let check = self
                .checks
                .entry(watched.id())
                .or_insert(Backoff::start(now));
            if !check.take_look(watched.cpu_time, now) {
                continue;
            }
            let wrong = |(thread, mask)| Some((thread, self.right_mask(watched, thread, &mask)?));
            let moves = Vec::from_iter(self.threads_of(watched).filter_map(wrong));
            // Those threads may have started others meanwhile.
            if give(&moves) {
                self.checks.remove(&watched.id());
            }
        }
    }

    /// The mask that a thread should have, if that is not the one that it has.
    pub fn right_mask(
        &self,
        watched: &WatchedProcess,
        thread: Pid,
        mask: &CpuSet,
    ) -> Option<CpuSet> {
        let replaced = self
            .in_force
            .iter()
            .find(|it| it.from == *mask && it.reaches(watched));
        if let Some(replacement) = replaced {
            return Some(replacement.to.clone());
        } else if !self.brief.contains(mask) {
            return None;
        }
        let suspect = Suspect {
            task: watched.task,
            thread,
            started: Thread::read(self.context.files, watched.process.pid, thread)?.started,
            descends_from: &|pid| watched.may_descend_from(pid),
        };
        let real = self
            .brief
            .real_mask(&suspect, mask, |thread| bind::cpus_of(thread).ok());
        real.cloned()
    }

    fn threads_of(&self, watched: &WatchedProcess) -> impl Iterator<Item = (Pid, CpuSet)> + use<> {
        let threads = process::threads(self.context.files, watched.process.pid);
        threads
            .into_iter()
            .filter_map(|thread| Some((thread, bind::cpus_of(thread).ok()?)))
    }
}

/// Gives each thread its mask. True if any took it. The others have ended, or are another user's.
fn give(moves: &[(Pid, CpuSet)]) -> bool {
    if moves.is_empty() {
        return false;
    }
    let whole = bind::whole_cpuset().unwrap_or_default();
    let given = moves
        .iter()
        .filter(|(thread, cpus)| bind::give_back(*thread, cpus, &whole).is_ok());
    given.count() > 0
}

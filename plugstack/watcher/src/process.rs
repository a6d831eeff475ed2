//! What the watcher knows of one process, and how it learns more.

use std::time::Duration;

use gpu_affinity_core::node::{GpuIndex, GpuUsage};
use gpu_affinity_core::script::{OPENMP_VARIABLES, openmp_binds};
use gpu_affinity_core::sys::calls::cpu_time_of;
use gpu_affinity_core::sys::{CpuSet, Files, Pid, Process, bind, process};
use gpu_affinity_core::worker::LocalRank;
use gpu_affinity_core::worker::config::{WatchedTask, WatcherConfig};
use gpu_affinity_core::worker::variables::{GpusFromEnv, in_container};

use crate::context::StepContext;
use crate::gpus::{Expected, GpuHold};
use crate::mpirun;
use crate::pace::Backoff;
use crate::program::Program;
use crate::threads::DefaultMasks;

/// A GPU's runtime reserves far more addresses than this as it starts, and so does each new context.
const CONTEXT_BYTES: u64 = 128 << 20;

/// A program that binds itself may do so just after it has opened its GPU, by the mask that it finds.
const TIME_TO_BIND_ITSELF: Duration = Duration::from_secs(5);

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// A process's number and its start, which together are never reused.
pub type ProcessId = (Pid, u64);

/// What a process's variables say.
#[derive(Default)]
pub struct Variables {
    pub gpus: GpusFromEnv,
    pub has_openmp_binding: bool,
    pub is_mpi_rank: bool,
    /// Where it looks for NVIDIA's libraries.
    pub library_path: String,
}

/// The processes that a process descends from, which may have ended since.
struct Ancestors {
    /// Its parent comes first.
    known: Vec<Pid>,
    /// Whether there are others, as with a process that had lost its parent before it was seen.
    has_unknown: bool,
}

pub struct WatchedProcess {
    pub process: Process,
    /// The local rank of the task that it runs under.
    pub task: usize,
    ancestors: Ancestors,
    /// The time for which it has run. While that stays the same, nothing else about it can change.
    pub cpu_time: Duration,
    /// Whether it had not run between the last two times that this was read.
    pub is_asleep: bool,
    pub program: Program,
    pub variables: Variables,
    pub gpus: GpuHold,
    /// Whether it has held a GPU for long enough to be moved.
    pub is_worker: bool,
    pub default_masks: DefaultMasks,
    /// Whether the watcher has bound, swapped or steered it.
    pub was_moved: bool,
    /// Whether its main thread has been steered.
    pub was_steered: bool,
    /// When it last began a program, or seemed to start a GPU's runtime.
    pub last_start: Duration,
    is_open_mpi_rank: bool,
    /// When to look at its open files again.
    looks: Backoff,
    /// The largest address space that it has had.
    most_mapped: u64,
}

impl WatchedProcess {
    pub fn new(
        process: Process,
        task: usize,
        parent: Option<&Self>,
        config: &WatcherConfig,
        now: Duration,
    ) -> Self {
        let mut default_masks = parent
            .map(|parent| parent.default_masks.clone())
            .unwrap_or_default();
        // In a job that binds itself, a mask that equals the task's may still be the job's own choice.
        if !config.policy.binds_itself() || config.pool.is_subset(&config.tasks[task].cpus) {
            default_masks.inherit(&config.tasks[task].at_launch);
        }
        let forked_from = parent.filter(|parent| parent.process.image == process.image);
        Self {
            task,
            ancestors: match parent {
                Some(parent) => parent.ancestors.below(parent.process.pid),
                None => Ancestors {
                    known: Vec::new(),
                    has_unknown: process.pid != config.tasks[task].pid,
                },
            },
            cpu_time: Duration::ZERO,
            program: Program::Unread,
            variables: Variables::default(),
            gpus: forked_from
                .map(|parent| parent.gpus.forked())
                .unwrap_or_default(),
            is_worker: false,
            was_moved: default_masks.was_moved(),
            was_steered: false,
            is_asleep: false,
            last_start: now,
            default_masks,
            is_open_mpi_rank: parent.is_some_and(|parent| parent.is_open_mpi_rank),
            looks: Backoff::start(now),
            most_mapped: process.mapped_bytes,
            process,
        }
    }

    pub fn id(&self) -> ProcessId {
        (self.process.pid, self.process.started)
    }

    /// Whether it is that process or a descendant of it.
    pub fn descends_from(&self, pid: Pid) -> bool {
        self.process.pid == pid || self.ancestors.known.contains(&pid)
    }

    /// Like [`Self::descends_from`], but also true where that cannot be ruled out.
    pub fn may_descend_from(&self, pid: Pid) -> bool {
        self.ancestors.has_unknown || self.descends_from(pid)
    }

    /// Reads the process again. False if it has ended.
    pub fn refresh(&mut self, files: &dyn Files, now: Duration) -> bool {
        let Some(cpu_time) = cpu_time_of(self.process.pid) else {
            return false;
        };
        self.is_asleep = cpu_time == self.cpu_time && self.program != Program::Unread;
        if self.is_asleep {
            return true;
        }
        self.cpu_time = cpu_time;
        let is_same = |found: &Process| found.started == self.process.started && !found.has_ended;
        let Some(found) = Process::read(files, self.process.pid).filter(is_same) else {
            return false;
        };
        if found.image != self.process.image {
            self.program = Program::Unread;
            self.most_mapped = 0;
            self.gpus.forget_program();
        }
        let growth = found.mapped_bytes.saturating_sub(self.most_mapped);
        if growth > CONTEXT_BYTES || self.program == Program::Unread {
            // It may have begun real work on a GPU on which it had only a context, so NVML is asked again.
            if growth > self.most_mapped / 4 {
                self.gpus.ask_again(now);
            }
            self.most_mapped = found.mapped_bytes;
            self.last_start = now;
        }
        self.process = found;
        true
    }

    /// Reads the program that the process runs: its variables, its command and its container.
    pub fn read_program(&mut self, context: &StepContext) {
        let StepContext { files, config, .. } = *context;
        let (pid, task) = (self.process.pid, &config.tasks[self.task]);
        let wanted = |name: &str| {
            GpusFromEnv::reads(name) || OPENMP_VARIABLES.contains(&name) || name == LIBRARY_PATH
        };
        let Ok(env) = process::variables(files, pid, wanted) else {
            self.program = Program::Unreadable;
            self.variables = Variables::default();
            return;
        };
        let arguments = process::arguments(files, pid);
        let mounts = process::mounts(files, pid);
        let cpus = bind::cpus_of(pid).unwrap_or_default();
        let is_new_rank = env.contains_key(mpirun::RANK) && !self.is_open_mpi_rank;
        let is_mpiruns_default = is_new_rank
            && !config.policy.binds_itself()
            && !self.default_masks.holds(&cpus)
            && mpirun::bound_by_default(context, &self.process, &cpus);
        // In the middle of an `exec`, these may be of two programs. The next round reads them again.
        let [.., variables_end] = self.process.image;
        if variables_end == 0
            || Process::read(files, pid).is_none_or(|now| now.image != self.process.image)
        {
            return;
        }
        let mut openable = task.openable.clone();
        if mounts != context.mounts {
            openable = in_container(files, &config.node, &openable, pid);
            // crun and runc give a container's first process the whole cpuset.
            if process::mounts(files, self.process.parent)
                .is_some_and(|outer| Some(outer) != mounts)
            {
                self.default_masks.inherit(&context.allowed);
            }
        }
        self.is_open_mpi_rank |= is_new_rank;
        if is_mpiruns_default {
            self.default_masks.inherit_from_mpirun(&cpus);
        }
        self.variables = Variables {
            gpus: GpusFromEnv::read(&config.node, &openable, &task.selected, &env),
            has_openmp_binding: openmp_binds(&env),
            is_mpi_rank: LocalRank::is_mpi_rank(&env),
            library_path: env.get(LIBRARY_PATH).cloned().unwrap_or_default(),
        };
        self.program = Program::of(&self.process.name, &arguments, &env);
    }

    /// Looks at the GPUs that it has open: often while it starts, and seldom later.
    pub fn read_devices_if_due(&mut self, context: &StepContext, now: Duration) {
        self.looks.restart_at(self.last_start);
        if self.looks.take_look(self.cpu_time, now) {
            let expected = self.variables.expected(&context.config.tasks[self.task]);
            self.gpus
                .read_devices(context, &self.process, expected, now);
        }
    }

    /// Takes NVML's answer about the process.
    pub fn take_answer(&mut self, config: &WatcherConfig, usage: &[GpuUsage], now: Duration) {
        let expected = self.variables.expected(&config.tasks[self.task]);
        self.gpus.take_answer(usage, expected, now);
    }

    /// Settles which GPUs it holds. True if that has changed, or if it has become a worker.
    pub fn update_hold(
        &mut self,
        config: &WatcherConfig,
        nvml_is_silent_on: impl Fn(&[GpuIndex]) -> bool,
        now: Duration,
    ) -> bool {
        let expected = self.variables.expected(&config.tasks[self.task]).gpus;
        let is_news = self.gpus.update(expected, nvml_is_silent_on(expected), now);
        // An OpenMP runtime has read its mask before the program begins.
        let may_yet_bind = config.policy.binds_itself()
            || (self.program == Program::BindsItself && !self.variables.has_openmp_binding);
        let wait = if may_yet_bind {
            TIME_TO_BIND_ITSELF
        } else {
            Duration::ZERO
        };
        let is_worker = self.gpus.since.is_some_and(|since| now >= since + wait);
        let has_changed = is_news || is_worker != self.is_worker;
        self.is_worker = is_worker;
        has_changed
    }

    /// Whether the watcher may give it another mask than one that it has had.
    pub fn may_be_bound(&self) -> bool {
        match self.program {
            Program::Unread | Program::Unreadable | Program::BindsItself => false,
            // A wrapper that a worker started has that worker's CPUs, and follows it.
            Program::Wrapper => self.default_masks.was_moved() || !self.gpus.held.is_empty(),
            Program::Other => true,
        }
    }

    /// The CPUs that its main thread may run on. Empty if it has ended.
    pub fn mask(&self) -> CpuSet {
        bind::cpus_of(self.process.pid).unwrap_or_default()
    }
}

impl Variables {
    /// The GPUs that these variables, or else the process's task, point to.
    fn expected<'a>(&'a self, task: &'a WatchedTask) -> Expected<'a> {
        Expected {
            first: self.gpus.devices.first().copied(),
            gpus: match (&self.gpus.gpus[..], &self.gpus.devices[..]) {
                ([], only @ [_]) => only,
                ([], _) => &task.placed_for,
                (claimed, _) => claimed,
            },
        }
    }
}

impl Ancestors {
    /// A process that keeps handing over to a child would otherwise have ever more.
    const MOST: usize = 32;

    /// The ancestors of a child of `parent`, whose own ancestors these are.
    fn below(&self, parent: Pid) -> Self {
        let all = [parent].into_iter().chain(self.known.iter().copied());
        Self {
            known: all.take(Self::MOST).collect(),
            has_unknown: self.has_unknown || self.known.len() >= Self::MOST,
        }
    }
}

#[cfg(test)]
mod tests;

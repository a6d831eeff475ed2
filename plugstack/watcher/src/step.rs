//! The step's tasks, and the processes under them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::time::Duration;

use gpu_affinity_core::sys::calls::cpu_time_of;
use gpu_affinity_core::sys::{Pid, Process, process};

use crate::context::StepContext;
use crate::members::Members;
use crate::pace::cpu_time;
use crate::process::{ProcessId, WatchedProcess};
use crate::program::Program;

/// The most CPU time that one round spends on new processes. Any others wait for the next, so that
/// thousands of them do not hold up the workers that are known.
const ADMISSION: Duration = Duration::from_millis(40);

/// A task that has not been seen to end.
struct Task {
    rank: usize,
    pid: Pid,
    /// When it started. Under `hidepid` that cannot be read before the task runs its program.
    started: Option<u64>,
}

/// A process that has been listed, and not yet read in full.
struct Newcomer {
    process: Process,
    /// Its task, if its parent does not tell.
    task_by_cgroup: Option<usize>,
}

pub struct StepProcesses<'a> {
    context: &'a StepContext<'a>,
    members: Members,
    tasks: Vec<Task>,
    /// A pidfd for the last of `tasks`. Unlike its number, that can never come to mean another process.
    awaited: Option<OwnedFd>,
    /// Parents come before their children.
    pub processes: Vec<WatchedProcess>,
    /// Each process's position in `processes`.
    positions: HashMap<Pid, usize>,
    newcomers: VecDeque<Newcomer>,
    /// Processes that were listed, and belong to no task.
    strangers: HashSet<Pid>,
}

impl<'a> StepProcesses<'a> {
    pub fn new(context: &'a StepContext<'a>) -> Self {
        let pids: Vec<Pid> = context.config.tasks.iter().map(|task| task.pid).collect();
        let task = |(rank, &pid): (usize, &Pid)| Task {
            rank,
            pid,
            started: None,
        };
        Self {
            context,
            members: Members::find(context.config.cgroup.clone(), &pids),
            tasks: pids.iter().enumerate().map(task).collect(),
            awaited: None,
            processes: Vec::new(),
            positions: HashMap::new(),
            newcomers: VecDeque::new(),
            strangers: HashSet::new(),
        }
    }

    /// A task that still runs.
    pub fn live_task(&mut self) -> Option<Pid> {
        while let Some(task) = self.tasks.last() {
            if self.awaited.is_none() && task.is_alive(self.context) {
                self.awaited = process::open(task.pid).ok();
            }
            let is_alive = match &self.awaited {
                Some(descriptor) => !process::has_ended(descriptor),
                None => task.is_alive(self.context),
            };
            if is_alive {
                return Some(task.pid);
            }
            self.awaited = None;
            self.tasks.pop();
        }
        None
    }

    /// Whether some new processes have still to be read.
    pub fn has_backlog(&self) -> bool {
        !self.newcomers.is_empty()
    }

    /// Where a process is in [`Self::processes`].
    pub fn position(&self, pid: Pid) -> Option<usize> {
        self.positions.get(&pid).copied()
    }

    /// Whether a process still runs.
    pub fn has(&self, id: ProcessId) -> bool {
        self.position(id.0)
            .is_some_and(|at| self.processes[at].id() == id)
    }

    /// The position of a process's parent, which comes before its own.
    pub fn parent(&self, position: usize) -> Option<usize> {
        let parent = self.position(self.processes[position].process.parent)?;
        (parent < position).then_some(parent)
    }

    /// Reads all the processes again. True if any has started, ended or run another program.
    pub fn scan(&mut self, now: Duration) -> bool {
        let has_changed = self.refresh(|_| true, now);
        let count = self.processes.len();
        self.admit_tasks(now);
        if self.newcomers.is_empty() {
            self.list_newcomers();
        }
        self.admit_newcomers(now);
        has_changed || self.processes.len() != count
    }

    /// Between scans, reads only the processes that were at work or hold a GPU. True if any has ended or run
    /// another program.
    pub fn refresh_active(&mut self, now: Duration) -> bool {
        self.refresh(|it| !it.is_asleep || !it.gpus.held.is_empty(), now)
    }

    fn refresh(&mut self, is_wanted: impl Fn(&WatchedProcess) -> bool, now: Duration) -> bool {
        let context = self.context;
        let count = self.processes.len();
        self.processes
            .retain_mut(|watched| !is_wanted(watched) || watched.refresh(context.files, now));
        let mut has_changed = self.processes.len() != count;
        if has_changed {
            let pids = self.processes.iter().map(|watched| watched.process.pid);
            self.positions = pids.zip(0..).collect();
        }
        for watched in &mut self.processes {
            if watched.program == Program::Unread {
                watched.read_program(context);
                has_changed = true;
            }
        }
        has_changed
    }

    fn admit_tasks(&mut self, now: Duration) {
        let mut found = Vec::new();
        for task in self.tasks.iter_mut().filter(|task| task.started.is_none()) {
            if let Some(process) = Process::read(self.context.files, task.pid) {
                task.started = Some(process.started);
                found.push((process, task.rank));
            }
        }
        for (process, rank) in found {
            self.admit(process, rank, now);
        }
    }

    fn list_newcomers(&mut self) {
        let Some(groups) = self.members.list() else {
            return;
        };
        let earlier_strangers = std::mem::take(&mut self.strangers);
        let mut new = Vec::new();
        for group in &groups {
            let mut only_task = None;
            for &pid in group.iter().filter(|pid| !self.positions.contains_key(pid)) {
                if earlier_strangers.contains(&pid) || pid == std::process::id() as Pid {
                    self.strangers.insert(pid);
                } else if let Some(process) = Process::read(self.context.files, pid) {
                    let task_by_cgroup = *only_task.get_or_insert_with(|| self.only_task_in(group));
                    new.push(Newcomer {
                        process,
                        task_by_cgroup,
                    });
                }
            }
        }
        new.retain(|it| !it.process.has_ended);
        new.sort_by_key(|it| (it.process.started, it.process.pid));
        self.newcomers = new.into();
    }

    /// A daemon, such as Ray's or a container's, belongs to the task that is alone in its cgroup.
    fn only_task_in(&self, group: &[Pid]) -> Option<usize> {
        let tasks = &self.context.config.tasks;
        if !self.members.is_exact() {
            return None;
        } else if tasks.len() == 1 {
            return Some(0);
        }
        let there = (0..tasks.len()).filter(|&rank| group.contains(&tasks[rank].pid));
        match Vec::from_iter(there)[..] {
            [only] => Some(only),
            _ => None,
        }
    }

    fn admit_newcomers(&mut self, now: Duration) {
        let start = cpu_time();
        while cpu_time() - start < ADMISSION
            && let Some(new) = self.newcomers.pop_front()
        {
            match self.task_of(&new) {
                Some(task) => self.admit(new.process, task, now),
                None => {
                    self.strangers.insert(new.process.pid);
                }
            }
        }
    }

    fn task_of(&self, new: &Newcomer) -> Option<usize> {
        let Process { pid, parent, .. } = new.process;
        if parent == std::process::id() as Pid {
            return None;
        } else if let Some(position) = self.position(parent) {
            return Some(self.processes[position].task);
        }
        // `hidepid` may hide a task, and not its children.
        let task = self
            .tasks
            .iter()
            .find(|task| task.pid == pid || task.pid == parent);
        task.map(|task| task.rank).or(new.task_by_cgroup)
    }

    fn admit(&mut self, process: Process, task: usize, now: Duration) {
        if self.positions.contains_key(&process.pid) {
            return;
        }
        let parent = self.position(process.parent).map(|at| &self.processes[at]);
        let mut watched = WatchedProcess::new(process, task, parent, self.context.config, now);
        watched.read_program(self.context);
        self.positions
            .insert(watched.process.pid, self.processes.len());
        self.processes.push(watched);
    }
}

impl Task {
    fn is_alive(&self, context: &StepContext) -> bool {
        match Process::read(context.files, self.pid) {
            Some(found) => !found.has_ended && self.started.is_none_or(|it| it == found.started),
            None => cpu_time_of(self.pid).is_some(),
        }
    }
}

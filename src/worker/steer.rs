//! Decides which threads to put next to their GPUs. It uses only samples and a clock.
//!
//! To *steer* a thread is to move it to a near CPU and give it its mask back at once. Linux then leaves
//! it there until it needs the room.

use std::collections::BTreeMap;
use std::time::Duration;

use super::brief_mask::BriefMask;
use super::crossed::{self, Blocked};
use super::driving::DrivingThread;
use crate::config::Within;
use crate::node::{GpuIndex, Node, NumaNode};
use crate::plan::NumaIndex;
use crate::sys::{CpuSet, Pid};

/// A process that keeps more CPUs busy than this computes on them, and is left to the kernel. The
/// fraction allows for the error of a short sample.
const MOST_BUSY_CPUS: f64 = 4.25;
/// A move has paid off once its thread has stayed for this long. Each such stay halves the count of its moves.
const PAYOFF: Duration = Duration::from_millis(200);
/// From this count of moves on, the next has to wait.
const FREE_MOVES: u32 = 4;
/// The wait before the first move beyond those.
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// Each further move that does not pay off multiplies the wait by this. The wait is then about an eighth of
/// the time for which moves have failed, so a program that was restless as it started is soon tried again.
const WAIT_GROWTH: f64 = 1.125;
/// No wait is longer, which only keeps the arithmetic in range.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);
/// A thread that has not been seen for this long is forgotten, unless it is still waiting.
const MEMORY: Duration = Duration::from_secs(60);

/// The CPUs next to a process's GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NearCpus {
    /// All of them.
    pub all: CpuSet,
    /// Those that the site has named for the GPUs, such as a host's fast cores.
    pub preferred: CpuSet,
}

impl NearCpus {
    /// Empty if the GPUs' NUMA nodes are unknown.
    pub fn of(node: &Node, machine: &NumaIndex, gpus: &[GpuIndex], within: Within) -> Self {
        let all = machine.local_cpus(gpus, within);
        let named: CpuSet = gpus.iter().flat_map(|&gpu| &node.gpu(gpu).slice).collect();
        Self {
            preferred: &node.cores_of(&named) & &all,
            all,
        }
    }
}

/// Whether a memory policy that names these NUMA nodes puts memory away from a process's GPUs.
pub fn has_far_memory(node: &Node, near: &NearCpus, named: &CpuSet) -> bool {
    // A NUMA node without CPUs may be the GPU's own memory.
    let is_far = |numa: &NumaNode| !numa.cpus.is_empty() && !numa.cpus.intersects(&near.all);
    node.numa
        .iter()
        .any(|numa| named.contains(numa.id.0) && is_far(numa))
}

/// A process that holds a GPU, at one look.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GpuProcess {
    /// Its number, which is also its main thread's.
    pub pid: Pid,
    /// The CPUs next to its GPUs.
    pub near: NearCpus,
    /// How many CPUs its threads keep busy. `None` until that has been measured.
    pub busy_cpus: Option<f64>,
    /// Whether its memory policy names other NUMA nodes than its GPUs'.
    pub has_far_memory: bool,
    /// Its driving threads, the main one first.
    pub threads: Vec<DrivingThread>,
}

/// Why a far process is not steered, although it may run on a near CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// It keeps too many CPUs busy.
    ManyBusyThreads,
    /// Its memory policy would leave its memory behind.
    FarMemory,
    /// Its main thread is a real-time one.
    RealTime,
    /// Every near core is in use.
    NoIdleCore,
    /// The kernel has undone the last moves.
    PulledBack,
}

impl GpuProcess {
    /// `None` if the main thread has ended.
    fn main_thread(&self) -> Option<&DrivingThread> {
        self.threads.first().filter(|thread| thread.id == self.pid)
    }

    /// What rules out steering it, wherever it runs.
    pub fn exclusion(&self) -> Option<Obstacle> {
        if self.has_far_memory {
            Some(Obstacle::FarMemory)
        } else if self.busy_cpus.is_some_and(|cpus| cpus > MOST_BUSY_CPUS) {
            Some(Obstacle::ManyBusyThreads)
        } else if self
            .main_thread()
            .is_some_and(|main| main.state.is_real_time)
        {
            Some(Obstacle::RealTime)
        } else {
            None
        }
    }

    /// Whether it has been measured, and nothing rules it out.
    pub fn may_be_steered(&self) -> bool {
        self.busy_cpus.is_some() && self.exclusion().is_none()
    }

    /// What stands in the way of its main thread, as far as one look shows. `idle_cores` is `None` if
    /// they were not measured.
    pub fn obstacle(&self, idle_cores: Option<&[CpuSet]>) -> Option<Obstacle> {
        let usable = &self.threads.first()?.mask & &self.near.all;
        let has_room =
            idle_cores.is_none_or(|cores| cores.iter().any(|core| core.intersects(&usable)));
        match self.exclusion() {
            None if !has_room => Some(Obstacle::NoIdleCore),
            exclusion => exclusion,
        }
    }
}

/// One thread's move.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Move {
    /// Its process.
    pub pid: Pid,
    /// The thread.
    pub thread: Pid,
    /// The mask that makes the kernel move it.
    pub brief: BriefMask,
    /// The mask that it has, and gets back.
    pub real: CpuSet,
}

/// What one look leads to.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SteeringDecision {
    /// The moves to make now.
    pub moves: Vec<Move>,
    /// Whether some thread is to be moved, now or as soon as it is found runnable.
    pub is_unsettled: bool,
}

/// Where a thread is steered to: the cores that the site prefers, or any near ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Goal {
    Preferred,
    Near,
}

/// How one thread's moves towards one goal have fared.
#[derive(Debug, Clone, Copy, Default)]
struct History {
    /// Its moves, less those that its stays have made up for.
    moves: u32,
    /// For how long it has stayed since its last move, or since the count was last halved.
    stayed: Duration,
    /// The earliest time of its next move.
    not_before: Duration,
    last_seen: Duration,
}

impl History {
    fn add_move(&mut self, now: Duration) {
        self.moves += 1;
        self.stayed = Duration::ZERO;
        if let Some(excess) = self.moves.checked_sub(FREE_MOVES) {
            let seconds = FIRST_WAIT.as_secs_f64() * WAIT_GROWTH.powi(excess as i32);
            self.not_before =
                now + Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64()));
        }
    }

    fn add_stay(&mut self, time: Duration) {
        self.stayed += time;
        if self.stayed >= PAYOFF {
            self.stayed = Duration::ZERO;
            self.moves /= 2;
            self.not_before = Duration::ZERO;
        }
    }
}

/// A thread that has been given cores in this round.
struct Claim<'a> {
    pid: Pid,
    thread: &'a DrivingThread,
    goal: Goal,
    /// The CPUs that it could be moved to.
    usable: CpuSet,
    /// The CPUs that it may use of each core that it has been given.
    cores: Vec<CpuSet>,
}

/// Decides the moves of one step's threads, and remembers which were undone.
#[derive(Debug, Clone, Default)]
pub struct Steerer {
    histories: BTreeMap<(Pid, Goal), History>,
    cores: Vec<CpuSet>,
}

impl Steerer {
    /// `cores` has the CPUs of each core that threads may be moved to.
    pub fn new(cores: Vec<CpuSet>) -> Self {
        Self {
            histories: BTreeMap::new(),
            cores,
        }
    }

    /// `idle_cores` has the usable CPUs of each core that was idle since the last look. Nothing is moved if
    /// those were not measured.
    pub fn decide(
        &mut self,
        processes: &[&GpuProcess],
        idle_cores: Option<&[CpuSet]>,
        now: Duration,
    ) -> SteeringDecision {
        self.note_stays(processes, now);
        let Some(idle_cores) = idle_cores else {
            return SteeringDecision::default();
        };
        let steerable = Vec::from_iter(processes.iter().filter(|it| it.may_be_steered()));
        let mut idle = idle_cores.to_vec();
        let mut claims = Vec::new();
        // Where idle cores are few, main threads come first.
        let mut unmoved = Vec::new();
        for process in &steerable {
            if let Some(main) = process.main_thread() {
                match self.claim(process, main, &mut idle, now) {
                    Some(claim) => claims.push(claim),
                    None => unmoved.push((main, &process.near)),
                }
            }
        }
        let exchanges = self.exchanges(&unmoved, &claims, now);
        for (main, near) in unmoved {
            keep_core_for(main, near, &mut idle);
        }
        for process in &steerable {
            for helper in process.threads.iter().filter(|it| it.id != process.pid) {
                claims.extend(self.claim(process, helper, &mut idle, now));
            }
        }
        claims.extend(exchanges);
        let is_unsettled = !claims.is_empty();
        // The kernel does not move a sleeping thread. Its core stays free for the next look.
        claims.retain(|claim| claim.thread.state.is_runnable);
        deal_out(&mut claims, idle);

        let mut moves = Vec::new();
        for claim in claims {
            let history = self
                .histories
                .entry((claim.thread.id, claim.goal))
                .or_default();
            history.add_move(now);
            history.last_seen = now;
            moves.push(Move {
                pid: claim.pid,
                thread: claim.thread.id,
                brief: BriefMask::of(claim.cores),
                real: claim.thread.mask.clone(),
            });
        }
        SteeringDecision {
            moves,
            is_unsettled,
        }
    }

    /// Whether a thread is left alone for now, because the kernel has undone its last moves.
    pub fn is_waiting(&self, thread: Pid, now: Duration) -> bool {
        self.waits_for(thread, Goal::Near, now)
    }

    fn waits_for(&self, thread: Pid, goal: Goal, now: Duration) -> bool {
        let history = self.histories.get(&(thread, goal));
        history.is_some_and(|history| now < history.not_before)
    }

    fn note_stays(&mut self, processes: &[&GpuProcess], now: Duration) {
        for process in processes {
            for thread in &process.threads {
                for (goal, cpus) in goals(&process.near) {
                    if let Some(history) = self.histories.get_mut(&(thread.id, goal)) {
                        if cpus.contains(thread.state.cpu) {
                            history.add_stay(now - history.last_seen);
                        }
                        history.last_seen = now;
                    }
                }
            }
        }
        self.histories
            .retain(|_, it| now < it.not_before.max(it.last_seen) + MEMORY);
    }

    /// Lets far main threads that have found no idle core take each other's cores.
    fn exchanges<'a>(
        &self,
        mains: &[(&'a DrivingThread, &NearCpus)],
        claims: &[Claim],
        now: Duration,
    ) -> Vec<Claim<'a>> {
        // No core is given to two threads.
        let mut given: CpuSet = claims.iter().flat_map(|claim| &claim.cores).collect();
        let mut threads = Vec::new();
        let mut blocked = Vec::new();
        for &(main, near) in mains {
            let cpu = main.state.cpu;
            if near.all.contains(cpu) || main.is_dormant() || self.is_waiting(main.id, now) {
                continue;
            }
            if let Some(core) = self.cores.iter().find(|core| core.contains(cpu))
                && !core.intersects(&given)
            {
                given |= core;
                threads.push(main);
                blocked.push(Blocked {
                    core: core.clone(),
                    wanted: &near.all & &main.mask,
                });
            }
        }
        let claim = |(mover, other): (usize, usize)| {
            let usable = &blocked[other].core & &blocked[mover].wanted;
            Claim {
                pid: threads[mover].id,
                thread: threads[mover],
                goal: Goal::Near,
                usable: usable.clone(),
                cores: vec![usable],
            }
        };
        crossed::exchanges(&blocked)
            .into_iter()
            .map(claim)
            .collect()
    }

    /// Takes one of the `idle` cores for a thread that would be better off there.
    fn claim<'a>(
        &self,
        process: &GpuProcess,
        thread: &'a DrivingThread,
        idle: &mut Vec<CpuSet>,
        now: Duration,
    ) -> Option<Claim<'a>> {
        if thread.is_dormant() || thread.state.is_real_time {
            return None;
        }
        for (goal, cpus) in goals(&process.near) {
            if cpus.contains(thread.state.cpu) {
                return None;
            }
            let usable = cpus & &thread.mask;
            if !self.waits_for(thread.id, goal, now)
                && let Some(core) = take_core(idle, &usable)
            {
                return Some(Claim {
                    pid: process.pid,
                    thread,
                    goal,
                    usable,
                    cores: vec![core],
                });
            }
        }
        None
    }
}

/// Takes a core out of the `idle` ones for a main thread that is not moved now: the near core that it is on,
/// or else one that it can be moved to later. A helper thread that took that core would keep it.
fn keep_core_for(main: &DrivingThread, near: &NearCpus, idle: &mut Vec<CpuSet>) {
    if main.is_dormant() {
        return;
    }
    if near.all.contains(main.state.cpu) {
        idle.retain(|core| !core.contains(main.state.cpu));
    } else {
        take_core(idle, &(&near.all & &main.mask));
    }
}

/// Each goal with its CPUs. The better goal comes first.
fn goals(near: &NearCpus) -> [(Goal, &CpuSet); 2] {
    [(Goal::Preferred, &near.preferred), (Goal::Near, &near.all)]
}

fn take_core(idle: &mut Vec<CpuSet>, usable: &CpuSet) -> Option<CpuSet> {
    let position = idle.iter().position(|core| core.intersects(usable))?;
    Some(&idle.remove(position) & usable)
}

/// Deals the remaining idle cores to the claims in turn. No two get the same, and so no two threads
/// land on one core.
fn deal_out(claims: &mut [Claim], mut idle: Vec<CpuSet>) {
    loop {
        let before = idle.len();
        for claim in claims.iter_mut() {
            claim.cores.extend(take_core(&mut idle, &claim.usable));
        }
        if idle.len() == before {
            return;
        }
    }
}

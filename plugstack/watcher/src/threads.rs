//! Binds a process's threads under `near` and `strict`, except those that the job has bound itself.

use std::collections::BTreeMap;

use gpu_affinity_core::sys::{CpuSet, Files, Pid, bind, process};

/// A library may undo a move once or twice while it starts. A thread that goes on undoing it is left alone.
const MOST_MOVES: u8 = 4;
/// How many of the watcher's own masks a process is remembered to have had.
const MOST_REMEMBERED: usize = 16;

/// The CPU masks that a process may have without the job having chosen them. A child inherits the list.
///
/// Each process has its own list, since the mask that the job chose for one worker is often just the
/// one that the watcher gives another.
#[derive(Debug, Clone, Default)]
pub struct DefaultMasks {
    /// Its task's mask, mpirun's default binding, or the whole cpuset that a container's runtime set.
    inherited: Vec<CpuSet>,
    /// The masks that the watcher gave it or its ancestors.
    given: Vec<CpuSet>,
    /// The one of `inherited` that is mpirun's default.
    mpiruns: Option<CpuSet>,
}

impl DefaultMasks {
    pub fn inherit(&mut self, cpus: &CpuSet) {
        if !self.inherited.contains(cpus) {
            self.inherited.push(cpus.clone());
        }
    }

    pub fn inherit_from_mpirun(&mut self, cpus: &CpuSet) {
        self.inherit(cpus);
        self.mpiruns = Some(cpus.clone());
    }

    pub fn mpiruns(&self) -> Option<&CpuSet> {
        self.mpiruns.as_ref()
    }

    pub fn holds(&self, cpus: &CpuSet) -> bool {
        self.inherited.contains(cpus) || self.given.contains(cpus)
    }

    pub fn was_moved(&self) -> bool {
        !self.given.is_empty()
    }

    fn give(&mut self, cpus: &CpuSet) {
        self.given.retain(|earlier| earlier != cpus);
        self.given.insert(0, cpus.clone());
        self.given.truncate(MOST_REMEMBERED);
    }
}

/// What came of one look at a process's threads.
#[derive(Debug, Default)]
pub struct ThreadMoves {
    /// How many threads were moved.
    pub moved: usize,
    /// Whether the main thread was moved.
    pub moved_main: bool,
    /// The main thread's CPUs, if the job chose them and they were left as they are.
    pub chosen: Option<CpuSet>,
}

/// Where a process is to run, and how often each thread has been put there.
#[derive(Debug)]
pub struct Target {
    pub cpus: CpuSet,
    moves: BTreeMap<Pid, u8>,
}

impl Target {
    pub fn new(cpus: &CpuSet) -> Self {
        Self {
            cpus: cpus.clone(),
            moves: BTreeMap::new(),
        }
    }

    /// Binds each of the process's threads that has a default mask.
    pub fn enforce(
        &mut self,
        files: &dyn Files,
        pid: Pid,
        default_masks: &mut DefaultMasks,
    ) -> ThreadMoves {
        let mut outcome = ThreadMoves::default();
        let earlier = std::mem::take(&mut self.moves);
        for thread in process::threads(files, pid) {
            let mut moves = earlier.get(&thread).copied().unwrap_or(0);
            match bind::cpus_of(thread) {
                Ok(cpus) if cpus == self.cpus => {}
                Ok(cpus) if default_masks.holds(&cpus) && moves < MOST_MOVES => {
                    moves += 1;
                    if bind::set_cpus(thread, &self.cpus).is_ok() {
                        outcome.moved += 1;
                        outcome.moved_main |= thread == pid;
                    }
                }
                Ok(cpus) if thread == pid => outcome.chosen = Some(cpus),
                _ => {}
            }
            if moves > 0 {
                self.moves.insert(thread, moves);
            }
        }
        if outcome.moved > 0 {
            default_masks.give(&self.cpus);
        }
        outcome
    }
}

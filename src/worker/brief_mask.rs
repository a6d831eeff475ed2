//! The mask that a steered thread has for a moment, and how to recognise a thread that has kept it.
//!
//! A thread can be born in that moment, and a program can save the mask and restore it later, as NCCL
//! does. Such a thread is to get the real mask. One that a program has bound is to keep its own.

use std::collections::HashMap;

use crate::sys::{CpuSet, Pid};

/// How many different masks are remembered. A step would need hours of moves to forget one.
const MOST_REMEMBERED: usize = 4096;
/// How many threads are remembered for each mask.
const MOST_USES: usize = 64;

/// A mask of idle cores, in a shape that programs do not choose.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BriefMask {
    /// Its CPUs.
    pub cpus: CpuSet,
}

impl BriefMask {
    /// Makes the mask from the CPUs of one or more cores.
    ///
    /// Programs bind to whole cores, ranges of them, caches and NUMA nodes. So this leaves a hole. Where
    /// the cores are too few for that, it is a core's last hardware thread.
    pub fn of(mut cores: Vec<CpuSet>) -> Self {
        let with_siblings = cores.iter().rposition(|core| core.len() > 1);
        match with_siblings {
            Some(position) if cores.len() > 1 => {
                cores[position] = cores[position].iter().skip(1).collect();
            }
            None if cores.len() > 2 => {
                cores.remove(1);
            }
            _ => {
                let last_cpu = cores.iter().flat_map(CpuSet::iter).last();
                cores = vec![CpuSet::from_iter(last_cpu)];
            }
        }
        Self {
            cpus: cores.iter().collect(),
        }
    }
}

/// One thread's moves with one brief mask.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MaskUse {
    /// The local rank of the thread's task.
    pub task: usize,
    /// Its process.
    pub pid: Pid,
    /// The thread.
    pub thread: Pid,
    /// The mask that it got back.
    pub real: CpuSet,
    /// When the first of these moves began, in clock ticks since boot.
    pub since: u64,
}

/// A thread that has been found with a mask which was once a brief one.
pub struct Suspect<'a> {
    /// The local rank of its task.
    pub task: usize,
    /// Its number.
    pub thread: Pid,
    /// When it started, in clock ticks since boot.
    pub started: u64,
    /// Whether it is, or may be, in this process or in one of its descendants.
    pub descends_from: &'a dyn Fn(Pid) -> bool,
}

/// The brief masks that a step's threads have had.
#[derive(Debug, Clone, Default)]
pub struct UsedMasks {
    /// For each mask, the number of the last move with it, and its uses.
    masks: HashMap<CpuSet, (u64, Vec<MaskUse>)>,
    moves: u64,
}

impl UsedMasks {
    /// Whether no thread has been steered.
    pub fn is_empty(&self) -> bool {
        self.masks.is_empty()
    }

    /// Whether this has been a brief mask.
    pub fn contains(&self, mask: &CpuSet) -> bool {
        self.masks.contains_key(mask)
    }

    /// Remembers a move.
    pub fn add(&mut self, brief: &BriefMask, mut new: MaskUse) {
        self.moves += 1;
        let (last_move, uses) = self.masks.entry(brief.cpus.clone()).or_default();
        *last_move = self.moves;
        if let Some(position) = uses.iter().position(|it| it.thread == new.thread) {
            new.since = uses.remove(position).since;
        }
        uses.insert(0, new);
        uses.truncate(MOST_USES);
        if self.masks.len() > MOST_REMEMBERED {
            let oldest = self.masks.values().map(|it| it.0).min();
            self.masks.retain(|_, it| Some(it.0) != oldest);
        }
    }

    /// Notes that a task's threads have been given other CPUs for good.
    pub fn replace_real(&mut self, task: usize, old: &CpuSet, new: &CpuSet) {
        for used in self.masks.values_mut().flat_map(|it| &mut it.1) {
            if used.task == task && used.real == *old {
                used.real = new.clone();
            }
        }
    }

    /// The mask that a thread should have in place of `mask`, if it got that from a move.
    pub fn real_mask(
        &self,
        suspect: &Suspect,
        mask: &CpuSet,
        mask_of: impl Fn(Pid) -> Option<CpuSet>,
    ) -> Option<&CpuSet> {
        let could_have_inherited = |used: &&MaskUse| {
            used.task == suspect.task
                && suspect.started >= used.since
                && (suspect.descends_from)(used.pid)
        };
        // A program may itself bind a thread to one CPU. If it has bound the steered thread, it is taken to
        // have bound this one too.
        let program_binds = |used: &MaskUse| {
            let is_chosen = |now: CpuSet| now != used.real && !self.contains(&now);
            mask.len() == 1 && mask_of(used.thread).is_some_and(is_chosen)
        };
        let uses = &self.masks.get(mask)?.1;
        let own = uses
            .iter()
            .find(|used| used.thread == suspect.thread && used.task == suspect.task);
        let inherited = || {
            uses.iter()
                .filter(could_have_inherited)
                .find(|used| !program_binds(used))
        };
        own.or_else(inherited).map(|used| &used.real)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpus(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    #[test]
    fn a_brief_mask_is_never_whole_cores_in_a_row() {
        for (cores, expected) in [
            ("12-13 14-15", "12-13,15"),
            ("0,64 1,65 2,66", "0-1,64-66"),
            ("4 5 6 7", "4,6-7"),
            ("12-13", "13"),
            ("4 5", "5"),
        ] {
            let brief = BriefMask::of(cores.split(' ').map(cpus).collect());
            assert_eq!(brief.cpus.to_string(), expected);
        }
    }

    #[test]
    fn only_a_thread_that_could_have_got_the_mask_from_a_move_gets_the_real_one() {
        let mut used = UsedMasks::default();
        for brief in ["13", "12-13,15"] {
            let real = cpus("0-15");
            let new = MaskUse {
                task: 0,
                pid: 7,
                thread: 7,
                real,
                since: 100,
            };
            used.add(&BriefMask { cpus: cpus(brief) }, new);
        }
        // The thread, its start, its process, its mask, the steered thread's mask, and the verdict.
        for (thread, started, pid, mask, steered, is_ours) in [
            (7, 50, 7, "13", "13", true),
            (8, 100, 7, "13", "0-15", true),
            (8, 99, 7, "13", "0-15", false),
            (9, 200, 9, "13", "0-15", false),
            (8, 200, 7, "13", "12", false),
            (8, 200, 7, "12-13,15", "12", true),
            (8, 200, 7, "12-15", "0-15", false),
        ] {
            let descends_from = &|ancestor| ancestor == pid;
            let suspect = Suspect {
                task: 0,
                thread,
                started,
                descends_from,
            };
            let real = used.real_mask(&suspect, &cpus(mask), |_| Some(cpus(steered)));
            assert_eq!(
                real.is_some(),
                is_ours,
                "{thread} {started} {mask} {steered}"
            );
        }
    }
}

//! The anonymous memory that a step's tasks share from the fork until their `exec`.
//!
//! Root writes its briefing there before it releases the tasks, and never reads any of it: what
//! runs as the user cannot steer root.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::limits;
use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::step::{Briefing, Siblings};

use crate::sys;

/// The words of one task's set of GPUs.
const SLOT: usize = limits::GPUS / 64;

const WAITING: u32 = 0;
const COMPLETE: u32 = 1;
const TIMED_OUT: u32 = 2;

pub struct Page {
    arrived: &'static AtomicU32,
    meeting: &'static AtomicU32,
    speakers: &'static AtomicU32,
    speech: &'static AtomicU32,
    slots: &'static [AtomicU64],
    /// The briefing's length, then its words.
    briefing: &'static [AtomicU64],
}

impl Page {
    /// Only the parts that are touched take memory.
    pub fn new(tasks: usize) -> io::Result<Self> {
        let ([arrived, meeting, speakers, speech], words) =
            sys::shared_words(tasks * SLOT + 1 + Briefing::capacity(tasks))?;
        let (slots, briefing) = words.split_at(tasks * SLOT);
        Ok(Self {
            arrived,
            meeting,
            speakers,
            speech,
            slots,
            briefing,
        })
    }

    pub fn post(&self, briefing: &Briefing) {
        let words = briefing.encode();
        store(&self.briefing[1..], &words);
        self.briefing[0].store(words.len() as u64, SeqCst);
    }

    pub fn briefing(&self) -> Option<Briefing> {
        let length = usize::try_from(self.briefing[0].load(SeqCst)).ok()?;
        Briefing::decode(&load(self.briefing[1..].get(..length)?))
    }

    /// Tells the siblings this task's GPUs and learns theirs. One compare-and-swap settles for all
    /// of them whether the meeting was complete, so that they plan from the same input.
    pub fn meet(&self, rank: usize, gpus: &[GpuIndex], limit: Duration) -> Siblings {
        let bits: CpuSet = gpus.iter().map(|gpu| gpu.0 as u32).collect();
        store(&self.slots[rank * SLOT..][..SLOT], bits.words());
        let is_last = self.arrived.fetch_add(1, SeqCst) as usize + 1 == self.slots.len() / SLOT;
        if !is_last {
            wait(self.meeting, limit);
        }
        if self
            .meeting
            .compare_exchange(
                WAITING,
                if is_last { COMPLETE } else { TIMED_OUT },
                SeqCst,
                SeqCst,
            )
            .is_ok()
        {
            sys::wake_all(self.meeting);
        }
        let gpus = |slot| {
            CpuSet::from_words(load(slot))
                .iter()
                .map(|gpu| GpuIndex(gpu as usize))
                .collect()
        };
        match self.meeting.load(SeqCst) {
            COMPLETE => Siblings::Met(self.slots.chunks(SLOT).map(gpus).collect()),
            _ => Siblings::Missing,
        }
    }

    /// Lets the first caller speak for the node. The others wait until it has, since their exit
    /// could get it killed first.
    pub fn once(&self, limit: Duration, speak: impl FnOnce()) {
        if self.speakers.fetch_add(1, SeqCst) > 0 {
            return wait(self.speech, limit);
        }
        speak();
        self.speech.store(COMPLETE, SeqCst);
        sys::wake_all(self.speech);
    }
}

fn wait(state: &AtomicU32, limit: Duration) {
    let deadline = Instant::now() + limit;
    while state.load(SeqCst) == WAITING
        && let Some(left) = deadline.checked_duration_since(Instant::now())
    {
        sys::wait_while(state, WAITING, left);
    }
}

fn store(cells: &[AtomicU64], words: &[u64]) {
    cells
        .iter()
        .zip(words)
        .for_each(|(cell, &word)| cell.store(word, SeqCst));
}

fn load(cells: &[AtomicU64]) -> Vec<u64> {
    cells.iter().map(|cell| cell.load(SeqCst)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meet(page: &Page, ranks: usize, limit: Duration) -> Vec<Siblings> {
        std::thread::scope(|scope| {
            let tasks: Vec<_> = (0..ranks)
                .map(|rank| scope.spawn(move || page.meet(rank, &[GpuIndex(rank * 100)], limit)))
                .collect();
            tasks.into_iter().map(|task| task.join().unwrap()).collect()
        })
    }

    #[test]
    fn siblings_learn_each_others_gpus() {
        let all = Siblings::Met(vec![
            vec![GpuIndex(0)],
            vec![GpuIndex(100)],
            vec![GpuIndex(200)],
        ]);
        assert_eq!(
            meet(&Page::new(3).unwrap(), 3, Duration::from_secs(60)),
            vec![all; 3]
        );
    }

    #[test]
    fn a_latecomer_agrees_with_those_that_gave_up() {
        let page = Page::new(3).unwrap();
        assert_eq!(
            meet(&page, 2, Duration::from_millis(5)),
            vec![Siblings::Missing; 2]
        );
        assert_eq!(page.meet(2, &[], Duration::ZERO), Siblings::Missing);
    }
}

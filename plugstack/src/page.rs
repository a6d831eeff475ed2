//! The anonymous memory that a step's tasks share from the fork until their `exec`.
//!
//! Root writes the step's CPUs and processes there before it releases the tasks, and never reads any of it: what
//! runs as the user cannot steer root.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::limits;
use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::place::PeerGpus;
use gpu_affinity_core::slurm::StepCpus;

use crate::sys;

/// The words of one task's set of GPUs.
const SLOT: usize = limits::GPUS / 64;

const WAITING: u32 = 0;
const COMPLETE: u32 = 1;
const TIMED_OUT: u32 = 2;

/// Root's end of the page, which can only write.
#[derive(Default)]
pub struct Writer(Option<(&'static [AtomicU64], &'static [AtomicU64])>);

/// The tasks' end. It has no page if none could be mapped.
#[derive(Default)]
pub struct Reader(Option<Page>);

struct Page {
    arrived: &'static AtomicU32,
    exchange: &'static AtomicU32,
    speakers: &'static AtomicU32,
    speech: &'static AtomicU32,
    slots: &'static [AtomicU64],
    /// Each task's process.
    pids: &'static [AtomicU64],
    /// Whether the step was moved, the length of its CPUs as words, then those words.
    step_cpus: &'static [AtomicU64],
}

/// Maps a page for this many tasks. Only the parts that are touched take memory.
pub fn map(tasks: usize) -> io::Result<(Writer, Reader)> {
    let ([arrived, exchange, speakers, speech], words) =
        sys::shared_words(tasks * (SLOT + 1) + 2 + StepCpus::capacity(tasks))?;
    let (slots, posted) = words.split_at(tasks * SLOT);
    let (pids, step_cpus) = posted.split_at(tasks);
    let page = Page {
        arrived,
        exchange,
        speakers,
        speech,
        slots,
        pids,
        step_cpus,
    };
    Ok((Writer(Some((pids, step_cpus))), Reader(Some(page))))
}

impl Writer {
    pub fn is_mapped(&self) -> bool {
        self.0.is_some()
    }

    pub fn post(&self, cpus: &StepCpus, pids: &[i32]) {
        if let Some((pid_cells, [moved, length, cells @ ..])) = self.0 {
            store(
                pid_cells,
                &Vec::from_iter(pids.iter().map(|&pid| pid as u64)),
            );
            let words = cpus.encode();
            store(cells, &words);
            moved.store(cpus.moved.into(), SeqCst);
            length.store(words.len() as u64, SeqCst);
        }
    }
}

impl Reader {
    /// What root posted, if it did.
    pub fn step_cpus(&self) -> Option<StepCpus> {
        let ([_, length], cells) = self.0.as_ref()?.step_cpus.split_first_chunk()?;
        let length = usize::try_from(length.load(SeqCst)).ok()?;
        StepCpus::decode(&load(cells.get(..length)?))
    }

    /// [`StepCpus::moved`] alone, which is all that many tasks need.
    pub fn step_moved(&self) -> bool {
        let moved = self.0.as_ref().and_then(|page| page.step_cpus.first());
        moved.is_some_and(|moved| moved.load(SeqCst) != 0)
    }

    /// The tasks' processes, by local rank.
    pub fn pids(&self) -> Vec<i32> {
        let words = self.0.iter().flat_map(|page| load(page.pids));
        words.map(|pid| pid as i32).collect()
    }

    /// Tells the other tasks this one's GPUs, and learns theirs.
    pub fn exchange_gpus(&self, rank: usize, gpus: &[GpuIndex], limit: Duration) -> PeerGpus {
        self.0.as_ref().map_or(PeerGpus::Missing, |page| {
            page.exchange_gpus(rank, gpus, limit)
        })
    }

    /// Lets one task speak for the node: the first to call, or without a page the first by rank.
    pub fn once(&self, rank: usize, limit: Duration, speak: impl FnOnce()) {
        match &self.0 {
            Some(page) => page.once(limit, speak),
            None if rank == 0 => speak(),
            None => {}
        }
    }
}

impl Page {
    /// One compare-and-swap settles for all the tasks whether the exchange was complete, so that
    /// they plan from the same input.
    fn exchange_gpus(&self, rank: usize, gpus: &[GpuIndex], limit: Duration) -> PeerGpus {
        let bits: CpuSet = gpus.iter().map(|gpu| gpu.0 as u32).collect();
        store(&self.slots[rank * SLOT..][..SLOT], bits.words());
        let is_last = self.arrived.fetch_add(1, SeqCst) as usize + 1 == self.slots.len() / SLOT;
        if !is_last {
            wait(self.exchange, limit);
        }
        if self
            .exchange
            .compare_exchange(
                WAITING,
                if is_last { COMPLETE } else { TIMED_OUT },
                SeqCst,
                SeqCst,
            )
            .is_ok()
        {
            sys::wake_all(self.exchange);
        }
        let gpus = |slot| {
            CpuSet::from_words(load(slot))
                .iter()
                .map(|gpu| GpuIndex(gpu as usize))
                .collect()
        };
        match self.exchange.load(SeqCst) {
            COMPLETE => PeerGpus::Met(self.slots.chunks(SLOT).map(gpus).collect()),
            _ => PeerGpus::Missing,
        }
    }

    /// The others wait until the first has spoken, since their exit could get it killed first.
    fn once(&self, limit: Duration, speak: impl FnOnce()) {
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

    fn exchange(page: &Reader, ranks: usize, limit: Duration) -> Vec<PeerGpus> {
        std::thread::scope(|scope| {
            let tasks: Vec<_> = (0..ranks)
                .map(|rank| {
                    scope.spawn(move || page.exchange_gpus(rank, &[GpuIndex(rank * 100)], limit))
                })
                .collect();
            tasks.into_iter().map(|task| task.join().unwrap()).collect()
        })
    }

    #[test]
    fn a_task_learns_of_a_move_only_once_it_is_posted() {
        for (moved, traded) in [(true, false), (false, true)] {
            let (writer, reader) = map(1).unwrap();
            assert_eq!((reader.step_moved(), reader.step_cpus()), (false, None));
            let cpus = StepCpus {
                moved,
                traded,
                ..StepCpus::as_given(vec!["0-3".parse().unwrap()], None)
            };
            writer.post(&cpus, &[7]);
            assert_eq!(
                (reader.step_moved(), reader.step_cpus()),
                (moved, Some(cpus))
            );
        }
    }

    #[test]
    fn siblings_learn_each_others_gpus() {
        let all = PeerGpus::Met(vec![
            vec![GpuIndex(0)],
            vec![GpuIndex(100)],
            vec![GpuIndex(200)],
        ]);
        assert_eq!(
            exchange(&map(3).unwrap().1, 3, Duration::from_secs(60)),
            vec![all; 3]
        );
    }

    #[test]
    fn a_latecomer_agrees_with_those_that_gave_up() {
        let page = map(3).unwrap().1;
        assert_eq!(
            exchange(&page, 2, Duration::from_millis(5)),
            vec![PeerGpus::Missing; 2]
        );
        assert_eq!(
            page.exchange_gpus(2, &[], Duration::ZERO),
            PeerGpus::Missing
        );
    }
}

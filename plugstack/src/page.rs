//! The anonymous memory that a step's tasks share from the fork until their `exec`.
//!
//! Root writes the step's CPUs and processes there before it releases the tasks, and never reads any
//! of it: what runs as the user cannot steer root.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::time::{Duration, Instant};

use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::place::PeerGpus;
use gpu_affinity_core::slurm::StepCpus;
use gpu_affinity_core::sys::calls::shared_memory;
use gpu_affinity_core::sys::limits;
use rustix::thread::futex;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the JSON of the largest set of CPUs, or list of GPUs.
const SET_BYTES: usize = limits::CPUS as usize / 2;

const WAITING: u32 = 0;
const COMPLETE: u32 = 1;
const TIMED_OUT: u32 = 2;

/// A chore: work that only one of a step's tasks does on each node.
#[derive(Debug, Clone, Copy)]
pub enum OncePerNode {
    /// Reporting a refusal or an error.
    Explain,
    /// Writing the step's line in the log.
    Log,
    /// Searching for `ucx.conf`.
    FindUcx,
    /// Ending the step everywhere.
    Cancel,
}
const CHORES: usize = OncePerNode::Cancel as usize + 1;

/// Root's end of the page, which can only write.
#[derive(Default)]
pub struct Writer(&'static [AtomicU8]);

/// The tasks' end. It holds `None` if the page could not be mapped.
#[derive(Default)]
pub struct Reader(Option<Page>);

/// Each part holds one value, as JSON that ends in a zero byte.
struct Page {
    from_root: &'static [AtomicU8],
    /// A part for each chore's result, and then one for each task's GPUs.
    parts: &'static [AtomicU8],
    /// For each chore and then for the exchange of GPUs: how many tasks have come, and its state.
    meetings: &'static [[AtomicU32; 2]],
}

/// Maps a page for this many tasks. Only the parts that are touched take memory.
pub fn map(tasks: usize) -> io::Result<(Writer, Reader)> {
    let bytes = shared_memory((CHORES + tasks + 2 * tasks + 6) * SET_BYTES)?;
    let (parts, from_root) = bytes.split_at((CHORES + tasks) * SET_BYTES);
    let (meetings, _) = shared_memory(2 * (CHORES + 1))?.as_chunks();
    Ok((
        Writer(from_root),
        Reader(Some(Page {
            from_root,
            parts,
            meetings,
        })),
    ))
}

impl Writer {
    pub fn post(&self, cpus: &StepCpus, pids: &[i32]) {
        store(self.0, &(cpus, pids));
    }
}

impl Reader {
    /// The step's CPUs and its tasks' processes, if root has posted them.
    pub fn posted(&self) -> Option<(StepCpus, Vec<i32>)> {
        load(self.0.as_ref()?.from_root)
    }

    /// Tells the other tasks this one's GPUs, and learns theirs. One compare-and-swap settles for
    /// all of them whether the exchange was complete, so that they plan from the same input.
    pub fn exchange_gpus(&self, rank: usize, gpus: &[GpuIndex], limit: Duration) -> PeerGpus {
        let Some(page) = &self.0 else {
            return PeerGpus::Missing;
        };
        let [arrived, state] = &page.meetings[CHORES];
        let slots = page.parts[CHORES * SET_BYTES..].chunks(SET_BYTES);
        store(page.part(CHORES + rank), &gpus);
        let is_last = arrived.fetch_add(1, SeqCst) as usize + 1 == slots.len();
        if !is_last {
            wait(state, limit);
        }
        finish(state, if is_last { COMPLETE } else { TIMED_OUT });
        if state.load(SeqCst) != COMPLETE {
            return PeerGpus::Missing;
        }
        match slots.map(load).collect() {
            Some(gpus_by_task) => PeerGpus::Met(gpus_by_task),
            None => PeerGpus::Missing,
        }
    }

    /// Lets one task do a chore: the first to call, or without a page the first by rank. The others
    /// wait at most `limit` for the result. The wait also keeps them from exiting early, which could make
    /// Slurm kill the task that is doing the chore.
    pub fn once<T: Serialize + DeserializeOwned>(
        &self,
        chore: OncePerNode,
        rank: usize,
        limit: Duration,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let Some(page) = &self.0 else {
            return if rank == 0 { Some(work()) } else { None };
        };
        let [callers, state] = &page.meetings[chore as usize];
        let part = page.part(chore as usize);
        if callers.fetch_add(1, SeqCst) == 0 {
            store(part, &work());
            finish(state, COMPLETE);
        }
        wait(state, limit);
        load(part)
    }
}

impl Page {
    fn part(&self, position: usize) -> &[AtomicU8] {
        &self.parts[position * SET_BYTES..][..SET_BYTES]
    }
}

fn wait(state: &AtomicU32, limit: Duration) {
    let deadline = Instant::now() + limit;
    while state.load(SeqCst) == WAITING
        && let Some(left) = deadline.checked_duration_since(Instant::now())
    {
        let _ = futex::wait(
            state,
            futex::Flags::empty(),
            WAITING,
            left.try_into().ok().as_ref(),
        );
    }
}

/// Sets the state and wakes the tasks that wait on it. Only the first call for a state has an effect.
fn finish(state: &AtomicU32, result: u32) {
    if state
        .compare_exchange(WAITING, result, SeqCst, SeqCst)
        .is_ok()
    {
        let _ = futex::wake(state, futex::Flags::empty(), i32::MAX as u32);
    }
}

fn store(cells: &[AtomicU8], value: &impl Serialize) {
    for (cell, byte) in cells
        .iter()
        .zip(serde_json::to_vec(value).unwrap_or_default())
    {
        cell.store(byte, SeqCst);
    }
}

fn load<T: DeserializeOwned>(cells: &[AtomicU8]) -> Option<T> {
    let bytes = cells.iter().map(|cell| cell.load(SeqCst));
    serde_json::from_slice(&Vec::from_iter(bytes.take_while(|&byte| byte != 0))).ok()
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
    fn the_largest_sets_fit_and_nothing_is_read_before_it_is_posted() {
        let (writer, reader) = map(1).unwrap();
        assert_eq!(reader.posted(), None);
        let all = || (0..limits::CPUS).collect();
        let cpus = StepCpus {
            cpuset: Some(all()),
            job: Some(all()),
            whole_node: Some(all()),
            tradable: Some(gpu_affinity_core::plan::TradableCpus {
                step: all(),
                job: all(),
                ..Default::default()
            }),
            ..StepCpus::as_given(vec![all()], None)
        };
        writer.post(&cpus, &[7]);
        assert_eq!(reader.posted(), Some((cpus, vec![7])));
        let gpus = Vec::from_iter((0..limits::GPUS).map(GpuIndex));
        let met = reader.exchange_gpus(0, &gpus, Duration::ZERO);
        assert_eq!(met, PeerGpus::Met(vec![gpus]));
    }

    #[test]
    fn a_chore_is_done_by_the_first_task_for_all() {
        let page = map(2).unwrap().1;
        let result = |chore, rank| page.once(chore, rank, Duration::ZERO, || rank);
        assert_eq!(
            [result(OncePerNode::Log, 1), result(OncePerNode::Log, 0)],
            [Some(1); 2]
        );
        assert_eq!(result(OncePerNode::Explain, 0), Some(0));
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

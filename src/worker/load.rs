//! How much CPU time a process wants, by the kernel's accounts of its threads.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul};
use std::time::Duration;

use crate::node::{Core, Node};
use crate::sys::{CpuSet, Files, Pid, process};

/// Time on a CPU, and time spent waiting for one. Divided by the time that passed, both are in CPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Load {
    /// The time on a CPU.
    pub running: f64,
    /// The time for which it was ready to run, but had no CPU.
    pub waiting: f64,
}

/// Waking up is a wait too, so less than this many CPUs of waiting means nothing.
const NOTABLE: f64 = 0.1;

impl Load {
    /// Running and waiting together.
    pub fn demand(self) -> f64 {
        self.running + self.waiting
    }

    /// The share of the demand that was spent waiting, from 0 to 1.
    pub fn wait_share(self) -> f64 {
        self.waiting / self.demand().max(f64::MIN_POSITIVE)
    }

    /// Whether a worker with this load, in CPUs, is short of them.
    pub fn is_short(self) -> bool {
        self.wait_share() > 0.2 && self.waiting >= NOTABLE
    }
}

impl Add for Load {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            running: self.running + other.running,
            waiting: self.waiting + other.waiting,
        }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<f64> for Load {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        Self {
            running: self.running * factor,
            waiting: self.waiting * factor,
        }
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), Add::add)
    }
}

/// Up to this many threads, all are read at each look.
const FEW_THREADS: usize = 8;
/// A thread that wanted fewer seconds than this between two looks is not read at the next.
const ACTIVE: f64 = 0.002;
/// All threads are read once the others have run for this many seconds, which is three clock ticks.
const UNEXPLAINED: f64 = 0.03;
/// The kernel counts a wait when it ends, so a true one can be somewhat longer than the time since the last
/// look. A wait of more than so many times that is false.
const LONGEST_TRUE_WAIT: f64 = 1.25;
/// A thread that ran for less than this share of the time is not among the busiest.
const BUSY: f64 = 0.02;

/// One process's accounts at the last look.
///
/// A worker may have thousands of threads, of which a few run. So only those few are read, for as
/// long as they explain the time of the whole process.
#[derive(Debug, Clone, Default)]
pub struct Meter {
    last_look: Duration,
    /// The seconds that the whole process had run by then.
    ran: f64,
    /// Each thread's totals, and when they were read.
    threads: BTreeMap<Pid, (Load, Duration)>,
    /// The threads that are read at the next look, and the seconds that each ran before the last.
    active: BTreeMap<Pid, f64>,
    busiest: Vec<Pid>,
}

impl Meter {
    /// For a process that started at this time, so that all it has done counts.
    pub fn since_start(started: Duration) -> Self {
        Self {
            last_look: started,
            ..Self::default()
        }
    }

    /// Begins to count from now. `None` as for [`Meter::advance`].
    pub fn start(files: &dyn Files, pid: Pid, now: Duration) -> Option<Self> {
        let mut meter = Self::default();
        meter.advance(files, pid, now)?;
        meter.busiest.clear();
        Some(meter)
    }

    /// When it last looked.
    pub fn last_look(&self) -> Duration {
        self.last_look
    }

    /// The busy threads at the last look, but for the main one. The busiest comes first.
    pub fn busiest(&self) -> &[Pid] {
        &self.busiest
    }

    /// Takes the place of a look at a process that is known not to have run.
    pub fn skip(&mut self, now: Duration) {
        self.last_look = now;
        self.busiest.clear();
    }

    /// The load since the last look, in CPUs. `None` if the process is gone, or the kernel keeps no
    /// such figures.
    pub fn advance(&mut self, files: &dyn Files, pid: Pid, now: Duration) -> Option<Load> {
        let total = process::cpu_seconds(files, pid)?;
        let running = (total - self.ran).max(0.0);
        self.ran = total;
        let earlier = Vec::from_iter(std::mem::take(&mut self.active).into_keys());
        let known = self.read(files, pid, &earlier, now);
        let unexplained = running - known.running;
        let is_small = self.threads.len() <= FEW_THREADS;
        let mut waiting = known.waiting;
        if is_small || unexplained > UNEXPLAINED {
            let mut others = process::threads(files, pid);
            others.sort_unstable();
            self.threads
                .retain(|thread, _| others.binary_search(thread).is_ok());
            others.retain(|thread| earlier.binary_search(thread).is_err());
            let found = self.read(files, pid, &others, now);
            // These may not have been read for long, and only a part of their time is recent.
            let recent = if is_small {
                1.0
            } else {
                unexplained / found.running.max(unexplained)
            };
            waiting += found.waiting * recent;
        }
        let seconds = (now - self.last_look).as_secs_f64().max(f64::EPSILON);
        self.last_look = now;
        let is_busy = |&(&thread, &ran): &(&Pid, &f64)| thread != pid && ran >= BUSY * seconds;
        let mut busy = Vec::from_iter(self.active.iter().filter(is_busy));
        busy.sort_by(|a, b| b.1.total_cmp(a.1));
        self.busiest = busy.into_iter().map(|(&thread, _)| thread).collect();
        let load = Load { running, waiting } * seconds.recip();
        self.threads.contains_key(&pid).then_some(load)
    }

    /// The seconds that these threads have added since each was last read.
    fn read(&mut self, files: &dyn Files, pid: Pid, threads: &[Pid], now: Duration) -> Load {
        let added = |&thread: &Pid| {
            let totals = of_thread(files, pid, thread)?;
            let earlier = self.threads.insert(thread, (totals, now));
            let mut added = totals;
            if let Some((before, read_at)) = earlier {
                added.running -= before.running;
                added.waiting -= before.waiting;
                // From Linux 6.12, a thread that is moved as it falls asleep can have its whole sleep
                // counted as a wait.
                if added.waiting > (now - read_at).as_secs_f64() * LONGEST_TRUE_WAIT {
                    added.waiting = 0.0;
                }
            }
            if thread == pid || added.demand() >= ACTIVE {
                self.active.insert(thread, added.running);
            }
            // A new thread may have been given an old one's number.
            (added.running >= 0.0 && added.waiting >= 0.0).then_some(added)
        };
        threads.iter().filter_map(added).sum()
    }
}

/// The format is the kernel's `Documentation/scheduler/sched-stats.rst`. One that keeps no figures
/// lacks the file, or has only zeros in it.
fn of_thread(files: &dyn Files, pid: Pid, thread: Pid) -> Option<Load> {
    let text = files
        .text(&format!("proc/{pid}/task/{thread}/schedstat"))
        .ok()?;
    let mut seconds = text
        .split(' ')
        .map(|word| Some(word.parse::<u64>().ok()? as f64 / 1e9));
    let load = Load {
        running: seconds.next()??,
        waiting: seconds.next()??,
    };
    (text != "0 0 0").then_some(load)
}

/// A core with less work than this, in CPUs, is idle. Interrupts and daemons take a little of any.
const IDLE: f64 = 0.3;

/// Each CPU's clock ticks at work and in all, at the last look.
#[derive(Debug, Clone, Default)]
pub struct CpuMeter(BTreeMap<u32, [u64; 2]>);

/// The share of the time for which each CPU was at work, for anybody.
#[derive(Debug, Clone, Default)]
pub struct BusyCpus(pub BTreeMap<u32, f64>);

impl CpuMeter {
    /// How busy the CPUs were since the last look. After the first look it is empty.
    pub fn advance(&mut self, files: &dyn Files) -> BusyCpus {
        let text = files.text("proc/stat").unwrap_or_default();
        let share = |line: &str| {
            let mut words = line.strip_prefix("cpu")?.split(' ');
            let cpu = words.next()?.parse().ok()?;
            // As proc_stat(5) has them: user, nice, system, idle, iowait, irq and softirq.
            let ticks: Vec<u64> = words.take(7).flat_map(str::parse).collect();
            let all: u64 = ticks.iter().sum();
            let busy = all - ticks.get(3)? - ticks.get(4)?;
            let [was_busy, had] = self.0.insert(cpu, [busy, all])?;
            Some((
                cpu,
                busy.saturating_sub(was_busy) as f64 / all.saturating_sub(had).max(1) as f64,
            ))
        };
        BusyCpus(text.lines().filter_map(share).collect())
    }
}

impl BusyCpus {
    /// The work on these CPUs, in CPUs.
    pub fn on(&self, cpus: &CpuSet) -> f64 {
        cpus.iter().filter_map(|cpu| self.0.get(&cpu)).sum()
    }

    /// The CPUs of each core that was idle. A core is not idle if any of its hardware threads worked.
    pub fn idle_cores(&self, node: &Node) -> Vec<CpuSet> {
        let cores = node.cores.iter().map(Core::cpus);
        let is_measured = |core: &CpuSet| core.iter().any(|cpu| self.0.contains_key(&cpu));
        cores
            .filter(|core| is_measured(core) && self.on(core) < IDLE)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::fixture::Tree;

    /// Process 7 has run for these ticks, and each thread has run and waited for these milliseconds.
    fn write(tree: &Tree, ticks: u64, threads: impl IntoIterator<Item = (Pid, u64, u64)>) {
        tree.file(
            "proc/7/stat",
            format!("7 (a) b) S 1 1 1 0 0 0 0 0 0 0 {ticks} 0 900 900"),
        );
        for (thread, ran, waited) in threads {
            let text = format!("{} {} 1\n", ran * 1_000_000, waited * 1_000_000);
            tree.file(&format!("proc/7/task/{thread}/schedstat"), text);
        }
    }

    fn milliseconds(load: Option<Load>) -> [f64; 2] {
        [load.unwrap().running, load.unwrap().waiting].map(|seconds| (seconds * 1e3).round())
    }

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn idle_threads_are_read_only_when_the_process_has_run_more_than_the_others_explain() {
        let tree = Tree::new();
        write(&tree, 0, (7..100).map(|thread| (thread, 0, 0)));
        let mut meter = Meter::start(&tree.files(), 7, at(0)).unwrap();
        let mut look = |second| milliseconds(meter.advance(&tree.files(), 7, at(second)));
        write(&tree, 40, [(7, 400, 10), (50, 0, 300)]);
        assert_eq!(look(1), [400.0, 10.0]);
        write(&tree, 100, [(7, 800, 10), (50, 200, 500)]);
        assert_eq!(look(2), [600.0, 500.0]);
        write(&tree, 101, [(50, 210, 800)]);
        assert_eq!(look(3), [10.0, 300.0]);
    }

    #[test]
    fn the_busiest_threads_come_first_and_a_sleep_that_is_booked_as_a_wait_is_dropped() {
        let tree = Tree::new();
        write(&tree, 0, (7..11).map(|thread| (thread, 0, 0)));
        let mut meter = Meter::start(&tree.files(), 7, at(0)).unwrap();
        write(
            &tree,
            130,
            [(7, 900, 50), (8, 100, 60_000), (9, 295, 0), (10, 5, 0)],
        );
        assert_eq!(
            milliseconds(meter.advance(&tree.files(), 7, at(1))),
            [1300.0, 50.0]
        );
        assert_eq!(meter.busiest(), [9, 8]);
    }

    #[test]
    fn a_kernel_without_the_figures_gives_none() {
        let tree = Tree::new();
        write(&tree, 5, []);
        assert!(Meter::start(&tree.files(), 7, at(1)).is_none());
        tree.file("proc/7/task/7/schedstat", "0 0 0\n");
        assert!(Meter::start(&tree.files(), 7, at(1)).is_none());
    }

    #[test]
    fn a_cpu_that_waits_for_a_disk_or_a_hypervisor_is_not_at_work() {
        let (tree, mut meter) = (Tree::new(), CpuMeter::default());
        tree.file(
            "proc/stat",
            "cpu  1 1 1 1 1 1 1 1\ncpu3 10 0 0 10 0 0 0 0 0 0\nintr 5\n",
        );
        assert!(meter.advance(&tree.files()).0.is_empty());
        tree.file(
            "proc/stat",
            "cpu  2 2 2 2 2 2 2 2\ncpu3 15 0 5 30 10 0 0 70 0 0\nintr 9\n",
        );
        assert_eq!(meter.advance(&tree.files()).0, [(3, 0.25)].into());
    }
}

//! Moves a worker's pages after it, in a thread of its own.
//!
//! Pages go in batches, and after a head start with rests between, so that the worker never waits for its memory for long.
//! The kernel leaves those that are pinned for a device or shared with another process.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use gpu_affinity_core::config::Mem;
use gpu_affinity_core::node::{GpuIndex, NumaId, Vendor};
use gpu_affinity_core::sys::calls::{cpu_time_of, move_pages};
use gpu_affinity_core::sys::process::Mapping;
use gpu_affinity_core::sys::{CpuSet, Directory, Files, Pid, bind, process};
use gpu_affinity_core::worker::config::WatcherConfig;
use gpu_affinity_core::worker::driver::OpenDevices;
use gpu_affinity_core::worker::steer::Move;

use crate::pace::{SIDE_REST, cpu_time};
use crate::process::{ProcessId, WatchedProcess};

/// Each call that moves pages interrupts every CPU of the node, so the calls are few and large.
const BYTES_A_CALL: usize = 64 << 20;
/// A step's first pages are moved without rests, for this much CPU time. A trainer soon forks its data
/// loaders, and the pages that it then shares with them can no longer be moved.
const HEAD_START: Duration = Duration::from_secs(2);
/// Where workers come and go, shares change often, and pages must not follow each time.
const MOST_MOVES: u8 = 3;
/// A mapping with fewer far pages than one in this many is not worth searching.
const SPARSEST: usize = 4096;

/// An order to move one process's pages.
#[derive(Debug)]
pub struct Migration {
    pub pid: Pid,
    /// The CPUs that it was moved to. The pages stop moving if it loses them all.
    pub cpus: CpuSet,
    /// The NUMA nodes to take pages from. A GPU's own memory is never among them.
    pub from: BTreeSet<NumaId>,
    /// The NUMA node to put them on.
    pub to: NumaId,
    /// The NUMA nodes that the plugin made the task prefer, if it did. Any other memory policy is the job's choice.
    pub preferred: Option<BTreeSet<NumaId>>,
}

/// Queues the moves of pages. Its thread starts with the first move.
pub struct PageMigrator<'a> {
    config: &'a WatcherConfig,
    sender: Option<Sender<Migration>>,
    /// How often each process's pages have been moved.
    moves: HashMap<ProcessId, u8>,
}

impl<'a> PageMigrator<'a> {
    pub fn new(config: &'a WatcherConfig) -> Self {
        Self {
            config,
            sender: None,
            moves: HashMap::new(),
        }
    }

    /// Moves the pages of a process whose main thread has just been steered.
    pub fn follow_steering(&mut self, watched: &WatchedProcess, done: &Move) {
        let node = &self.config.node;
        let mut gpus = watched.gpus.held.clone();
        // Only the driver knows whether a NUMA node without CPUs is a GPU's own memory, as on Grace.
        // There the GPU uses the process's ordinary pages, and has to wait for one that moves.
        let is_nvidia = gpus
            .iter()
            .any(|&gpu| node.gpu(gpu).vendor() == Vendor::Nvidia);
        if is_nvidia && node.numa.iter().any(|numa| numa.cpus.is_empty()) {
            return;
        }
        let cpus_of = |gpu: GpuIndex| node.cpus_of(&node.gpu(gpu).pci.numa);
        // Of several GPUs, the pages go to one that the thread has landed next to.
        gpus.sort_by_key(|&gpu| !cpus_of(gpu).intersects(&done.brief.cpus));
        let mut near = done.brief.cpus.clone();
        for &gpu in &gpus {
            near |= &(&cpus_of(gpu) & &done.real);
        }
        self.follow(watched, &gpus, &near);
    }

    /// Moves the pages of a process that now runs on `cpus`. They go to the NUMA node of the first of its
    /// GPUs that is next to one of those CPUs.
    pub fn follow(&mut self, watched: &WatchedProcess, gpus: &[GpuIndex], cpus: &CpuSet) {
        let (node, settings) = (&self.config.node, &self.config.settings);
        let numa_of = |cpus: &CpuSet| BTreeSet::from_iter(node.numa_of(cpus));
        let is_home = |id: &&NumaId| {
            let numa = node.numa_position(**id).map(|at| &node.numa[at]);
            numa.is_some_and(|numa| numa.has_memory && numa.cpus.intersects(cpus))
        };
        let Some(to) = gpus
            .iter()
            .flat_map(|&gpu| &node.gpu(gpu).pci.numa)
            .find(is_home)
        else {
            return;
        };
        // A NUMA node without CPUs may be a GPU's own memory.
        let from = &numa_of(&node.cpus()) - &numa_of(cpus);
        if settings.mem == Some(Mem::Off) || from.is_empty() || !self.count_move(watched) {
            return;
        }
        let task = &self.config.tasks[watched.task];
        let prefers = settings.memory() == Mem::Preferred && !task.placed_for.is_empty();
        self.order(Migration {
            pid: watched.process.pid,
            cpus: cpus.clone(),
            from,
            to: *to,
            preferred: prefers.then(|| numa_of(&task.cpus)),
        });
    }

    /// False if the process's pages have been moved often enough.
    fn count_move(&mut self, watched: &WatchedProcess) -> bool {
        self.moves.retain(|&(pid, _), _| cpu_time_of(pid).is_some());
        let moves = self.moves.entry(watched.id()).or_default();
        *moves = moves.saturating_add(1);
        *moves <= MOST_MOVES
    }

    fn order(&mut self, migration: Migration) {
        let sender = self.sender.get_or_insert_with(|| {
            let (sender, migrations) = mpsc::channel::<Migration>();
            // An error means that the process has ended, or that the NUMA node is full.
            let work = move || {
                for migration in migrations {
                    let _ = carry_out(&migration);
                }
            };
            // At the job's limit of threads, pages stay where they are.
            let _ = thread::Builder::new().spawn(work);
            sender
        });
        let _ = sender.send(migration);
    }
}

fn carry_out(migration: &Migration) -> io::Result<()> {
    let files = Directory::live();
    let mut rested = cpu_time();
    check(&files, migration)?;
    let mut rest = || {
        // This thread's clock has counted nothing but moves of pages.
        let spent = cpu_time().saturating_sub(rested.max(HEAD_START));
        thread::sleep(spent * SIDE_REST);
        rested = cpu_time();
        check(&files, migration)
    };
    let mappings = Mapping::read_all(&files, migration.pid).unwrap_or_default();
    let far = mappings
        .iter()
        .map(|it| (it.start, far_pages(it, migration)));
    let far: BTreeMap<usize, usize> = far.filter(|&(_, count)| count > 0).collect();
    for range in process::address_ranges(&files, migration.pid)? {
        if let Some(&count) = far.get(&range.start) {
            move_mapping(migration, range, count, &mut rest)?;
        }
    }
    rest()
}

/// An error if the move is not to go on.
fn check(files: &dyn Files, migration: &Migration) -> io::Result<()> {
    let is_wanted = bind::cpus_of(migration.pid)?.intersects(&migration.cpus)
        && !OpenDevices::read(files, migration.pid).forbid_page_moves()
        && has_room(files, migration.to);
    if is_wanted {
        Ok(())
    } else {
        Err(io::ErrorKind::Interrupted.into())
    }
}

/// Whether a twentieth of a NUMA node's memory is free. To make room, the kernel would drop files
/// that the job has cached.
fn has_room(files: &dyn Files, NumaId(numa): NumaId) -> bool {
    let text = files
        .text(&format!("sys/devices/system/node/node{numa}/meminfo"))
        .unwrap_or_default();
    let kib = |name| {
        text.split_once(name)?
            .1
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    };
    kib("MemFree:")
        .zip(kib("MemTotal:"))
        .is_some_and(|(free, all)| free * 20 > all)
}

fn move_mapping(
    migration: &Migration,
    range: Range<usize>,
    mut left: usize,
    rest: &mut impl FnMut() -> io::Result<()>,
) -> io::Result<()> {
    let page_bytes = rustix::param::page_size();
    let mut addresses = range.step_by(page_bytes);
    if addresses.len() / SPARSEST > left {
        return Ok(());
    }
    while left > 0 && addresses.len() > 0 {
        rest()?;
        let some: Vec<usize> = addresses.by_ref().take(BYTES_A_CALL / page_bytes).collect();
        let found = move_pages(migration.pid, &some, None)?;
        let is_far = |numa: i32| {
            u32::try_from(numa).is_ok_and(|numa| migration.from.contains(&NumaId(numa)))
        };
        let far = some.iter().zip(found).filter(|&(_, numa)| is_far(numa));
        let far: Vec<usize> = far.map(|(&address, _)| address).collect();
        if !far.is_empty() {
            move_pages(migration.pid, &far, Some(migration.to.0))?;
        }
        left = left.saturating_sub(far.len());
    }
    Ok(())
}

/// How many of a mapping's pages are to move.
fn far_pages(mapping: &Mapping, migration: &Migration) -> usize {
    let is_unchosen = match mapping.policy.split_once(':') {
        None => matches!(mapping.policy.as_str(), "default" | "local"),
        Some((kind, list)) => {
            // The kernel lists NUMA nodes in the same form as CPUs.
            let named = list
                .parse::<CpuSet>()
                .map(|it| it.iter().map(NumaId).collect());
            kind == "prefer" && named.ok() == migration.preferred
        }
    };
    let is_far = |(numa, _): &&(u32, u64)| {
        is_unchosen
            && !mapping.is_huge
            && !mapping.is_shared
            && migration.from.contains(&NumaId(*numa))
    };
    mapping
        .pages
        .iter()
        .filter(is_far)
        .map(|it| it.1 as usize)
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_stay_without_room_on_an_amd_or_intel_gpu_and_once_the_worker_has_moved_on() {
        let (tree, pid) = (tempfile::tempdir().unwrap(), std::process::id() as Pid);
        let (files, numa) = (
            Directory(tree.path().into()),
            tree.path().join("sys/devices/system/node/node3"),
        );
        std::fs::create_dir_all(&numa).unwrap();
        let goes_on = |free: u32, cpus: &CpuSet| {
            let text = format!("Node 3 MemTotal:  1000 kB\nNode 3 MemFree:  {free} kB\n");
            std::fs::write(numa.join("meminfo"), text).unwrap();
            let migration = Migration {
                pid,
                cpus: cpus.clone(),
                from: BTreeSet::new(),
                to: NumaId(3),
                preferred: None,
            };
            check(&files, &migration).is_ok()
        };
        let own = bind::cpus_of(pid).unwrap();
        assert!(
            goes_on(51, &own) && !goes_on(49, &own) && !goes_on(900, &CpuSet::from_iter([4095]))
        );
        let descriptor = tree.path().join(format!("proc/{pid}/fd/5"));
        std::fs::create_dir_all(descriptor.parent().unwrap()).unwrap();
        for device in ["/dev/kfd", "/dev/dri/renderD128"] {
            std::os::unix::fs::symlink(device, &descriptor).unwrap();
            assert!(!goes_on(900, &own));
            std::fs::remove_file(&descriptor).unwrap();
        }
    }

    #[test]
    fn only_private_far_pages_under_nobodys_policy_move() {
        let migration = Migration {
            pid: 7,
            cpus: CpuSet::default(),
            from: [0, 1, 2].map(NumaId).into(),
            to: NumaId(3),
            preferred: Some([0, 1].map(NumaId).into()),
        };
        for (line, expected) in [
            (
                "1000 default heap anon=9 dirty=9 N0=2 N1=3 N3=4 kernelpagesize_kB=4",
                Some(5),
            ),
            ("1000 local anon=9 N2=1 N10=8", Some(1)),
            ("1000 prefer (many):0-1 anon=9 N0=9", Some(9)),
            ("1000 prefer:0 anon=9 N0=9", None),
            ("1000 bind:0 anon=9 N0=9", None),
            ("1000 interleave:0-3 anon=9 N0=9", None),
            ("1000 default file=/lib/libc.so mapped=9 N0=9", None),
            ("1000 default file=/anon_hugepage huge anon=1 N0=1", None),
            ("1000 default anon=9 N3=9", None),
            ("1000", None),
        ] {
            let far = Mapping::parse(line).map(|mapping| far_pages(&mapping, &migration));
            assert_eq!(far.filter(|&far| far > 0), expected, "{line}");
        }
    }
}

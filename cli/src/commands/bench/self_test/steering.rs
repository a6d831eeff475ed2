//! Steers a live GPU process as the watcher does, and sees whether it stays.

use std::time::{Duration, Instant};

use gpu_affinity_core::config::Within;
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::plan::NumaIndex;
use gpu_affinity_core::sys::{CpuSet, Directory, Pid, bind, counted};
use gpu_affinity_core::worker::driving::{DrivingThread, ThreadSampler};
use gpu_affinity_core::worker::load::CpuMeter;
use gpu_affinity_core::worker::steer::{GpuProcess, NearCpus, Steerer};

use super::line::Trial;

const LOOK: Duration = Duration::from_millis(100);
/// How often the process uses its GPU after the first move. That takes about two seconds.
const COUNTED: usize = 100;
/// The longest wait for an idle core, and for a look that finds the thread runnable.
const PATIENCE: Duration = Duration::from_secs(3);
/// Each look follows a report from the process, and so could always find it asleep. A look therefore tries
/// this many times, a millisecond apart.
const TRIES: usize = 25;
const ENOUGH_PERCENT: usize = 80;

/// Whether a steered thread stays where it was put.
///
/// `own` are this command's CPUs. `next_cpus` waits for the process to use its GPU again, and gives the
/// CPU on which it did so each time since the last call.
pub fn holds(
    node: &Node,
    gpu: Option<GpuIndex>,
    pid: Pid,
    own: &CpuSet,
    next_cpus: &mut dyn FnMut() -> Result<Vec<u32>, String>,
) -> Trial {
    let near = &NumaIndex::new(node).local_cpus(gpu.as_slice(), Within::Numa) & own;
    let is_numa_node = !near.is_empty() && near != *own;
    let target = if is_numa_node {
        near
    } else {
        own.iter().skip(own.len() / 2).collect()
    };
    let failed = |why: std::io::Error| why.to_string();
    // The thread starts away from the target, and may then run anywhere.
    let send_away = |next_cpus: &mut dyn FnMut() -> Result<Vec<u32>, String>| {
        bind::set_cpus(pid, &(own - &target)).map_err(failed)?;
        next_cpus()?;
        next_cpus()?;
        bind::set_cpus(pid, own).map_err(failed)
    };
    send_away(next_cpus)?;

    let mut watcher = Watcher::default();
    let start = Instant::now();
    let mut moves = 0;
    let mut cpus = Vec::new();
    let mut next_look = Duration::ZERO;
    while cpus.len() < COUNTED {
        let recent = next_cpus()?;
        let is_there = recent.last().is_some_and(|&cpu| target.contains(cpu));
        if moves > 0 {
            cpus.extend(recent);
        } else if start.elapsed() > PATIENCE {
            if is_there {
                return Err("the kernel kept moving it there by itself".into());
            }
            return Err(format!("none of CPUs {target} was idle while it worked"));
        } else if is_there {
            send_away(next_cpus)?;
        }
        if start.elapsed() >= next_look {
            next_look = start.elapsed() + LOOK;
            moves += watcher
                .look(node, pid, &target, start.elapsed())
                .map_err(failed)?;
        }
    }
    let percent = 100 * cpus.iter().filter(|&&cpu| target.contains(cpu)).count() / cpus.len();
    let place = if is_numa_node {
        "its GPU's NUMA node"
    } else {
        "half of the CPUs"
    };
    let detail = format!(
        "it ran on {place} for {percent}% of the time, after {}",
        counted(moves, "move")
    );
    let mask = bind::cpus_of(pid).map_err(failed)?;
    if mask != *own {
        Ok((false, format!("it was left with CPUs {mask}")))
    } else if percent < ENOUGH_PERCENT && !is_numa_node {
        Err(format!(
            "{detail}, and it takes two NUMA nodes to judge that"
        ))
    } else {
        Ok((percent >= ENOUGH_PERCENT, detail))
    }
}

/// The parts of the watcher that steer one thread.
#[derive(Default)]
struct Watcher {
    threads: ThreadSampler,
    cpus: CpuMeter,
    steerer: Steerer,
}

impl Watcher {
    /// Gives the number of moves that it made.
    fn look(
        &mut self,
        node: &Node,
        pid: Pid,
        target: &CpuSet,
        now: Duration,
    ) -> std::io::Result<usize> {
        let files = Directory::live();
        let idle_cores = self.cpus.advance(&files).idle_cores(node);
        let mut moves = Vec::new();
        for _ in 0..TRIES {
            let process = GpuProcess {
                pid,
                near: NearCpus {
                    all: target.clone(),
                    ..NearCpus::default()
                },
                busy_cpus: Some(1.0),
                has_far_memory: false,
                threads: self
                    .threads
                    .look(&files, pid, &[], |thread| bind::cpus_of(thread).ok()),
            };
            let is_away = |it: &DrivingThread| !target.contains(it.state.cpu);
            moves = self
                .steerer
                .decide(&[&process], Some(&idle_cores), now)
                .moves;
            if !moves.is_empty() || !process.threads.iter().any(is_away) {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        for wanted in &moves {
            bind::steer(
                wanted.thread,
                &wanted.brief.cpus,
                &wanted.real,
                &bind::whole_cpuset()?,
            )?;
        }
        Ok(moves.len())
    }
}

//! The CPUs that a launcher's workers have between them.

use std::fs;

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::env::Env;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::os::bind;
use gpu_affinity_core::plan::Pool;
use gpu_affinity_core::slurm::cgroup::StepCgroup;
use gpu_affinity_core::worker::{Launcher, Worker};

pub struct WorkerPool {
    pub cpus: Pool,
    /// Whether it is all the workers', or this one's alone.
    pub is_shared: bool,
}

pub fn of(worker: &Worker, node: &Node, own: &CpuSet, env: &Env) -> WorkerPool {
    let step = || StepCgroup::own()?.cpus();
    let shared = match worker.launcher {
        Launcher::Torchrun => Some(own.clone()),
        // mpirun binds each rank by rules of its own, so the inherited mask is only a part.
        Launcher::Mpi => step()
            .or_else(|| launchers_cpus(worker.source))
            .or_else(|| Some(own.clone())),
        // With no view of its siblings, a task stays inside what it has.
        Launcher::Slurm
            if worker.has_own_gpus || env.contains_key("GPU_AFFINITY_CPUS") && step().is_none() =>
        {
            None
        }
        Launcher::Slurm => step().or_else(|| (*own == node.cpus()).then(|| own.clone())),
    };
    let is_shared = shared.is_some();
    let cpus = shared.unwrap_or_else(|| own.clone());
    // In a job that holds part of the node, a mask of all of it means that nothing confines it.
    let granted = env
        .get("SLURM_CPUS_ON_NODE")
        .and_then(|count| count.parse::<usize>().ok());
    let unconfined =
        cpus == node.cpus() && granted.is_some_and(|count| count < cpus.len()) && step().is_none();
    WorkerPool {
        cpus: if unconfined {
            Pool::Unconfined
        } else {
            Pool::Step(cpus)
        },
        is_shared,
    }
}

/// The CPUs of the nearest ancestor that has no rank: the launcher, past any wrapper script.
fn launchers_cpus(rank_variable: &str) -> Option<CpuSet> {
    let parent = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
            .filter(|&pid| pid > 0)
    };
    let entry = format!("{rank_variable}=");
    let has_rank = |pid: &i32| {
        let environ = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environ
            .split(|&byte| byte == 0)
            .any(|variable| variable.starts_with(entry.as_bytes()))
    };
    let first = i32::try_from(std::os::unix::process::parent_id()).ok();
    bind::cpus_of(std::iter::successors(first, parent).find(|pid| !has_rank(pid))?).ok()
}

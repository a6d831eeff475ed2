//! The CPUs that a launcher's workers have between them.

use gpu_affinity_core::node::Node;
use gpu_affinity_core::plan::Pool;
use gpu_affinity_core::slurm::cgroup::StepCgroup;
use gpu_affinity_core::sys::{CpuSet, Directory, Env, Pid, Process, bind, process};
use gpu_affinity_core::worker::{Launcher, LocalRank};

/// The CPUs from which a worker is given its own.
pub struct WorkerPool {
    pub cpus: Pool,
    /// Whether all the workers share these CPUs. If not, they belong to this worker alone.
    pub is_shared: bool,
}

pub fn of(worker: &LocalRank, node: &Node, own: &CpuSet, env: &Env) -> WorkerPool {
    let step = || StepCgroup::own()?.cpus();
    let shared = match worker.launcher {
        Launcher::Torchrun => Some(own.clone()),
        // mpirun binds each rank by rules of its own, so the inherited CPU mask is only a part of the workers'
        // CPUs.
        Launcher::Mpi => step()
            .or_else(|| launchers_cpus(worker.source))
            .or_else(|| Some(own.clone())),
        // A task that cannot see the other tasks stays inside the CPUs that it has.
        Launcher::Slurm
            if worker.has_own_gpus
                || (env.contains_key("GPU_AFFINITY_CPUS") && step().is_none()) =>
        {
            None
        }
        Launcher::Slurm => step().or_else(|| (*own == node.cpus()).then(|| own.clone())),
    };
    let is_shared = shared.is_some();
    let cpus = shared.unwrap_or_else(|| own.clone());
    // If the job holds a part of the node but the CPU mask covers the whole node, nothing confines the job.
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
    let files = Directory::live();
    let parent = |&pid: &Pid| Some(Process::read(&files, pid)?.parent).filter(|&pid| pid > 0);
    let has_rank = |&pid: &Pid| {
        process::variables(&files, pid, |name| name == rank_variable).is_ok_and(|it| !it.is_empty())
    };
    let mut ancestors = std::iter::successors(Some(std::process::id() as Pid), parent).skip(1);
    bind::cpus_of(ancestors.find(|pid| !has_rank(pid))?).ok()
}

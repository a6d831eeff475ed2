//! The CPU masks that Slurm alone would give a step's tasks, where that is certain enough to show.
//!
//! The model is of a default slurm.conf with task/cgroup and task/affinity, and of the job's only step.

use std::collections::BTreeSet;

use gpu_affinity_core::node::{Core, GpuIndex, Node};
use gpu_affinity_core::sys::CpuSet;

/// Each task's CPU mask. `each` is the value of `-c`, if it was given. Returns `None` if the model cannot tell.
pub fn masks(
    node: &Node,
    job: &CpuSet,
    gpus: &[GpuIndex],
    tasks: usize,
    each: Option<usize>,
) -> Option<Vec<CpuSet>> {
    let mut cores = node.in_slurms_order();
    cores.retain(|core| core.threads_in(job).next().is_some());
    let sockets: Vec<&[&Core]> = cores.chunk_by(|a, b| a.socket == b.socket).collect();
    let Some(each) = each.filter(|&each| each < job.len()) else {
        // task/affinity binds tasks by itself only if they are as many as the sockets, cores or threads.
        let is_bound = tasks > 1 && [sockets.len(), cores.len(), job.len()].contains(&tasks);
        return if is_bound {
            None
        } else {
            Some(vec![job.clone(); tasks])
        };
    };
    // The GPUs must cover every socket, or else `Cores=` in gres.conf would decide where the step begins.
    let near = gpus
        .iter()
        .flat_map(|&gpu| &node.gpu(gpu).pci.numa)
        .flat_map(|&numa| node.cores_on(numa));
    let has_every_socket = BTreeSet::from_iter(near.map(|core| core.socket)).len() == sockets.len();
    let threads = cores.first()?.threads.len();
    let is_regular =
        cores.iter().all(|core| core.threads.len() == threads) && each.is_multiple_of(threads);
    if *job != node.cpus() || !has_every_socket || !is_regular || tasks < 2 {
        return None;
    }
    // The sockets take turns to give a task its cores.
    let mask = |task: usize| {
        let mut turns = sockets[task % sockets.len()].chunks_exact(each / threads);
        Some(
            turns
                .nth(task / sockets.len())?
                .iter()
                .flat_map(|core| core.threads.clone())
                .collect(),
        )
    };
    (0..tasks).map(mask).collect()
}

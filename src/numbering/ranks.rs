//! Which GPUs each rank takes.

use crate::node::GpuIndex;

/// What becomes of the GPUs that are left over when there are fewer ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SpareGpus {
    /// They are divided among the ranks in near-equal blocks, as among srun's tasks.
    Divided,
    /// They stay unused, since rank r opens device r, as a launcher's worker does.
    Unused,
}

/// The GPUs of rank `rank` out of `ranks`, in PCI order. `devices` lists the GPUs by device number.
pub fn gpus_of_rank(
    devices: &[GpuIndex],
    rank: usize,
    ranks: usize,
    spare: SpareGpus,
) -> Vec<GpuIndex> {
    let count = devices.len();
    let mut gpus = match spare {
        _ if count == 0 => Vec::new(),
        SpareGpus::Divided if rank < ranks && ranks < count => {
            let start = (rank * count).div_ceil(ranks);
            let end = ((rank + 1) * count).div_ceil(ranks);
            devices[start..end].to_vec()
        }
        _ => vec![devices[rank % count]],
    };
    gpus.sort_unstable();
    gpus
}

/// The GPUs of each of srun's tasks, by [`gpus_of_rank`].
pub fn deal(devices: &[GpuIndex], tasks: usize) -> Vec<Vec<GpuIndex>> {
    let of_task = |task| gpus_of_rank(devices, task, tasks, SpareGpus::Divided);
    (0..tasks).map(of_task).collect()
}

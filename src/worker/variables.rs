//! The GPUs that a process's variables point to, before it has opened any.

use super::{Launcher, LocalRank, rank};
use crate::node::{GpuIndex, Node, Vendor};
use crate::numbering::{CUDA, CUDA_ORDER, HIP, ROCR, SpareGpus, ZE, gpus_of_rank, runtime_view};
use crate::sys::{Env, Files, Pid};

/// A worker's place among those that its launcher started on this node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// Its local rank.
    pub rank: usize,
    /// How many there are.
    pub of: usize,
}

/// What a process's variables say of its GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpusFromEnv {
    /// The GPUs that its runtime shows, by device number. Empty if none, or if that is unknown.
    pub devices: Vec<GpuIndex>,
    /// Its rank, if a launcher other than srun gave it one together with a count.
    pub rank: Option<Rank>,
    /// The GPUs that it will use, in PCI order. Empty if its variables say no more than its task's.
    pub gpus: Vec<GpuIndex>,
}

impl GpusFromEnv {
    /// Whether [`GpusFromEnv::read`] looks at this variable.
    pub fn reads(name: &str) -> bool {
        [CUDA, CUDA_ORDER, ROCR, HIP, ZE].contains(&name) || rank::is_source(name)
    }

    /// `openable` are the GPUs that the process can open, and `of_task` those that Slurm selected
    /// for its task. Both are in PCI order.
    pub fn read(node: &Node, openable: &[GpuIndex], of_task: &[GpuIndex], env: &Env) -> Self {
        let devices = devices(node, openable, env);
        // A rank without a count may be the task's own: pyxis gives torchrun itself `LOCAL_RANK`.
        let found = LocalRank::find(env).ok();
        let found = found.filter(|worker| worker.launcher != Launcher::Slurm);
        let rank =
            found.and_then(|LocalRank { rank, siblings, .. }| siblings.map(|of| Rank { rank, of }));
        let mut shown = devices.clone();
        shown.sort_unstable();
        let gpus = match rank {
            Some(Rank { rank, of }) => gpus_of_rank(&devices, rank, of, SpareGpus::Unused),
            // Its GPU mask has picked some GPUs. One that shows more than its task has, or the same, picks none.
            _ if shown.len() <= of_task.len() && shown != of_task => shown,
            _ => Vec::new(),
        };
        Self {
            devices,
            rank,
            gpus,
        }
    }
}

/// Where GPUs of two vendors are visible, nothing tells which runtime the program uses.
fn devices(node: &Node, openable: &[GpuIndex], env: &Env) -> Vec<GpuIndex> {
    let mut views = Vendor::ALL
        .into_iter()
        .map(|vendor| runtime_view(node, openable, env, vendor))
        .filter(|view| view.as_ref().is_none_or(|view| !view.is_empty()));
    match (views.next(), views.next()) {
        (Some(Some(view)), None) => view,
        _ => Vec::new(),
    }
}

/// Those of `openable` whose device files a process in a container has.
pub fn in_container(
    files: &dyn Files,
    node: &Node,
    openable: &[GpuIndex],
    pid: Pid,
) -> Vec<GpuIndex> {
    let list = |directory: &'static str| {
        let names = files.list(&format!("proc/{pid}/root{directory}"));
        let names = names.unwrap_or_default().into_iter();
        names.map(move |name| format!("{directory}/{name}"))
    };
    let present: Vec<String> = list("/dev").chain(list("/dev/dri")).collect();
    let has = |gpu: &GpuIndex| {
        let file = node.gpu(*gpu).device_file();
        file.is_some_and(|file| present.contains(&file))
    };
    openable.iter().copied().filter(has).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::fixture::{Tree, amd, env, gpus, nvidia, sparse};

    fn claimed(node: &Node, pairs: &str) -> Vec<usize> {
        let all = gpus(&[0, 1, 2, 3]);
        let mut env = env(pairs);
        env.retain(|name, _| GpusFromEnv::reads(name));
        let from_env = GpusFromEnv::read(node, &all, &all, &env);
        from_env.gpus.iter().map(|gpu| gpu.0).collect()
    }

    #[test]
    fn a_rank_with_a_count_or_a_narrower_mask_names_the_gpus() {
        let table: [(&str, &[usize]); 12] = [
            ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", &[1]),
            ("LOCAL_RANK=6 LOCAL_SIZE=8", &[2]),
            ("MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4", &[3]),
            ("LOCAL_RANK=0 LOCAL_SIZE=2 CUDA_VISIBLE_DEVICES=3,1", &[3]),
            ("CUDA_VISIBLE_DEVICES=3,1", &[1, 3]),
            ("CUDA_VISIBLE_DEVICES=GPU-2a", &[2]),
            ("LOCAL_RANK=0", &[]),
            ("SLURM_LOCALID=1 SLURM_GTIDS=0,1", &[]),
            ("CUDA_VISIBLE_DEVICES=3,2,1,0", &[]),
            ("LOCAL_RANK=0 LOCAL_SIZE=2 CUDA_VISIBLE_DEVICES=", &[]),
            ("LOCAL_RANK=0 LOCAL_SIZE=0", &[]),
            ("CUDA_VISIBLE_DEVICES=MIG-1", &[]),
        ];
        for (pairs, expected) in table {
            assert_eq!(claimed(&sparse(nvidia), pairs), expected, "{pairs}");
        }
    }

    #[test]
    fn rocm_counts_in_kfd_order_and_stacks_its_masks() {
        let node = sparse(amd);
        assert_eq!(claimed(&node, "ROCR_VISIBLE_DEVICES=0"), [2]);
        let stacked = "ROCR_VISIBLE_DEVICES=2,3,0,1 HIP_VISIBLE_DEVICES=1";
        assert_eq!(claimed(&node, stacked), [1]);
    }

    #[test]
    fn a_container_has_only_the_gpus_that_it_was_given() {
        let tree = Tree::new();
        tree.file("proc/7/root/dev/nvidia0", "");
        let found = in_container(&tree.files(), &sparse(nvidia), &gpus(&[0, 1, 2, 3]), 7);
        assert_eq!(found, gpus(&[2]));
    }
}

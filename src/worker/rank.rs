//! A worker's place among its siblings on the node, from its launcher's variables.

use crate::node::GpuIndex;
use crate::numbering::{SpareGpus, gpus_of_rank};
use crate::plan::MemBind;
use crate::slurm::flags::{binds_gpus, count, mem_bind};
use crate::sys::{Env, limits, quoted};

/// Who started a worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Launcher {
    /// torchrun, whose workers inherit its CPUs.
    Torchrun,
    /// An MPI launcher, which may have bound each rank by rules of its own.
    Mpi,
    /// srun.
    Slurm,
}

/// The variables for the local rank and the number of local ranks. The innermost launcher comes
/// first: every rank of an mpirun has `SLURM_LOCALID=0`. The watcher lists the launchers' own programs in
/// its `program.rs`.
const SOURCES: [(&str, &[&str], Launcher); 6] = [
    // torchrun, and DeepSpeed, whose count is `LOCAL_SIZE`.
    (
        "LOCAL_RANK",
        &["LOCAL_WORLD_SIZE", "LOCAL_SIZE"],
        Launcher::Torchrun,
    ),
    (
        "OMPI_COMM_WORLD_LOCAL_RANK",
        &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        Launcher::Mpi,
    ),
    (
        "MV2_COMM_WORLD_LOCAL_RANK",
        &["MV2_COMM_WORLD_LOCAL_SIZE"],
        Launcher::Mpi,
    ),
    // MPICH's Hydra, and Intel MPI, which is built on it.
    ("MPI_LOCALRANKID", &["MPI_LOCALNRANKS"], Launcher::Mpi),
    (
        "PALS_LOCAL_RANKID",
        &["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"],
        Launcher::Mpi,
    ),
    ("SLURM_LOCALID", &[], Launcher::Slurm),
];

/// Whether a launcher gives a rank or a count in this variable.
pub(super) fn is_source(name: &str) -> bool {
    SOURCES
        .iter()
        .any(|(rank, sizes, _)| *rank == name || sizes.contains(&name))
}

/// A worker's rank on its node, and what its launcher says about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LocalRank {
    /// Its rank on this node.
    pub rank: usize,
    /// The variable that gave the rank.
    pub source: &'static str,
    /// The number of workers on this node, if the launcher says.
    pub siblings: Option<usize>,
    /// Who started it.
    pub launcher: Launcher,
    /// Whether Slurm gave it GPUs of its own, so that it cannot see which GPUs its siblings have.
    pub has_own_gpus: bool,
    /// The CPUs that it needs, if the user told Slurm.
    pub cpus_per_task: Option<usize>,
    /// `--threads-per-core`.
    pub threads_per_core: Option<usize>,
    /// `--mem-bind`.
    pub mem_bind: MemBind,
}

impl LocalRank {
    /// The GPUs of each of its launcher's workers, given those that they see by device number.
    ///
    /// srun's tasks keep their blocks, and a lone worker may use every GPU. If the launcher gives no
    /// count there is one worker for each GPU, and a rank beyond the last GPU shares the GPU of a lower rank.
    pub fn gpus_of_each(&self, devices: &[GpuIndex]) -> Vec<Vec<GpuIndex>> {
        let ranks = self.siblings.unwrap_or(devices.len().max(1));
        let spare = if ranks == 1 || self.launcher == Launcher::Slurm {
            SpareGpus::Divided
        } else {
            SpareGpus::Unused
        };
        (0..ranks)
            .map(|rank| gpus_of_rank(devices, rank, ranks, spare))
            .collect()
    }

    /// Whether an MPI launcher started the process with these variables.
    pub fn is_mpi_rank(env: &Env) -> bool {
        SOURCES
            .iter()
            .any(|(rank, _, launcher)| *launcher == Launcher::Mpi && env.contains_key(*rank))
    }

    /// Finds the worker in its variables. The error says which were looked for, or which is bad.
    pub fn find(env: &Env) -> Result<Self, String> {
        // A script may export `LOCAL_RANK` from another launcher's rank, so a source that also
        // gives the size is believed first.
        let present = || SOURCES.iter().filter(|(rank, ..)| env.contains_key(*rank));
        let complete =
            present().find(|(_, sizes, _)| sizes.iter().any(|size| env.contains_key(*size)));
        // pyxis and many scripts copy srun's own rank into `LOCAL_RANK`.
        let is_copy = |name: &str| {
            name == "LOCAL_RANK"
                && env.get(name) == env.get("SLURM_LOCALID")
                && slurm_tasks(env).is_some_and(|tasks| tasks > 1)
        };
        let first = || present().find(|(rank, ..)| !is_copy(rank));
        let Some(&(name, sizes, launcher)) = complete.or_else(first) else {
            return Err(format!(
                "no local rank is set; looked for {}",
                SOURCES.map(|(rank, ..)| rank).join(", ")
            ));
        };
        let number = |name: &str| {
            let value = env.get(name)?;
            let number = value.trim().parse::<usize>().ok();
            let number = number.filter(|&number| number <= limits::TASKS);
            Some(number.ok_or_else(|| {
                format!(
                    "{name} is {}, not a number up to {}",
                    quoted(value),
                    limits::TASKS
                )
            }))
        };
        // The source was chosen because this variable is set.
        let rank = number(name).unwrap_or(Ok(0))?;
        let by_slurm = launcher == Launcher::Slurm;
        let siblings = if by_slurm {
            slurm_tasks(env)
        } else {
            sizes.iter().find_map(|size| number(size)).transpose()?
        };
        if let Some(siblings) = siblings.filter(|&siblings| rank >= siblings) {
            return Err(format!(
                "{name} is {rank}, but there are {siblings} local ranks"
            ));
        }
        Ok(Self {
            rank,
            source: name,
            siblings,
            launcher,
            has_own_gpus: by_slurm && binds_gpus(env),
            // torchrun's `-c` is for all its workers together.
            cpus_per_task: if by_slurm {
                count(env, "SLURM_CPUS_PER_TASK")
            } else {
                None
            },
            threads_per_core: count(env, "SLURM_THREADS_PER_CORE"),
            mem_bind: mem_bind(env),
        })
    }
}

/// The step's tasks on this node, which Slurm lists by their global ranks.
fn slurm_tasks(env: &Env) -> Option<usize> {
    let tasks = env.get("SLURM_GTIDS")?.split(',').count();
    Some(tasks.min(limits::TASKS))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(pairs: &str) -> Result<(usize, Option<usize>), String> {
        let env = pairs
            .split(' ')
            .filter_map(|pair| pair.split_once('='))
            .map(|(a, b)| (a.into(), b.into()))
            .collect();
        LocalRank::find(&env).map(|worker| (worker.rank, worker.siblings))
    }

    #[test]
    fn the_innermost_launcher_wins() {
        assert_eq!(
            find("SLURM_LOCALID=0 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4"),
            Ok((2, Some(4)))
        );
        assert_eq!(
            find(
                "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8"
            ),
            Ok((3, Some(8)))
        );
        assert_eq!(find("SLURM_LOCALID=0 PALS_LOCAL_RANKID=5"), Ok((5, None)));
        assert_eq!(find("SLURM_LOCALID=1 SLURM_GTIDS=4,5,6"), Ok((1, Some(3))));
    }

    #[test]
    fn a_copy_of_sruns_rank_is_sruns() {
        let copied = "LOCAL_RANK=1 SLURM_LOCALID=1 SLURM_GTIDS=4,5,6";
        assert_eq!(find(copied), Ok((1, Some(3))));
        let of_lone_task = "LOCAL_RANK=0 SLURM_LOCALID=0 SLURM_GTIDS=4";
        assert_eq!(find(of_lone_task), Ok((0, None)));
    }

    #[test]
    fn a_bad_rank_is_named() {
        assert!(
            find("LOCAL_RANK=-1")
                .unwrap_err()
                .starts_with("LOCAL_RANK is \"-1\"")
        );
        assert!(
            find("LOCAL_RANK=4 LOCAL_WORLD_SIZE=4")
                .unwrap_err()
                .contains("4 local ranks")
        );
    }
}

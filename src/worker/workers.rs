//! From a step's processes to its workers.
//!
//! One worker is often many processes: a wrapper, the program, its data loaders, a `tee`. CPUs
//! are shared out among workers, and not among processes.

use std::collections::BTreeSet;

use super::config::WatchedTask;
use super::variables::{GpusFromEnv, Rank};
use crate::node::GpuIndex;
use crate::numbering::{SpareGpus, gpus_of_rank};

/// One worker. Processes that agree in all of this are the same worker.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worker {
    /// The local rank of the task that it runs under.
    pub task: usize,
    /// Its rank under its launcher.
    pub rank: Option<Rank>,
    /// Its GPUs, in PCI order.
    pub gpus: Vec<GpuIndex>,
}

impl Worker {
    /// Whether it is just the task that the plugin placed.
    pub fn is_as_placed(&self, tasks: &[WatchedTask]) -> bool {
        self.rank
            .is_none_or(|rank| is_sruns(rank, self.task, tasks.len()))
            && self.gpus == tasks[self.task].placed_for
    }
}

/// What is known of one process.
#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    /// Its parent's position, which comes before its own.
    pub parent: Option<usize>,
    /// The local rank of the task that it runs under.
    pub task: usize,
    /// What its variables say.
    pub from_env: &'a GpusFromEnv,
    /// The GPUs that it is known to hold.
    pub held: &'a [GpuIndex],
}

/// A step's workers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Workers {
    /// The workers, sorted. They include those of ranks that have yet to start, or to restart.
    pub workers: Vec<Worker>,
    /// The position of each member's worker. A launcher has none, nor has a process without a GPU.
    pub of_member: Vec<Option<usize>>,
}

/// The worker that a process belongs to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Membership {
    /// Its worker. A process that is no worker of its own has that of its task.
    pub worker: Worker,
    /// The position of its oldest ancestor that belongs to the same worker, or its own.
    pub leader: usize,
    /// Its parent's worker, if that is another one. The parent is then a launcher.
    pub launched_by: Option<Worker>,
}

/// Finds each member's worker. `of_task` gives the GPUs that a task has by its rank.
pub fn identify(members: &[Member], of_task: impl Fn(usize) -> Vec<GpuIndex>) -> Vec<Membership> {
    let mut found: Vec<Membership> = Vec::with_capacity(members.len());
    let mut said: Vec<Option<&GpusFromEnv>> = Vec::with_capacity(members.len());
    for (position, member) in members.iter().enumerate() {
        let (inherited, leader) = match member.parent {
            Some(parent) => (found[parent].worker.clone(), found[parent].leader),
            None => {
                let (task, gpus) = (member.task, of_task(member.task));
                (
                    Worker {
                        task,
                        rank: None,
                        gpus,
                    },
                    position,
                )
            }
        };
        // Variables that were only inherited say no more than the parent's worker, which a driver
        // may have corrected.
        let parents = member.parent.and_then(|parent| said[parent]);
        let own = Some(member.from_env).filter(|&own| !own.gpus.is_empty() && parents != Some(own));
        let mut worker = inherited.clone();
        if let Some(from_env) = own {
            worker.rank = from_env.rank;
            worker.gpus = from_env.gpus.clone();
        }
        if !member.held.is_empty() {
            worker.gpus = member.held.to_vec();
        }
        found.push(Membership {
            leader: if worker == inherited {
                leader
            } else {
                position
            },
            launched_by: (worker != inherited).then_some(inherited),
            worker,
        });
        said.push(own.or(parents));
    }
    found
}

/// Groups the members. A launcher's count of workers is believed up to `most_ranks`.
pub fn group(members: &[Member], tasks: &[WatchedTask], most_ranks: usize) -> Workers {
    let found = identify(members, |task| tasks[task].placed_for.clone());
    let launchers: BTreeSet<&Worker> = found.iter().flat_map(|it| &it.launched_by).collect();
    let taken_by = || found.iter().map(|it| &it.worker);
    let is_taken = |(worker, member): &(&Worker, &Member)| {
        !worker.gpus.is_empty() && (!member.held.is_empty() || !launchers.contains(*worker))
    };
    let taken = taken_by().zip(members).filter(is_taken);
    let mut workers: BTreeSet<Worker> = taken.map(|(worker, _)| worker.clone()).collect();
    workers.extend(absent_ranks(members, &workers, tasks.len(), most_ranks));
    let workers = Vec::from_iter(workers);
    Workers {
        of_member: taken_by()
            .map(|worker| workers.binary_search(worker).ok())
            .collect(),
        workers,
    }
}

/// The workers of the ranks that are not running. Counting them gives each worker its final CPUs at once,
/// and lets it keep them while a sibling restarts.
fn absent_ranks(
    members: &[Member],
    workers: &BTreeSet<Worker>,
    tasks: usize,
    most_ranks: usize,
) -> Vec<Worker> {
    let mut ranks: BTreeSet<_> = workers
        .iter()
        .map(|worker| (worker.task, worker.rank))
        .collect();
    let launches: BTreeSet<(usize, usize, &[GpuIndex])> = members
        .iter()
        .filter_map(|member| {
            let (rank, devices) = (member.from_env.rank?, &member.from_env.devices[..]);
            // A worker that sees one GPU cannot tell which its siblings see.
            let foretells = devices.len() > 1 && !is_sruns(rank, member.task, tasks);
            (foretells && rank.of <= most_ranks).then_some((member.task, rank.of, devices))
        })
        .collect();
    let mut absent = Vec::new();
    for (task, of, devices) in launches {
        for rank in 0..of {
            let gpus = gpus_of_rank(devices, rank, of, SpareGpus::Unused);
            let rank = Some(Rank { rank, of });
            if ranks.insert((task, rank)) {
                absent.push(Worker { task, rank, gpus });
            }
        }
    }
    absent
}

/// Whether a rank is just its task's own, which many scripts export under torchrun's names.
fn is_sruns(rank: Rank, task: usize, tasks: usize) -> bool {
    (rank.rank, rank.of) == (task, tasks)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::list;
    use crate::worker::config::WatcherConfig;
    use crate::worker::fixture::{config, env, gpus};

    /// Each process is its parent, its variables and its GPUs by the driver. The answer is the GPUs
    /// of each process's worker, and the number of workers.
    fn grouped(
        config: &WatcherConfig,
        processes: &[(Option<usize>, &str, &[usize])],
    ) -> (String, usize) {
        let all = gpus(&[0, 1, 2, 3]);
        let known: Vec<_> = processes
            .iter()
            .map(|(_, pairs, used)| {
                (
                    GpusFromEnv::read(&config.node, &all, &all, &env(pairs)),
                    gpus(used),
                )
            })
            .collect();
        let members: Vec<Member> = processes
            .iter()
            .zip(&known)
            .map(|(&(parent, ..), (from_env, held))| Member {
                parent,
                task: 0,
                from_env,
                held,
            })
            .collect();
        let Workers { workers, of_member } = group(&members, &config.tasks, 16);
        let shown = of_member.iter().map(|worker| match worker {
            Some(worker) => list(workers[*worker].gpus.iter().map(|gpu| gpu.0)),
            None => "-".into(),
        });
        (shown.collect::<Vec<_>>().join(" "), workers.len())
    }

    fn of_script(processes: &[(Option<usize>, &str, &[usize])]) -> (String, usize) {
        grouped(&config("auto", &[("0-15", &[])]), processes)
    }

    #[test]
    fn a_pipeline_under_one_mask_is_one_worker() {
        let mask = "CUDA_VISIBLE_DEVICES=2";
        let found = of_script(&[(None, "", &[]), (Some(0), mask, &[2]), (Some(0), mask, &[])]);
        assert_eq!(found, ("- 2 2".into(), 1));
    }

    #[test]
    fn a_launcher_has_no_seat_and_its_absent_ranks_have() {
        let found = of_script(&[
            (None, "CUDA_VISIBLE_DEVICES=2,3", &[]),
            (
                Some(0),
                "CUDA_VISIBLE_DEVICES=2,3 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2",
                &[],
            ),
        ]);
        assert_eq!(found, ("- 3".into(), 2));
        let boast = of_script(&[(None, "LOCAL_RANK=1 LOCAL_WORLD_SIZE=9000", &[])]);
        assert_eq!(boast, ("1".into(), 1));
    }

    #[test]
    fn children_follow_a_worker_that_the_driver_corrected() {
        let rank = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1";
        let found = of_script(&[(None, rank, &[3]), (Some(0), rank, &[]), (Some(0), "", &[])]);
        assert_eq!(found, ("3 3 3".into(), 1));
    }

    #[test]
    fn a_parent_that_uses_a_gpu_keeps_its_seat() {
        let found = of_script(&[(None, "", &[0]), (Some(0), "", &[2])]);
        assert_eq!(found, ("0 2".into(), 2));
    }

    #[test]
    fn a_task_that_exports_its_own_rank_is_as_placed() {
        let tasks = config("auto", &[("12-13", &[0]), ("14-15", &[1])]);
        let rank = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2";
        assert_eq!(grouped(&tasks, &[(None, rank, &[])]), ("0".into(), 1));
        let worker = |of| Worker {
            task: 0,
            rank: Some(Rank { rank: 0, of }),
            gpus: gpus(&[0]),
        };
        assert!(worker(2).is_as_placed(&tasks.tasks) && !worker(4).is_as_placed(&tasks.tasks));
    }

    #[test]
    fn a_wrappers_choice_replaces_its_tasks_seat() {
        let task = config("auto", &[("12-13", &[0])]);
        assert_eq!(
            grouped(&task, &[(None, "", &[]), (Some(0), "", &[])]),
            ("0 0".into(), 1)
        );
        let wrapped = [
            (None, "", &[][..]),
            (Some(0), "CUDA_VISIBLE_DEVICES=3", &[]),
            (Some(0), "", &[]),
        ];
        assert_eq!(grouped(&task, &wrapped), ("- 3 -".into(), 1));
    }
}

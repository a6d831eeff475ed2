//! How `near` and `strict` share a step's CPUs among the workers that its tasks start.

use std::collections::HashMap;

use crate::config::{Mode, Settings};
use crate::node::Node;
use crate::plan::{self, CpuRequest, NumaIndex, Pool, ProcessRole, Request, Task};
use crate::sys::CpuSet;
use crate::worker::config::WatcherConfig;
use crate::worker::policy::Policy;
use crate::worker::workers::Worker;

/// Each worker's CPUs. For `None`, the worker's processes are left as they would be without a watcher.
pub fn share(config: &WatcherConfig, workers: &[Worker]) -> Vec<Option<CpuSet>> {
    let machine = NumaIndex::new(&config.node);
    let task = |worker: &Worker| Task {
        gpus: worker.gpus.clone(),
        cpus: config.tasks[worker.task].cpus.clone(),
    };
    let need = match config.policy {
        Policy::Bind {
            need: Some(cpus), ..
        } if workers.len() <= config.tasks.len() => CpuRequest::PerTask(cpus),
        _ => CpuRequest::Unstated,
    };
    let as_tasks = workers.iter().map(task).collect();
    let all_as_placed = workers
        .iter()
        .all(|worker| worker.is_as_placed(&config.tasks));
    if !all_as_placed
        && let Some(shares) =
            plan_workers(&config.node, &config.settings, &config.pool, need, as_tasks)
    {
        return shares.into_iter().map(Some).collect();
    }
    let as_placed =
        |worker: &Worker| if_near(config, &machine, worker, &config.tasks[worker.task].cpus);
    workers.iter().map(as_placed).collect()
}

/// The task's `cpus`, if they are nearer to the worker's GPUs than the whole pool is. A container's runtime may
/// have undone the task's binding, and such a binding is worth redoing.
fn if_near(
    config: &WatcherConfig,
    machine: &NumaIndex,
    worker: &Worker,
    cpus: &CpuSet,
) -> Option<CpuSet> {
    let is_nearer =
        machine.locality(&worker.gpus, cpus) < machine.locality(&worker.gpus, &config.pool);
    is_nearer.then(|| cpus.clone())
}

/// Each worker's CPUs out of the `pool`, or `None` if the planner would not move the workers. Under `strict`
/// each worker has CPUs of its own. Otherwise workers whose GPUs have the same near CPUs share those CPUs.
pub fn plan_workers(
    node: &Node,
    settings: &Settings,
    pool: &CpuSet,
    need: CpuRequest,
    workers: Vec<Task>,
) -> Option<Vec<CpuSet>> {
    let request = Request {
        role: ProcessRole::Worker,
        need,
        pool: Pool::Step(pool.clone()),
        tasks: workers,
        ..Request::default()
    };
    let under = |mode| {
        let plan = plan::plan(node, &request, &settings.under(mode)).ok()?;
        let shares = plan.tasks.into_iter().map(|task| task.cpus);
        plan.binds_cpus.then(|| Vec::from_iter(shares))
    };
    if settings.mode == Mode::Strict
        && let Some(own) = under(Mode::Strict)
    {
        return Some(own);
    }
    // The program runs already, so `strict` cannot refuse it.
    let shares = under(Mode::Near)?;
    let machine = NumaIndex::new(node);
    let local = |worker: &Task| machine.local_cpus(&worker.gpus, settings.within);
    let mut shared: HashMap<CpuSet, CpuSet> = HashMap::new();
    for (worker, cpus) in request.tasks.iter().zip(&shares) {
        *shared
            .entry(local(worker))
            .or_insert_with_key(|local| local & pool) |= cpus;
    }
    let share = |worker| shared[&local(worker)].clone();
    Some(request.tasks.iter().map(share).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::fixture::{self, gpus};
    use crate::worker::variables::Rank;

    fn shown(config: &WatcherConfig, workers: &[Worker]) -> String {
        let cpus = |cpus: Option<CpuSet>| cpus.map_or("-".into(), |cpus| cpus.to_string());
        let shares: Vec<String> = share(config, workers).into_iter().map(cpus).collect();
        shares.join(" ")
    }

    /// A launcher that holds the node, with a worker for each list of GPUs.
    fn of_launcher(words: &str, pool: &str, workers: &[&[usize]]) -> String {
        let mut config = fixture::config(words, &[(pool, &[])]);
        config.pool = pool.parse().unwrap();
        let of = workers.len();
        let worker = |(rank, used): (usize, &&[usize])| Worker {
            task: 0,
            rank: Some(Rank { rank, of }),
            gpus: gpus(used),
        };
        shown(
            &config,
            &Vec::from_iter(workers.iter().enumerate().map(worker)),
        )
    }

    #[test]
    fn workers_share_under_near_and_have_their_own_under_strict() {
        let four: [&[usize]; 4] = [&[0], &[1], &[2], &[3]];
        assert_eq!(
            of_launcher("near,within=socket", "0-15", &four),
            "8-15 8-15 0-7 0-7"
        );
        assert_eq!(of_launcher("near", "0-15", &four), "12-15 12-15 4-7 4-7");
        assert_eq!(of_launcher("strict", "0-15", &four), "12-13 14-15 4-5 6-7");
    }

    #[test]
    fn a_lone_worker_is_near_all_its_gpus() {
        assert_eq!(of_launcher("near", "0-15", &[&[2]]), "4-7");
        assert_eq!(of_launcher("strict", "0-15", &[&[0, 1]]), "12-15");
        assert_eq!(of_launcher("near", "0-15", &[&[1, 2]]), "4-7,12-15");
        assert_eq!(of_launcher("near", "0-15", &[]), "");
    }

    #[test]
    fn strict_does_what_it_can_where_a_gpu_has_no_near_cpu() {
        assert_eq!(of_launcher("strict", "4-11", &[&[0], &[2]]), "8-11 4-7");
    }

    #[test]
    fn tasks_keep_the_plugins_cpus_until_one_uses_another_gpu() {
        let placed: [(&str, &[usize]); 4] = [
            ("12-13", &[0]),
            ("14-15", &[1]),
            ("4-5", &[2]),
            ("6-7", &[3]),
        ];
        let config = fixture::config("near", &placed);
        let workers = |used: [usize; 4]| {
            let worker = |(task, gpu)| Worker {
                task,
                rank: None,
                gpus: gpus(&[gpu]),
            };
            Vec::from_iter(used.into_iter().enumerate().map(worker))
        };
        assert_eq!(
            shown(&config, &workers([0, 1, 2, 3])),
            "12-13 14-15 4-5 6-7"
        );
        assert_eq!(
            shown(&config, &workers([3, 2, 1, 0])),
            "4-7 4-7 12-15 12-15"
        );
    }
}

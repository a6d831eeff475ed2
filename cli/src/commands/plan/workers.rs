//! What the watcher would do with the workers of a step, one for each GPU.

use gpu_affinity_core::config::Settings;
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::place::{PlannedStep, report, workers};
use gpu_affinity_core::plan::{CpuRequest, NumaIndex, Task};
use gpu_affinity_core::sys::CpuSet;
use gpu_affinity_core::worker::policy::Policy;
use gpu_affinity_core::worker::steer::NearCpus;

/// Where the worker of one GPU would run.
#[derive(serde::Serialize)]
pub struct Row {
    gpu: String,
    /// The CPUs that the worker is steered to or bound to.
    cpus: String,
    /// The CPU mask of a steered worker. If that mask is a task's even share, the mask after lifting follows it.
    widens_to: Vec<String>,
}

/// Empty if the launch leaves nothing for the watcher to do.
pub fn rows(node: &Node, placed: &PlannedStep, settings: &Settings) -> Vec<Row> {
    let policy = match placed.policy(None, None) {
        Policy::Observe { under_auto } => *under_auto,
        acting => acting,
    };
    let Some(pool) = placed.worker_pool(None) else {
        return Vec::new();
    };
    if !settings.watches_workers() || policy.binds_itself() {
        return Vec::new();
    }
    let gpus = Vec::from_iter(placed.request.gpus());
    let all_are_local = placed.plan.local_tasks() == placed.plan.tasks.len();
    match policy {
        Policy::Bind { .. } if placed.is_launcher() => bound(node, settings, &pool, &gpus),
        Policy::Bind { .. } => Vec::new(),
        Policy::Steer(_) | Policy::Swap if all_are_local && !placed.is_launcher() => Vec::new(),
        _ => gpus
            .iter()
            .filter_map(|&gpu| steered(node, placed, settings, &policy, gpu))
            .collect(),
    }
}

fn bound(node: &Node, settings: &Settings, pool: &CpuSet, gpus: &[GpuIndex]) -> Vec<Row> {
    let each = Task::all_on(gpus.iter().map(|&gpu| vec![gpu]).collect(), pool);
    let shares = workers::plan_workers(node, settings, pool, CpuRequest::Unstated, each);
    let row = |(rank, &gpu): (usize, &GpuIndex)| Row {
        gpu: node.gpu(gpu).to_string(),
        cpus: shares
            .as_ref()
            .map_or(pool, |shares| &shares[rank])
            .to_string(),
        widens_to: Vec::new(),
    };
    gpus.iter().enumerate().map(row).collect()
}

fn steered(
    node: &Node,
    placed: &PlannedStep,
    settings: &Settings,
    policy: &Policy,
    gpu: GpuIndex,
) -> Option<Row> {
    let rank = placed
        .plan
        .tasks
        .iter()
        .position(|task| task.gpus.contains(&gpu))?;
    let near = NearCpus::of(node, &NumaIndex::new(node), &[gpu], settings.within);
    let mut masks = vec![&placed.plan.tasks[rank].cpus];
    if *policy == Policy::Lift {
        masks.push(&placed.request.tasks[rank].cpus);
    }
    let nearest = |mask: &&CpuSet| {
        let mut choices = [&near.preferred, &near.all]
            .into_iter()
            .map(|cpus| cpus & mask);
        choices.find(|cpus| !cpus.is_empty())
    };
    let cpus = masks.iter().find_map(nearest).unwrap_or(masks[0].clone());
    Some(Row {
        gpu: node.gpu(gpu).to_string(),
        cpus: cpus.to_string(),
        widens_to: masks.iter().map(ToString::to_string).collect(),
    })
}

pub fn table(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let mask = match &row.widens_to[..] {
            [] => row.cpus.clone(),
            masks => masks.join(", or once lifted "),
        };
        [row.gpu.clone(), row.cpus.clone(), mask]
    };
    match rows {
        [] => String::new(),
        _ => format!(
            "Once a process holds a GPU, the watcher has it run on:\n{}",
            report::table("GPU RUNS-ON MASK", rows.iter().map(cells))
        ),
    }
}

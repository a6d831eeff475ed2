//! A step's tasks and workers, and the GPUs that their variables point to.

use std::collections::{BTreeMap, BTreeSet};

use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::numbering::{SpareGpus, gpus_of_rank};
use gpu_affinity_core::sys::{Env, Pid};
use gpu_affinity_core::worker::variables::GpusFromEnv;
use gpu_affinity_core::worker::{Launcher, LocalRank, workers};

use super::scan::{Member, Step};
use crate::commands::doctor::GresLayout;

/// A task or a worker, with those of its descendants whose variables do not make them workers of their own.
#[derive(Debug)]
pub struct Group<'a> {
    /// The task or worker comes first.
    pub members: Vec<&'a Member>,
    /// The group's GPUs, in PCI order. Empty if unknown.
    pub gpus: Vec<GpuIndex>,
    /// The GPU that the group's runtime calls device 0.
    pub first: Option<GpuIndex>,
    pub is_worker: bool,
    /// Whether it has started workers or steps.
    pub is_launcher: bool,
}

/// Whether Slurm gave GPUs to a process's step.
pub fn has_gpus(env: &Env) -> bool {
    env.contains_key("SLURM_GPUS_ON_NODE") || env.contains_key("SLURM_SHARDS_ON_NODE")
}

/// The GPUs that these steps can open. `None` if that is unknown for any of the steps.
pub fn gpus_of_steps(
    node: &Node,
    layout: Option<&GresLayout>,
    steps: &[Step],
) -> Option<BTreeSet<GpuIndex>> {
    // Without a device cgroup, any process can open any GPU.
    let layout = layout.filter(|layout| layout.constrained)?;
    let mut gpus = BTreeSet::new();
    // The extern step holds ssh sessions, which have their job's GPUs and none of its variables.
    for job in steps.chunk_by(|a, b| a.job == b.job) {
        if job.iter().all(|step| step.name == "extern") {
            return None;
        }
        for step in job.iter().filter(|step| step.name != "extern") {
            for task in step.members.iter().filter(|it| it.is_task) {
                if has_gpus(&task.env) || !task.env.contains_key("SLURM_JOB_ID") {
                    gpus.extend(openable(node, Some(layout), &step.name, &task.env)?);
                }
            }
        }
    }
    Some(gpus)
}

/// Divides a step's processes into groups. `narrow` removes from a list of GPUs those that a process's container
/// hides.
pub fn groups<'a>(
    node: &Node,
    layout: Option<&GresLayout>,
    step: &'a Step,
    narrow: impl Fn(Pid, &[GpuIndex]) -> Vec<GpuIndex>,
) -> Vec<Group<'a>> {
    let mut children: BTreeMap<Pid, Vec<&Member>> = BTreeMap::new();
    let by_pid: BTreeMap<Pid, &Member> = step.members.iter().map(|it| (it.pid, it)).collect();
    let mut tasks: Vec<&Member> = Vec::new();
    for member in &step.members {
        // A daemon has lost its parent, but still has its task's rank.
        let rank = member.env.get("SLURM_LOCALID");
        let is_its_task = |task: &&&Member| rank.is_some() && task.env.get("SLURM_LOCALID") == rank;
        match by_pid
            .get(&member.parent)
            .or_else(|| tasks.iter().find(is_its_task))
        {
            Some(parent) => children.entry(parent.pid).or_default().push(member),
            None if member.is_task => tasks.push(member),
            None => {}
        }
    }

    let mut groups: Vec<Group> = Vec::new();
    // A task whose variables cannot be read may have GPUs too.
    let may_have_gpus =
        |task: &&Member| has_gpus(&task.env) || !task.env.contains_key("SLURM_JOB_ID");
    for task in tasks.into_iter().filter(may_have_gpus) {
        let openable = openable(node, layout, &step.name, &task.env).unwrap_or_default();
        let read = |member: &Member, of_task: &[GpuIndex]| {
            GpusFromEnv::read(node, &narrow(member.pid, &openable), of_task, &member.env)
        };
        let own = read(task, &[]);
        let mut shown = own.devices.clone();
        shown.sort_unstable();
        let gpus = task_gpus(&own, &task.env);
        // The task's processes, parents first, each with its parent's position and what its variables say.
        let mut tree = vec![(task, None, own)];
        let mut position = 0;
        while let Some(&(parent, ..)) = tree.get(position) {
            for child in children.remove(&parent.pid).unwrap_or_default() {
                // A program that has overwritten its environment shows no GPU mask, but has not chosen every GPU.
                let said = if child.env.is_empty() {
                    GpusFromEnv::default()
                } else {
                    read(child, &shown)
                };
                tree.push((child, Some(position), said));
            }
            position += 1;
        }
        let members = tree.iter().map(|(_, parent, from_env)| workers::Member {
            parent: *parent,
            task: 0,
            from_env,
            held: &[],
        });
        let found = workers::identify(&Vec::from_iter(members), |_| gpus.clone());
        let mut by_leader: BTreeMap<usize, Group> = BTreeMap::new();
        for ((member, parent, said), membership) in tree.iter().zip(&found) {
            let group = by_leader.entry(membership.leader).or_insert_with(|| Group {
                members: Vec::new(),
                gpus: membership.worker.gpus.clone(),
                first: said.devices.first().copied(),
                is_worker: parent.is_some(),
                is_launcher: false,
            });
            group.members.push(member);
            let starts_work = membership.launched_by.is_some() || member.name == "srun";
            if starts_work && let Some(parent) = *parent {
                by_leader
                    .entry(found[parent].leader)
                    .and_modify(|it| it.is_launcher = true);
            }
        }
        groups.extend(by_leader.into_values());
    }
    groups
}

/// The GPUs that a task is taken to use. A task that sees all its step's GPUs picks by its rank, as the plugin
/// assumes too.
fn task_gpus(from_env: &GpusFromEnv, env: &Env) -> Vec<GpuIndex> {
    let sees_all = held_count(env).is_some_and(|held| from_env.devices.len() >= held);
    match LocalRank::find(env) {
        Ok(task) if task.launcher == Launcher::Slurm && !task.has_own_gpus && sees_all => {
            gpus_of_rank(
                &from_env.devices,
                task.rank,
                task.siblings.unwrap_or(1),
                SpareGpus::Divided,
            )
        }
        _ => gpus_of_rank(&from_env.devices, 0, 1, SpareGpus::Divided),
    }
}

/// How many GPUs the process's step has on this node.
fn held_count(env: &Env) -> Option<usize> {
    env.get("SLURM_GPUS_ON_NODE")?
        .parse()
        .ok()
        .filter(|&count| count > 0)
}

/// The GPUs that a task can open. The numbers in its GPU masks are positions in this list. No file shows what a
/// device cgroup allows, so the list is worked out from the variables that Slurm gave the task.
fn openable(
    node: &Node,
    layout: Option<&GresLayout>,
    step: &str,
    env: &Env,
) -> Option<Vec<GpuIndex>> {
    if !has_gpus(env) {
        return None;
    }
    let all = || Some(node.gpu_indices().collect());
    if layout.is_some_and(|layout| !layout.constrained) {
        return all();
    }
    let held = held_count(env)?;
    let of_job = env.get("SLURM_JOB_GPUS");
    let indices = match step {
        "batch" | "interactive" => of_job,
        _ => env.get("SLURM_STEP_GPUS").or(of_job),
    };
    let indices: Vec<&str> = indices?.split(',').collect();
    if indices.len() != held {
        // Slurm bound GPUs to tasks, but tells each task the same indices. Only the plugin's variable says
        // which GPUs this task has.
        let named = |name: &str| {
            node.gpu_indices()
                .find(|&gpu| node.gpu(gpu).to_string() == name)
        };
        return env
            .get("GPU_AFFINITY_GPUS")?
            .split(',')
            .map(named)
            .collect();
    }
    let mut cards: Vec<Option<String>> = node.gpus.iter().map(|gpu| gpu.device_file()).collect();
    cards.dedup_by(|a, b| a.is_some() && a == b);
    if held == cards.len() {
        return all();
    }
    let listed = &layout?.files;
    let files: Vec<&String> = (indices.iter())
        .map(|index| listed.get(index.parse::<usize>().ok()?))
        .collect::<Option<_>>()?;
    // The cgroup denies only devices that are configured as a GRES.
    let is_open = |&gpu: &GpuIndex| {
        let file = node.gpu(gpu).device_file();
        file.is_some_and(|file| files.contains(&&file) || !listed.contains(&file))
    };
    let open: Vec<GpuIndex> = node.gpu_indices().filter(is_open).collect();
    if open.len() >= held { Some(open) } else { None }
}

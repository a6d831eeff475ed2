//! Chooses the processes that represent each job, and reads where they are.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::sys::Env;
use gpu_affinity_core::sys::process::{mounts, program, status};
use gpu_affinity_core::sys::{CpuSet, Directory, Files, Pid};
use gpu_affinity_core::worker::driver::really_used;
use gpu_affinity_core::worker::facts::{FACTS_VARIABLE, StepFacts};
use gpu_affinity_core::worker::load::Load;
use gpu_affinity_core::worker::policy::{POLICY_VARIABLE, Policy, WATCHED_VARIABLE};
use gpu_affinity_core::worker::steer::Obstacle;
use gpu_affinity_core::worker::variables::in_container;

use super::claims::{self, Group};
use super::drivers::Drivers;
use super::residence::{self, Memory};
use super::scan::{Member, Step, read_each};
use crate::commands::doctor::GresLayout;

const SHELLS: [&str; 7] = ["bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh"];

/// How a process's GPUs are known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Evidence {
    #[default]
    Driver,
    Variables,
}

/// One process that uses GPUs.
#[derive(Debug, Clone, Default)]
pub struct Row {
    pub step: String,
    pub pid: Pid,
    /// The process's name. The user chooses it, so it is untrusted text.
    pub command: String,
    /// Empty if unknown.
    pub gpus: Vec<GpuIndex>,
    pub evidence: Evidence,
    pub cpus: CpuSet,
    /// The share of its anonymous memory that is on its GPUs' NUMA nodes.
    pub local_memory: Option<f64>,
    /// This process, and those of its descendants that have no row of their own.
    pub family: Vec<Pid>,
    /// The load of all the processes in `family`, in CPUs.
    pub load: Option<Load>,
    /// The share of their running time that its driving threads spent next to its GPUs.
    pub ran_local: Option<f64>,
    /// The CPUs that its main thread may run on.
    pub main_mask: Option<CpuSet>,
    /// What keeps it from being steered.
    pub obstacle: Option<Obstacle>,
    /// The network ports that its variables name.
    pub nics: Vec<String>,
    /// Its variables, as far as they matter here.
    pub env: Env,
    /// Its step's policy, if the step has a watcher.
    pub policy: Option<Policy>,
    /// What the plugin knew about the step at launch, if the step has a watcher.
    pub facts: Option<StepFacts>,
    /// Whether its step should have a watcher, but has none.
    pub lacks_watcher: bool,
    /// The CPUs on which its driving threads were seen.
    pub ran_on: CpuSet,
    pub is_worker: bool,
    /// Whether the plugin or `exec` has left its variables in the process's task.
    pub was_placed: bool,
    pub cpusets: Cpusets,
}

/// The cpusets of a process's job and step. Each is `None` if it cannot be read.
#[derive(Debug, Clone, Default)]
pub struct Cpusets {
    pub job: Option<CpuSet>,
    pub step: Option<CpuSet>,
}

impl Row {
    pub fn main_thread_cpus(&self) -> &CpuSet {
        self.main_mask.as_ref().unwrap_or(&self.cpus)
    }

    /// The share of its demand for CPUs that the process spent waiting, to a hundredth.
    pub fn cpu_wait(&self) -> Option<f64> {
        self.load
            .map(|load| (100.0 * load.wait_share()).round() / 100.0)
    }
}

/// A job with GPUs, before it is judged.
#[derive(Debug, Default)]
pub struct UnjudgedJob {
    pub id: u32,
    pub user: String,
    pub rows: Vec<Row>,
}

/// The jobs that have GPUs, each with a row for every process that uses one.
pub fn jobs(
    files: &Directory,
    node: &Node,
    layout: Option<&GresLayout>,
    drivers: &Drivers,
    steps: &[Step],
) -> Vec<UnjudgedJob> {
    let mut names = BTreeMap::new();
    let mut jobs = Vec::new();
    for steps in steps.chunk_by(|a, b| a.job == b.job) {
        let of_step = |step| rows(files, node, layout, drivers, step);
        let rows: Vec<Row> = steps.iter().flat_map(of_step).collect();
        let members = || steps.iter().flat_map(|step| &step.members);
        if rows.is_empty() && !members().any(|it| claims::has_gpus(&it.env)) {
            continue;
        }
        // Slurm has processes of its own in a job, which are root's.
        let uid = members()
            .map(|it| it.uid)
            .find(|&uid| uid != 0)
            .unwrap_or(0);
        jobs.push(UnjudgedJob {
            id: steps[0].job,
            user: names.entry(uid).or_insert_with(|| user_name(uid)).clone(),
            rows,
        });
    }
    jobs
}

fn user_name(uid: u32) -> String {
    uzers::get_user_by_uid(uid).map_or(uid.to_string(), |it| it.name().to_string_lossy().into())
}

fn rows(
    files: &Directory,
    node: &Node,
    layout: Option<&GresLayout>,
    drivers: &Drivers,
    step: &Step,
) -> Vec<Row> {
    let own_mounts = files.link("proc/self/ns/mnt").ok();
    let narrow = |pid, gpus: &[GpuIndex]| match mounts(files, pid) {
        Some(its) if Some(&its) != own_mounts.as_ref() => in_container(files, node, gpus, pid),
        _ => gpus.to_vec(),
    };
    let groups = claims::groups(node, layout, step, narrow);
    let group_of: BTreeMap<Pid, &Group> = (groups.iter())
        .flat_map(|group| group.members.iter().map(move |member| (member.pid, group)))
        .collect();

    let by_driver = |member| {
        let &Member { pid, .. } = member;
        let usage = drivers.usage(files, node, pid);
        let (first, expected) = group_of
            .get(&pid)
            .map_or((None, &[][..]), |it| (it.first, &it.gpus));
        let mut gpus = really_used(&usage, first, expected);
        if gpus.is_empty() {
            // A process that has nothing but a context on device 0 uses that GPU, whatever was expected.
            gpus = really_used(&usage, first, &[]);
        }
        if gpus.is_empty() {
            None
        } else {
            Some((member, gpus))
        }
    };
    let mut chosen: Vec<(&Member, Vec<GpuIndex>)> =
        step.members.iter().filter_map(by_driver).collect();
    let mut evidence = Evidence::Driver;
    // The extern step holds ssh sessions, which Slurm gave no variables.
    if chosen.is_empty() && !drivers.list_all && step.name != "extern" {
        let working = groups
            .iter()
            .filter(|it| !it.is_launcher && !it.members[0].is_ours);
        chosen = working
            .map(|it| (main_process(files, it), it.gpus.clone()))
            .collect();
        evidence = Evidence::Variables;
    }
    chosen.sort_by_key(|(member, _)| (member.started, member.pid));

    let cpusets = step.cgroup.as_ref().map(|path| {
        let name = if path.unified {
            "cpuset.cpus.effective"
        } else {
            "cpuset.cpus"
        };
        let cpuset = |directory: &Path| {
            let text = files
                .text(directory.join(name).to_str()?.trim_start_matches('/'))
                .ok()?;
            text.parse::<CpuSet>().ok().filter(|it| !it.is_empty())
        };
        let cgroup = path.cgroup(None);
        Cpusets {
            job: cpuset(cgroup.job()),
            step: cpuset(&cgroup.tasks()),
        }
    });
    let cpusets = cpusets.unwrap_or_default();
    let was_placed = step.variable("GPU_AFFINITY_SET").is_some();
    let policy = step
        .variable(POLICY_VARIABLE)
        .and_then(|it| serde_json::from_str(it).ok());
    let was_watched = |member: &Member| member.env.contains_key(WATCHED_VARIABLE);
    let cpuset = cpusets.step.clone().unwrap_or_else(|| node.cpus());
    // Parents are older than their children, and so come first.
    let mut row_of: BTreeMap<Pid, Pid> = chosen.iter().map(|(it, _)| (it.pid, it.pid)).collect();
    for member in &step.members {
        if let Some(&row) = row_of.get(&member.parent) {
            row_of.entry(member.pid).or_insert(row);
        }
    }
    let row = |(member, gpus): (&Member, _)| Row {
        family: row_of
            .iter()
            .filter(|it| *it.1 == member.pid)
            .map(|it| *it.0)
            .collect(),
        load: None,
        ran_local: None,
        main_mask: None,
        obstacle: None,
        nics: ports(&member.env),
        env: member.env.clone(),
        policy: policy.clone(),
        facts: step
            .variable(FACTS_VARIABLE)
            .and_then(|it| serde_json::from_str(it).ok()),
        lacks_watcher: was_watched(member) && policy.is_none(),
        ran_on: CpuSet::default(),
        step: step.name.clone(),
        pid: member.pid,
        command: member.name.clone(),
        gpus,
        evidence,
        cpus: residence::cpus(files, member.pid, &cpuset),
        local_memory: None,
        is_worker: group_of.get(&member.pid).is_none_or(|it| it.is_worker),
        was_placed,
        cpusets: cpusets.clone(),
    };
    chosen
        .into_iter()
        .map(row)
        .filter(|row| !row.cpus.is_empty())
        .collect()
}

/// The network ports that UCX is restricted to, or else those that the plugin chose.
fn ports(env: &Env) -> Vec<String> {
    let named = env.get("UCX_NET_DEVICES").or(env.get("GPU_AFFINITY_NICS"));
    named
        .iter()
        .flat_map(|it| it.split_terminator(','))
        .map(Into::into)
        .collect()
}

/// The program that a group's shells and wrappers exist to run: its largest process that is no shell.
fn main_process<'a>(files: &Directory, group: &Group<'a>) -> &'a Member {
    // A script's process is named after the script, but its program is the shell.
    let is_shell = |member: &Member| {
        let program = program(files, member.pid).unwrap_or_default();
        program
            .rsplit('/')
            .next()
            .is_some_and(|name| SHELLS.contains(&name))
    };
    let programs = group
        .members
        .iter()
        .filter(|it| !it.is_ours && !is_shell(it));
    let largest = programs
        .min_by_key(|member| Reverse(status::<u64>(files, member.pid, member.pid, "VmRSS")));
    largest.unwrap_or(&group.members[0])
}

/// Fills in each row's `local_memory`. Files whose reading may call a GPU driver are read through `machine`.
pub fn add_memory(files: &Directory, machine: &dyn Files, node: &Node, jobs: &mut [UnjudgedJob]) {
    let is_located = |row: &&mut Row| {
        !row.gpus.is_empty()
            && row
                .gpus
                .iter()
                .all(|&gpu| !node.gpu(gpu).pci.numa.is_empty())
    };
    let rows: Vec<&mut Row> = jobs
        .iter_mut()
        .flat_map(|job| &mut job.rows)
        .filter(is_located)
        .collect();
    let memory = read_each(
        files,
        rows.iter().map(|row| row.pid).collect(),
        Memory::read,
    );
    for row in rows {
        let near = row
            .gpus
            .iter()
            .flat_map(|&gpu| residence::near_memory(machine, node, node.gpu(gpu)));
        row.local_memory = memory
            .get(&row.pid)
            .and_then(|it| it.share_on(&near.collect::<Vec<_>>()));
    }
}

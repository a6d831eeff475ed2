//! Finds the running steps and their processes in `/proc`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::iter::successors;
use std::time::Duration;

use gpu_affinity_core::script::OPENMP_VARIABLES;
use gpu_affinity_core::slurm::cgroup::StepPath;
use gpu_affinity_core::sys::{Directory, Env, Files, Pid, Process, deadline, process};
use gpu_affinity_core::worker::WATCHER_FILE;
use gpu_affinity_core::worker::variables::GpusFromEnv;

const STEPD: &str = "slurmstepd";
/// The most ancestors that are followed. No real tree of processes is deeper, but parents that are read at
/// different moments could form a cycle.
const DEPTH: usize = 256;

/// One process of a step.
#[derive(Debug, Clone, Default)]
pub struct Member {
    pub pid: Pid,
    pub parent: Pid,
    pub name: String,
    pub uid: u32,
    pub started: u64,
    /// Whether slurmstepd is its parent, as far as can be seen.
    pub is_task: bool,
    /// Whether it is not part of the user's work: the watcher, this program, or an ancestor of this program.
    pub is_ours: bool,
    /// Slurm's variables, ours, and those that select GPUs. Empty if they cannot be read.
    pub env: Env,
}

/// A running step, with its processes on this node.
#[derive(Debug, Clone, Default)]
pub struct Step {
    pub job: u32,
    pub name: String,
    pub cgroup: Option<StepPath>,
    /// The oldest first.
    pub members: Vec<Member>,
}

impl Step {
    /// A variable's value in the oldest process that has the variable.
    pub fn variable(&self, name: &str) -> Option<&String> {
        self.members.iter().find_map(|member| member.env.get(name))
    }
}

/// How a process is known to be in a step.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum StepKey {
    Cgroup(StepPath),
    /// Where Slurm makes no cgroups: the process is a descendant of this slurmstepd.
    Below(Pid),
}

/// The steps, by job and age. With a `viewer`, only that user's processes are looked at.
pub fn steps(files: &Directory, viewer: Option<u32>) -> Vec<Step> {
    let names = files.list("proc").unwrap_or_default();
    let pids = names.iter().filter_map(|name| name.parse::<Pid>().ok());
    let all: BTreeMap<Pid, Process> = pids
        .filter_map(|pid| Some((pid, Process::read(files, pid)?)))
        .filter(|(_, process)| !process.has_ended)
        .collect();
    let ancestors = |pid| successors(Some(pid), |pid| Some(all.get(pid)?.parent)).take(DEPTH);
    let cgroup = |pid: Pid| StepPath::parse(&files.text(&format!("proc/{pid}/cgroup")).ok()?);
    let uid = |pid| process::status::<u32>(files, pid, pid, "Uid");

    // Any user can give a process slurmstepd's name, so the process must also be root's.
    let is_stepd = |it: &&Process| it.name == STEPD && uid(it.pid) == Some(0);
    let stepds = all.values().filter(is_stepd).map(|it| it.pid).collect();
    let titles = read_each(files, stepds, |files, pid| {
        titled(process::arguments(files, pid).first()?)
    });
    let job_ids: BTreeMap<String, u32> = (titles.iter())
        .filter_map(|(&pid, &(job, _))| Some((cgroup(pid)?.job, job)))
        .collect();

    let own = files
        .link("proc/self")
        .ok()
        .and_then(|pid| pid.parse().ok());
    let own_lineage: BTreeSet<Pid> = own.into_iter().flat_map(ancestors).collect();
    let mut members_by_step: BTreeMap<StepKey, Vec<Member>> = BTreeMap::new();
    for process in all.values().filter(|it| !titles.contains_key(&it.pid)) {
        let stepd = || ancestors(process.pid).find(|pid| titles.contains_key(pid));
        let key = cgroup(process.pid)
            .map(StepKey::Cgroup)
            .or_else(|| stepd().map(StepKey::Below));
        let Some(key) = key else { continue };
        let Some(uid) = uid(process.pid).filter(|&uid| viewer.is_none_or(|it| it == uid)) else {
            continue;
        };
        members_by_step.entry(key).or_default().push(Member {
            pid: process.pid,
            parent: process.parent,
            name: process.name.clone(),
            uid,
            started: process.started,
            // `hidepid` hides slurmstepd from a user.
            is_task: titles.contains_key(&process.parent)
                || process.parent > 1 && !all.contains_key(&process.parent),
            // The kernel cuts a process's name to 15 bytes.
            is_ours: [&WATCHER_FILE[..15], "gpu-affinity"].contains(&&*process.name)
                || own_lineage.contains(&process.pid),
            env: Env::new(),
        });
    }

    let pids = members_by_step
        .values()
        .flatten()
        .map(|member| member.pid)
        .collect();
    let mut variables = read_each(files, pids, |files, pid| {
        process::variables(files, pid, is_wanted).ok()
    });
    let step = |(key, mut members): (StepKey, Vec<Member>)| {
        members.sort_by_key(|member| (member.started, member.pid));
        for member in &mut members {
            member.env = variables.remove(&member.pid).unwrap_or_default();
        }
        let mut step = Step {
            members,
            ..Step::default()
        };
        match key {
            StepKey::Below(stepd) => (step.job, step.name) = titles[&stepd].clone(),
            StepKey::Cgroup(cgroup) => {
                let by_variable = || step.variable("SLURM_JOB_ID")?.parse().ok();
                let by_stepd = job_ids.get(&cgroup.job).copied();
                step.job = cgroup.job_id().or(by_stepd).or_else(by_variable)?;
                step.name = cgroup.step.clone();
                step.cgroup = Some(cgroup);
            }
        }
        Some(step)
    };
    let mut steps: Vec<Step> = members_by_step.into_iter().filter_map(step).collect();
    steps.sort_by_key(|step| (step.job, step.members[0].started));
    steps
}

/// Calls `read` for each process, with a timeout. Use it for reads that wait for a process's memory lock, since a
/// process that is stuck in a driver never releases that lock.
pub fn read_each<T: serde::Serialize + serde::de::DeserializeOwned + Clone>(
    files: &Directory,
    pids: Vec<Pid>,
    read: fn(&Directory, Pid) -> Option<T>,
) -> BTreeMap<Pid, T> {
    let read = |&pid: &Pid| read(files, pid).ok_or(io::ErrorKind::NotFound.into());
    let answers = deadline::read_each(&pids, Duration::from_secs(10), read);
    let found = pids.into_iter().zip(answers);
    found
        .filter_map(|(pid, it)| Some((pid, it.ok()?)))
        .collect()
}

fn is_wanted(name: &str) -> bool {
    name == "UCX_NET_DEVICES"
        || OPENMP_VARIABLES.contains(&name)
        || name.starts_with("SLURM")
        || name.starts_with("GPU_AFFINITY_")
        || GpusFromEnv::reads(name)
}

/// The job and step in a title such as `slurmstepd: [7.0]` or `slurmstepd: [7.extern stepmgr]`.
fn titled(title: &str) -> Option<(u32, String)> {
    let (job, rest) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    Some((job.parse().ok()?, rest.split([']', ' ']).next()?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_names_its_step() {
        assert_eq!(titled("slurmstepd: [7.0]"), Some((7, "0".into())));
        assert_eq!(
            titled("slurmstepd: [7.extern stepmgr]"),
            Some((7, "extern".into()))
        );
        assert_eq!(titled("slurmstepd: [7:namespace]"), None);
    }
}

//! The cpuset cgroups that Slurm makes for a job and its steps, on cgroup v1 and v2.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::sys::{CpuSet, Directory, Files};

/// The cgroup of the step that this process is in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StepCgroup {
    /// Its `step_N` directory.
    pub directory: PathBuf,
    /// Whether this is cgroup v2.
    pub unified: bool,
}

/// A process's place in a step's cgroups, as a line of `/proc/PID/cgroup` gives it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepPath {
    /// The job's cgroup, from the root of the hierarchy.
    pub job: String,
    /// `0`, `batch`, `interactive` or `extern`.
    pub step: String,
    /// Whether this is cgroup v2.
    pub unified: bool,
}

impl StepPath {
    /// Reads `/proc/PID/cgroup`. On v1 any controller will do, since a site may use only some.
    pub fn parse(membership: &str) -> Option<Self> {
        membership.lines().find_map(Self::of_line)
    }

    fn of_line(line: &str) -> Option<Self> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        // The first `step_` counts, since a job may make cgroups of any name below its own.
        let (job, rest) = path.split_once("/step_")?;
        let found = Self {
            job: job.into(),
            step: rest.split('/').next()?.into(),
            unified: controllers.is_empty(),
        };
        // From 26.05, a job's cgroup is named by its SLUID: `s` and 13 letters or digits.
        let name = job.rsplit('/').next()?;
        let is_sluid = name.len() == 14
            && name.starts_with('s')
            && name.bytes().all(|it| it.is_ascii_alphanumeric());
        // Under systemd's user manager, too, a user may make cgroups of any name.
        if (found.job_id().is_some() || is_sluid) && !job.contains("/user@") {
            Some(found)
        } else {
            None
        }
    }

    /// The job's id, if the cgroup is named by it.
    pub fn job_id(&self) -> Option<u32> {
        self.job.rsplit_once("/job_")?.1.parse().ok()
    }

    /// The step's cpuset cgroup. `mount` is where its hierarchy is mounted, and `None` means the usual place.
    pub fn cgroup(&self, mount: Option<&str>) -> StepCgroup {
        let usual = if self.unified {
            "/sys/fs/cgroup"
        } else {
            "/sys/fs/cgroup/cpuset"
        };
        StepCgroup {
            directory: format!("{}{}/step_{}", mount.unwrap_or(usual), self.job, self.step).into(),
            unified: self.unified,
        }
    }
}

impl StepCgroup {
    /// The step's cgroup, if Slurm has put this process in one that can have a cpuset.
    pub fn own() -> Option<Self> {
        let read = |path| Directory::live().text(path).ok();
        let path = with_cpuset(&read("proc/self/cgroup")?)?;
        let usual = path.cgroup(None);
        if usual.directory.is_dir() {
            return Some(usual);
        }
        // Reading the mount table is slow on a node with thousands of mounts, so it comes last.
        let mounts = read("proc/self/mounts")?;
        let mount = mount_point(&mounts, path.unified)?;
        Some(path.cgroup(Some(mount)))
    }

    /// The job's directory, which holds the directories of its steps.
    pub fn job(&self) -> &Path {
        self.directory.parent().unwrap_or(&self.directory)
    }

    /// The directory whose cpuset confines the tasks. On v2, slurmstepd itself is outside it, in a sibling.
    pub fn tasks(&self) -> PathBuf {
        if self.unified {
            self.directory.join("user")
        } else {
            self.directory.clone()
        }
    }

    /// The step's cpuset, if Slurm set one.
    pub fn cpus(&self) -> Option<CpuSet> {
        usable_cpus(&self.tasks())
    }

    /// The job's other srun steps on this node, each with its id.
    pub fn srun_siblings(&self) -> io::Result<Vec<(u32, Self)>> {
        let mut steps = Vec::new();
        for entry in fs::read_dir(self.job())? {
            let name = entry?.file_name();
            // A part of a heterogeneous step is `step_3+1`.
            let id = (name.to_str())
                .and_then(|name| name.strip_prefix("step_")?.split('+').next()?.parse().ok());
            if let Some(id) = id
                && self.directory.file_name() != Some(&name)
            {
                let directory = self.job().join(name);
                steps.push((id, Self { directory, ..*self }));
            }
        }
        Ok(steps)
    }

    /// Whether the job has a batch or interactive step on this node.
    pub fn job_has_script(&self) -> bool {
        ["step_batch", "step_interactive"]
            .iter()
            .any(|name| self.job().join(name).exists())
    }

    /// Whether any of the step's tasks is alive, since the cgroup can outlive them. On v1 the step's slurmstepd is
    /// in the same cgroup, and counts as a task unless its process id is given. In doubt, the answer is yes.
    pub fn has_tasks(&self, slurmstepd: Option<u32>) -> bool {
        let found = if self.unified {
            fs::read_to_string(self.tasks().join("cgroup.events"))
                .map(|events| !events.contains("populated 0"))
        } else {
            has_process(&self.directory, slurmstepd)
        };
        found.unwrap_or_else(|error| !is_gone(&error))
    }
}

/// The step's path in the hierarchy that has cpusets: v1's `cpuset` hierarchy, or else v2's only one.
fn with_cpuset(membership: &str) -> Option<StepPath> {
    let line_of = |name| {
        let has = |line: &&str| {
            let controllers = line.split(':').nth(1);
            controllers.is_some_and(|all| all.split(',').any(|it| it == name))
        };
        membership.lines().find(has)
    };
    StepPath::of_line(line_of("cpuset").or(line_of(""))?)
}

/// Whether this cgroup or any below it has a process other than `besides`.
fn has_process(directory: &Path, besides: Option<u32>) -> io::Result<bool> {
    let members = fs::read_to_string(directory.join("cgroup.procs"))?;
    if members.lines().any(|pid| pid.parse().ok() != besides) {
        return Ok(true);
    }
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir()
            && has_process(&entry.path(), besides).unwrap_or_else(|error| !is_gone(&error))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A cgroup that is removed while one of its files is open answers `ENODEV`.
fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
}

/// The CPUs written to a cgroup's cpuset. Empty if it only inherits.
pub fn read_cpus(directory: &Path) -> io::Result<CpuSet> {
    read_list(&directory.join("cpuset.cpus"))
}

/// The CPUs that a cgroup's cpuset really gives, if it has one of its own. In a pod they can be fewer
/// than Slurm wrote. Only cgroup v2 allows that.
pub fn usable_cpus(directory: &Path) -> Option<CpuSet> {
    let written = read_cpus(directory).ok().filter(|cpus| !cpus.is_empty())?;
    Some(read_list(&directory.join("cpuset.cpus.effective")).unwrap_or(written))
}

/// The CPUs that any job on this node could run on: those of its pod, or else all that are online.
pub fn node_cpus() -> Option<CpuSet> {
    let of_pod = || {
        let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = membership.lines().find_map(|it| it.strip_prefix("0::"))?;
        let start = match StepCgroup::own() {
            Some(step) if step.unified => step.job().parent()?.to_owned(),
            _ => PathBuf::from(format!("/sys/fs/cgroup{own}")),
        };
        let mut above = start.ancestors();
        above.find_map(|it| read_list(&it.join("cpuset.cpus.effective")).ok())
    };
    of_pod().or_else(|| read_list(Path::new("/sys/devices/system/cpu/online")).ok())
}

fn read_list(file: &Path) -> io::Result<CpuSet> {
    fs::read_to_string(file)?.parse().map_err(io::Error::other)
}

fn mount_point(mounts: &str, unified: bool) -> Option<&str> {
    mounts
        .lines()
        .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "cgroup2", ..] if unified => Some(path),
            [_, path, "cgroup", options, ..]
                if !unified && options.split(',').any(|name| name == "cpuset") =>
            {
                Some(path)
            }
            _ => None,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slurms_cgroups_name_a_step() {
        let scope = |rest| format!("0::/system.slice/slurmstepd.scope/{rest}");
        let v1 = "4:cpuset:/\n3:freezer:/slurm/uid_5/job_7/step_2\n0::/system.slice/slurmd.service";
        for (text, expected) in [
            (scope("job_7/step_0/user/task_1"), Some((Some(7), "0"))),
            (
                scope("job_7/step_0/user/task_1/job_8/step_9"),
                Some((Some(7), "0")),
            ),
            (
                scope("sBTHMAPXWW7X00/step_batch/user/task_0"),
                Some((None, "batch")),
            ),
            (v1.into(), Some((Some(7), "2"))),
            (
                "0::/user.slice/user-5.slice/user@5.service/job_7/step_0".into(),
                None,
            ),
            (scope("system"), None),
            ("0::/builds/step_1".into(), None),
        ] {
            let found = StepPath::parse(&text);
            let found = found.as_ref().map(|it| (it.job_id(), it.step.as_str()));
            assert_eq!(found, expected, "{text}");
        }
    }

    const MOUNTS: &str =
        "cgroup2 /cg/unified cgroup2 rw 0 0\ncgroup /cg/cpuset cgroup rw,cpuset 0 0\n";

    fn tasks(membership: &str) -> Option<PathBuf> {
        let path = with_cpuset(membership)?;
        Some(path.cgroup(mount_point(MOUNTS, path.unified)).tasks())
    }

    #[test]
    fn the_step_is_found_on_both_versions_and_nowhere_else() {
        let v2 = "0::/system.slice/slurmstepd.scope/job_7/step_0/slurm\n";
        assert_eq!(
            tasks(v2),
            Some("/cg/unified/system.slice/slurmstepd.scope/job_7/step_0/user".into())
        );
        let hybrid = "3:cpuset:/slurm/uid_5/job_7/step_2/task_1\n0::/system.slice/slurmd.service\n";
        assert_eq!(
            tasks(hybrid),
            Some("/cg/cpuset/slurm/uid_5/job_7/step_2".into())
        );
        assert_eq!(tasks("3:cpuset:/\n0::/job_7/step_0\n"), None);
    }
}

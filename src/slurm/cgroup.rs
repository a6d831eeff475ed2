//! The cpuset cgroups that Slurm makes for a job and its steps, on cgroup v1 and v2.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::cpuset::CpuSet;

/// The cgroup of the step that this process is in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StepCgroup {
    /// Its `step_N` directory.
    pub directory: PathBuf,
    /// Whether this is cgroup v2.
    pub unified: bool,
}

impl StepCgroup {
    /// The step's cgroup, if Slurm has put this process in one that can have a cpuset.
    pub fn own() -> Option<Self> {
        let read = |path| {
            fs::read(path)
                .ok()
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        };
        let membership = read("/proc/self/cgroup")?;
        // Reading the mount table is slow on a node with thousands of mounts, so it comes last.
        let usual = Self::locate(&membership, |unified| {
            Some(
                if unified {
                    "/sys/fs/cgroup"
                } else {
                    "/sys/fs/cgroup/cpuset"
                }
                .into(),
            )
        })?;
        match usual.directory.is_dir() {
            true => Some(usual),
            false => Self::locate(&membership, |unified| {
                mount_point(&read("/proc/self/mounts")?, unified)
            }),
        }
    }

    fn locate(membership: &str, mount: impl Fn(bool) -> Option<PathBuf>) -> Option<Self> {
        let lines = || {
            membership
                .lines()
                .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        };
        let v1 =
            lines().find(|(controllers, _)| controllers.split(',').any(|name| name == "cpuset"));
        let (controllers, path) =
            v1.or_else(|| lines().find(|(controllers, _)| controllers.is_empty()))?;
        let named = |path: &&Path| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"step_"))
        };
        let step = Path::new(path).ancestors().filter(named).last()?;
        let unified = controllers.is_empty();
        Some(Self {
            directory: mount(unified)?.join(step.strip_prefix("/").ok()?),
            unified,
        })
    }

    /// The job's directory, which holds its steps'.
    pub fn job(&self) -> &Path {
        self.directory.parent().unwrap_or(&self.directory)
    }

    /// The directory whose cpuset confines the tasks. On v2 slurmstepd itself stays beside it.
    pub fn tasks(&self) -> PathBuf {
        if self.unified {
            self.directory.join("user")
        } else {
            self.directory.clone()
        }
    }

    /// The step's cpuset, if Slurm set one.
    pub fn cpus(&self) -> Option<CpuSet> {
        read_cpus(&self.tasks())
            .ok()
            .filter(|cpus| !cpus.is_empty())
    }

    /// The job's other srun steps on this node, each with its id.
    pub fn srun_siblings(&self) -> io::Result<Vec<(u32, Self)>> {
        let mut steps = Vec::new();
        for entry in fs::read_dir(self.job())? {
            let name = entry?.file_name();
            // A part of a heterogeneous step is `step_3+1`.
            let id = (name.to_str())
                .and_then(|name| name.strip_prefix("step_")?.split('+').next()?.parse().ok());
            if let Some(id) = id.filter(|_| self.directory.file_name() != Some(&name)) {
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

    /// Whether any of the step's tasks is alive, since the cgroup can outlive them. On v1 its
    /// slurmstepd is among them, and counts unless its process id is given. In doubt, yes.
    pub fn has_tasks(&self, slurmstepd: Option<u32>) -> bool {
        let found = match self.unified {
            true => fs::read_to_string(self.tasks().join("cgroup.events"))
                .map(|events| !events.contains("populated 0")),
            false => has_process(&self.directory, slurmstepd),
        };
        found.unwrap_or_else(|error| !is_gone(&error))
    }
}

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
    fs::read_to_string(directory.join("cpuset.cpus"))?
        .parse()
        .map_err(io::Error::other)
}

fn mount_point(mounts: &str, unified: bool) -> Option<PathBuf> {
    mounts
        .lines()
        .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "cgroup2", ..] if unified => Some(path.into()),
            [_, path, "cgroup", options, ..]
                if !unified && options.split(',').any(|name| name == "cpuset") =>
            {
                Some(path.into())
            }
            _ => None,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str =
        "cgroup2 /cg/unified cgroup2 rw 0 0\ncgroup /cg/cpuset cgroup rw,cpuset 0 0\n";

    fn tasks(membership: &str) -> Option<PathBuf> {
        StepCgroup::locate(membership, |unified| mount_point(MOUNTS, unified))
            .map(|step| step.tasks())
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

//! Which step a process belongs to, by its cgroup or by its slurmstepd's title.

/// The cgroup of a step.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cgroup {
    /// The job's cgroup, from the root of the hierarchy.
    pub job_path: String,
    /// `0`, `batch`, `interactive` or `extern`.
    pub step: String,
    pub unified: bool,
}

impl Cgroup {
    /// Reads `/proc/PID/cgroup`. On v1 any controller will do, since a site may use only some.
    pub fn parse(membership: &str) -> Option<Self> {
        let lines = membership
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let mut found =
            lines.filter_map(|(controllers, path)| Self::of(path, controllers.is_empty()));
        found.next()
    }

    fn of(path: &str, unified: bool) -> Option<Self> {
        // The first, since a job may make cgroups of any name below its own.
        let (job_path, rest) = path.split_once("/step_")?;
        let cgroup = Self {
            job_path: job_path.into(),
            step: rest.split('/').next()?.into(),
            unified,
        };
        // From 26.05, a job's cgroup is named by its SLUID: `s` and 13 letters or digits.
        let name = job_path.rsplit('/').next()?;
        let is_sluid = name.len() == 14
            && name.starts_with('s')
            && name.bytes().all(|it| it.is_ascii_alphanumeric());
        // Under systemd's user manager, too, a user may make cgroups of any name.
        let is_users = job_path.contains("/user@");
        ((cgroup.job_id().is_some() || is_sluid) && !is_users).then_some(cgroup)
    }

    /// The job's id, if the cgroup is named by it.
    pub fn job_id(&self) -> Option<u32> {
        self.job_path.rsplit_once("/job_")?.1.parse().ok()
    }

    /// The files that hold the job's CPUs, and the step's.
    pub fn cpuset_files(&self) -> [String; 2] {
        let (job, step) = (&self.job_path, &self.step);
        match self.unified {
            true => ["", &format!("/step_{step}/user")]
                .map(|below| format!("sys/fs/cgroup{job}{below}/cpuset.cpus.effective")),
            false => ["", &format!("/step_{step}")]
                .map(|below| format!("sys/fs/cgroup/cpuset{job}{below}/cpuset.cpus")),
        }
    }
}

/// The job and step in a title such as `slurmstepd: [7.0]` or `slurmstepd: [7.extern stepmgr]`.
pub fn titled(title: &str) -> Option<(u32, String)> {
    let (job, rest) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    Some((job.parse().ok()?, rest.split([']', ' ']).next()?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slurms_cgroups_name_a_step() {
        let cases = [
            (
                "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_1",
                Some((Some(7), "0")),
            ),
            (
                "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_1/job_8/step_9",
                Some((Some(7), "0")),
            ),
            (
                "0::/system.slice/slurmstepd.scope/sBTHMAPXWW7X00/step_batch/user/task_0",
                Some((None, "batch")),
            ),
            (
                "4:cpuset:/\n3:freezer:/slurm/uid_5/job_7/step_2\n0::/system.slice/slurmd.service",
                Some((Some(7), "2")),
            ),
            (
                "0::/user.slice/user-5.slice/user@5.service/job_7/step_0",
                None,
            ),
            ("0::/system.slice/slurmstepd.scope/system", None),
            ("0::/builds/step_1", None),
        ];
        for (text, expected) in cases {
            let found = Cgroup::parse(text);
            let found = found.as_ref().map(|it| (it.job_id(), it.step.as_str()));
            assert_eq!(found, expected, "{text}");
        }
    }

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

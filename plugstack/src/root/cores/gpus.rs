//! Which GPUs a step can open. On cgroup v2 slurmstepd is outside the step's device rules, and sees
//! all of the job's. Slurm's variables do not tell, so a child enters the tasks' cgroup and looks.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::sys::child::answer_in_time;
use rustix::fs::{Access, access};

const WAIT: Duration = Duration::from_secs(2);

/// The job's GPUs that a process under the cgroup `tasks` can open. `count` is the number of GPU
/// device files that Slurm has given the step.
pub fn of_step(
    node: &Node,
    job: &[GpuIndex],
    count: usize,
    tasks: &Path,
) -> io::Result<Vec<GpuIndex>> {
    let file_of = |&gpu: &GpuIndex| node.gpu(gpu).device_file();
    let mut files: Vec<String> = job.iter().filter_map(file_of).collect();
    files.dedup();
    if files.len() <= count {
        return Ok(job.to_vec());
    }
    // `task_special` has the device rules of the whole step, so it is tried first: its name sorts last.
    // Any other cgroup may allow only one task's GPUs.
    let mut cgroups: Vec<_> = fs::read_dir(tasks)?
        .filter_map(|entry| Some(entry.ok()?.path().join("cgroup.procs")))
        .filter(|members| members.exists())
        .collect();
    cgroups.sort_by(|a, b| b.cmp(a));
    let open: Vec<String> = answer_in_time(WAIT, || {
        let mut open = Vec::new();
        let mut closed = files.clone();
        for members in cgroups.iter().take(files.len() * 16) {
            if open.len() < count && fs::write(members, "0").is_ok() {
                // The device cgroup answers this call, and no driver is asked.
                open.extend(closed.extract_if(.., |file| {
                    access(&*file, Access::READ_OK | Access::WRITE_OK).is_ok()
                }));
            }
        }
        open
    })?;
    let is_open = |gpu: &GpuIndex| file_of(gpu).is_some_and(|file| open.contains(&file));
    Ok(job.iter().copied().filter(is_open).collect())
}

//! Which GPUs a step can open. On cgroup v2 slurmstepd is outside the step's device rules, and sees
//! all of the job's. Slurm's variables do not tell, so a child enters the tasks' cgroup and looks.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use gpu_affinity_core::node::{GpuIndex, Node};

use super::sys;

const WAIT: Duration = Duration::from_secs(2);

/// Those of the job's GPUs that a process under the cgroup `tasks` can open. Slurm has given the
/// step `count` device files.
pub fn of_step(
    node: &Node,
    job: &[GpuIndex],
    count: usize,
    tasks: &Path,
) -> io::Result<Vec<GpuIndex>> {
    let file_of = |&gpu: &GpuIndex| CString::new(node.gpu(gpu).device_file()?).ok();
    let mut files: Vec<CString> = job.iter().filter_map(file_of).collect();
    files.dedup();
    if files.len() <= count {
        return Ok(job.to_vec());
    }
    // `task_special` sorts last, and has the step's rules. Each other may have one task's only.
    let mut cgroups: Vec<_> = fs::read_dir(tasks)?
        .filter_map(|entry| Some(entry.ok()?.path().join("cgroup.procs")))
        .filter(|members| members.exists())
        .collect();
    cgroups.sort_by(|a, b| b.cmp(a));
    let cgroups: Vec<File> = cgroups
        .iter()
        .take(files.len() * 16)
        .map(|members| File::options().write(true).open(members))
        .collect::<io::Result<_>>()?;

    let (mut ours, mut theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(WAIT))?;
    let mut opens = vec![0u8; files.len()];
    let child = sys::in_child(|| {
        for mut members in &cgroups {
            if opens.iter().filter(|&&opens| opens == 1).count() < count
                && members.write(b"0").is_ok()
            {
                let each = opens.iter_mut().zip(&files);
                each.for_each(|(opens, file)| *opens |= u8::from(sys::may_open(file)));
            }
        }
        let _ = theirs.write_all(&opens);
    })?;
    drop(theirs);
    let answer = ours.read_exact(&mut opens);
    sys::reap(child, answer.is_ok());
    answer?;
    let is_open = |file: CString| {
        files
            .iter()
            .zip(&opens)
            .any(|(f, &opens)| *f == file && opens == 1)
    };
    let of_step = job.iter().filter(|gpu| file_of(gpu).is_some_and(is_open));
    Ok(of_step.copied().collect())
}

//! Ends the watcher with the step's tasks, and logs what it has counted.
//!
//! Slurm's next act is to kill what is left in the step, and to sleep for a second if anything has
//! not gone at once. The watcher ends by itself, but on a busy node it may not have had a turn yet.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use gpu_affinity_core::place::report::{COUNTS_BYTES, StepEnd, WatcherProcess, WatcherState};
use gpu_affinity_core::slurm::cgroup::StepCgroup;
use gpu_affinity_core::sys::host;
use gpu_affinity_core::sys::{Directory, Pid, process};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Signal, pidfd_send_signal};
use slurm_spank::SpankHandle;

use crate::launch::{Launch, REFUSED};
use crate::slurm;

/// How long root waits for a killed watcher to leave the step's cgroup.
const LIMIT: Duration = Duration::from_millis(200);

/// A file for the watcher's numbers. Nobody can change its size.
pub fn counts_file() -> io::Result<File> {
    let file = File::from(memfd_create(
        "tally",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(COUNTS_BYTES as u64)?;
    fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Ends the step's watcher, if it was to have one, and writes the step's closing line.
pub fn end(launch: &Launch, spank: &SpankHandle) {
    let Some(file) = &launch.counts else {
        return;
    };
    let cgroup = StepCgroup::own().map(|step| step.tasks());
    let found = Some(end_watcher(cgroup.as_deref(), &launch.watcher.path, file));
    let mut bytes = [0; COUNTS_BYTES];
    let _ = file.read_at(&mut bytes, 0);
    let ending = StepEnd::judge(&bytes, found, host::monotonic_time());
    let was_refused = spank
        .task_exit_status()
        .is_ok_and(|status| status == REFUSED << 8);
    if ending.watcher == WatcherState::Missing && was_refused {
        return;
    }
    // Where Slurm knows of no GPU, only the steps that used one are logged.
    if !launch.step.has_gpus() && ending.counts.is_none_or(|counts| counts.workers == 0) {
        return;
    }
    let user = spank.getenv_lossy("SLURM_JOB_USER").ok().flatten();
    let host = host::name();
    slurm::log_step(&ending.line(
        &launch.step,
        launch.settings.mode,
        &user.unwrap_or_default(),
        &host,
        super::job::usage(launch, spank),
    ));
    if launch.settings.verbose {
        for sentence in ending.sentences() {
            slurm::tell_user(&format!("{host}: step {}: {sentence}", launch.step.name()));
        }
    }
    // Under `verbose`, the sentences above have already said what the recap would.
    if launch.settings.recap && !launch.settings.verbose {
        let mode = launch.settings.mode;
        let is_first_node = spank.job_nodeid().is_ok_and(|id| id == 0);
        if let Some(line) =
            ending.recap(&launch.step, mode, launch.started.elapsed(), is_first_node)
        {
            slurm::tell_user(&format!("{host}: {line}"));
        }
    }
}

/// Ends the step's watcher, which is the process that runs this program and writes to this file. It is
/// sought in the step's cgroup, or among all processes where Slurm makes none.
fn end_watcher(cgroup: Option<&Path>, program: &Path, counts: &File) -> WatcherProcess {
    let files = Directory::live();
    let members = || match cgroup {
        Some(cgroup) => process::by_cgroup(cgroup).concat(),
        None => process::all(&files),
    };
    let is_watcher = |pid: &Pid| {
        process::program(&files, *pid).is_some_and(|it| Path::new(&it) == program)
            && writes_to(*pid, counts)
    };
    let found = Vec::from_iter(members().into_iter().filter(is_watcher));
    let is_stopped = |&pid: &Pid| process::status(&files, pid, pid, "State") == Some('T');
    let state = match found.first() {
        None => WatcherProcess::Gone,
        Some(pid) if is_stopped(pid) => WatcherProcess::Stopped,
        Some(_) => WatcherProcess::Running,
    };
    for pid in &found {
        // A pidfd refers to one process even if its pid is reused, so the process is checked again once
        // the pidfd is open. On a kernel without pidfds, root only waits.
        if let Ok(process) = process::open(*pid)
            && is_watcher(pid)
        {
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
    }
    let killed = Instant::now();
    for &pid in &found {
        // The cgroup's members are tested, not `is_watcher`: a process loses its program early in its
        // exit, but leaves the cgroup only at the end.
        while cgroup.is_some() && killed.elapsed() < LIMIT && members().contains(&pid) {
            process::sleep_while_alive(pid, Duration::from_millis(2));
        }
    }
    state
}

/// Whether this file is a process's standard output.
fn writes_to(pid: Pid, counts: &File) -> bool {
    let output = format!("/proc/{pid}/fd/1");
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    // The link is read before it is followed, since any other file could be on a server that does not answer.
    let is_in_memory =
        fs::read_link(&output).is_ok_and(|it| it == Path::new("/memfd:tally (deleted)"));
    is_in_memory
        && fs::metadata(&output)
            .is_ok_and(|its| counts.metadata().ok().map(identity) == Some(identity(its)))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn only_the_watcher_of_this_step_is_killed_with_a_cgroup_or_without() {
        let tree = tempfile::tempdir().unwrap();
        let [real, imposter] = ["real", "imposter"].map(|place| {
            let program = tree.path().join(place).join("gpu-affinity-watcher");
            let mut install = Command::new("install");
            assert!(
                install
                    .args(["-D", "/bin/sleep"])
                    .arg(&program)
                    .status()
                    .unwrap()
                    .success()
            );
            fs::canonicalize(program).unwrap()
        });
        let [own, other_steps] = [(); 2].map(|()| counts_file().unwrap());
        for cgroup in [Some(tree.path()), None] {
            let start = |(program, counts): (_, &File)| {
                Command::new(program)
                    .arg("600")
                    .stdout(counts.try_clone().unwrap())
                    .spawn()
                    .unwrap()
            };
            let mut children = [(&real, &own), (&imposter, &own), (&real, &other_steps)].map(start);
            let members = children.each_ref().map(|it| it.id().to_string()).join("\n");
            fs::write(tree.path().join("cgroup.procs"), members).unwrap();
            assert_eq!(end_watcher(cgroup, &real, &own), WatcherProcess::Running);
            assert!(!children[0].wait().unwrap().success());
            assert_eq!(end_watcher(cgroup, &real, &own), WatcherProcess::Gone);
            for spared in &mut children[1..] {
                assert!(spared.try_wait().unwrap().is_none());
                spared.kill().and_then(|()| spared.wait()).unwrap();
            }
        }
    }
}

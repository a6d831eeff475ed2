//! The child of slurmstepd that appends a step's two lines to the file of `log=`.
//!
//! Only this child touches the file, and nobody waits for it, so a full or hung disk delays no step.
//! It keeps the root directory that slurmstepd began with.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use gpu_affinity_core::config::Arguments;
use gpu_affinity_core::slurm::log_file;
use gpu_affinity_core::sys::child::{self, Child};
use gpu_affinity_core::sys::{host, printable};

use super::machine;
use crate::slurm;

/// The first line comes from a task, which runs as the user. So no more than this is copied.
const MOST_LINES: usize = 2;
const MOST_BYTES: u64 = 4096;

/// slurmstepd's handle on the child.
pub struct Logger {
    path: PathBuf,
    /// Never dropped, because that would kill the child, which may not have written the last line yet.
    child: ManuallyDrop<Child>,
    /// While this is open, a line for a logger that has died raises no SIGPIPE.
    _lines: PipeReader,
}

impl Logger {
    /// Starts the child if the site has set `log=`. From then on it gets [`slurm::log_step`]'s lines.
    pub fn start(arguments: &Arguments) -> Option<Self> {
        // This is slurmstepd's own variable. The job's could be forged.
        let node = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| host::name());
        let path = arguments.log_file(&node)?;
        Self::fork(&path)
            .inspect_err(|error| report(&path, &error.to_string()))
            .ok()
    }

    fn fork(path: &Path) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        let child = Child::fork(&[reader.as_raw_fd()], || copy_lines(&reader, path))?;
        machine::move_out_of_step(&[child.pid()]);
        slurm::copy_step_lines_to(writer);
        Ok(Self {
            path: path.into(),
            child: ManuallyDrop::new(child),
            _lines: reader,
        })
    }

    /// Tells the slurmd log why a line could not be written, if that has happened by now.
    pub fn report_trouble(&mut self) {
        for why in self.child.answers::<String>() {
            report(&self.path, &why);
        }
    }
}

fn report(path: &Path, why: &str) {
    slurm::log(&format!("cannot write {}: {why}", path.display()));
}

/// Runs in the child, and copies lines to the file until the second line or the end of slurmstepd.
fn copy_lines(lines: &PipeReader, path: &Path) {
    let _ = rustix::process::set_parent_process_death_signal(None);
    // On cgroup v1 the child leaves the job's freezer cgroup, which Slurm could otherwise not remove.
    let freezer = "/sys/fs/cgroup/freezer/cgroup.procs";
    if let Ok(mut members) = OpenOptions::new().write(true).open(freezer) {
        let _ = members.write_all(b"0");
    }
    let lines = BufReader::new(lines.take(MOST_BYTES)).lines();
    for line in lines.map_while(Result::ok).take(MOST_LINES) {
        // The file is opened for each line, since it may have been rotated.
        let line = printable(&line) + "\n";
        let written = log_file::open(path).and_then(|mut file| file.write_all(line.as_bytes()));
        if let Err(error) = written {
            child::answer(&error.to_string());
        }
    }
}

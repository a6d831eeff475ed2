//! The lock that a job's steps take in turn to choose their cores, and the mark by which a starting
//! step announces that it has yet to choose.
//!
//! Both are locks on single bytes of one empty file, so no job waits for another and nothing is
//! left to clean up. A lock on the cgroup itself would not do, since the job's user could take it.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use gpu_affinity_core::slurm::{Step, StepType};
use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK};

use crate::sys::lock_byte;

const PATH: &str = "/run/gpu-affinity.lock";
const WAIT: Duration = Duration::from_secs(2);
/// Each job has this many bytes: its lock, and then one for each step.
const BYTES: i64 = 1 << 31;

#[derive(Debug, Clone, thiserror::Error)]
pub enum LockError {
    #[error("{PATH}: {0}")]
    Io(Arc<io::Error>),
    #[error("{PATH}: a user other than root owns it or can open it")]
    Exposed,
    #[error("another step has held the job's lock for {0:?}")]
    Busy(Duration),
}

impl From<io::Error> for LockError {
    fn from(error: io::Error) -> Self {
        Self::Io(error.into())
    }
}

/// A starting step's access to its job's lock. While this value lives, the job's other steps know
/// that the step will move aside for them, so they may take the cores that Slurm has given it.
pub struct JobLock {
    file: Result<File, LockError>,
    /// The job's first byte.
    job: i64,
    step: u32,
    /// The pid of the step's slurmstepd. It is noted early, because under `contain_spank` the later
    /// hook runs in another process.
    pub slurmstepd: u32,
    pub(super) wait: Duration,
}

impl JobLock {
    pub fn announce(step: &Step) -> Self {
        let id = if let StepType::Srun(id) = step.kind {
            id
        } else {
            u32::MAX
        };
        Self::in_file(Path::new(PATH), 0, step.job, id)
    }

    pub(super) fn in_file(path: &Path, owner: u32, job: u32, step: u32) -> Self {
        let job = i64::from(job) * BYTES;
        let open = || {
            let mut options = OpenOptions::new();
            options.read(true).write(true).create(true).mode(0o600);
            let file = options
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(path)?;
            let metadata = file.metadata()?;
            if metadata.uid() != owner || metadata.mode() & 0o077 != 0 {
                return Err(LockError::Exposed);
            }
            lock_byte(&file, F_OFD_SETLK, F_RDLCK, byte_of(job, step))?;
            Ok(file)
        };
        Self {
            file: open(),
            job,
            step,
            slurmstepd: std::process::id(),
            wait: WAIT,
        }
    }

    /// Takes the job's lock, until this is dropped.
    pub(super) fn lock(&self) -> Result<(), LockError> {
        let file = self.file.as_ref().map_err(Clone::clone)?;
        let deadline = Instant::now() + self.wait;
        loop {
            match lock_byte(file, F_OFD_SETLK, F_WRLCK, self.job) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if Instant::now() >= deadline => return Err(LockError::Busy(self.wait)),
                Err(_) => thread::sleep(Duration::from_millis(1)),
                Ok(_) => return Ok(()),
            }
        }
    }

    pub(super) fn unlock(&self) {
        self.clear(self.job);
    }

    fn clear(&self, byte: i64) {
        if let Ok(file) = &self.file {
            // This fails only for a bad descriptor.
            let _ = lock_byte(file, F_OFD_SETLK, F_UNLCK, byte);
        }
    }

    /// Whether this other step of the job has announced itself, and has yet to choose its cores.
    pub(super) fn expects(&self, step: u32) -> bool {
        let test = |file| lock_byte(file, F_OFD_GETLK, F_WRLCK, byte_of(self.job, step)).ok();
        self.file.as_ref().ok().and_then(test) == Some(F_RDLCK)
    }
}

/// Releases both locks. Closing the file would not release them, because the forked tasks hold it
/// open until they run their program.
impl Drop for JobLock {
    fn drop(&mut self) {
        self.clear(byte_of(self.job, self.step));
        self.unlock();
    }
}

/// The offset of a step's mark. `job` is the offset of its job's first byte.
fn byte_of(job: i64, step: u32) -> i64 {
    job + 1 + i64::from(step) % (BYTES - 2)
}

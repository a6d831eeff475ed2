//! Rewriting a step's cpuset, and the record that keeps the job's later steps apart from it.
//!
//! The record is a `trusted.` attribute on the step's cgroup: only root can write it, and it goes
//! when the step does.

use std::ffi::CStr;
use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use gpu_affinity_core::bind;
use gpu_affinity_core::cgroup::StepCgroup;
use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::plan::Swap;

use crate::{slurm, sys};

const RECORD: &CStr = c"trusted.gpu_affinity.swap";
/// Not the cgroup itself, which the job's user can lock.
const LOCK: &str = "/run/gpu-affinity.lock";
const LOCK_WAIT: Duration = Duration::from_secs(2);

/// The job's other steps on this node, held still until this is dropped.
///
/// Slurm makes a step's cgroup before the step gets here. So either a trader sees that cgroup and
/// does not trade, or that step waits for the lock and then sees the record.
pub struct Ledger {
    /// The other steps' records.
    pub swaps: Vec<Swap>,
    /// Whether this is the job's only srun step, and the lock is held.
    pub may_trade: bool,
    /// Whether the job has a batch or interactive step here.
    pub has_script: bool,
    _lock: Option<File>,
}

impl Ledger {
    pub fn open(own: &StepCgroup) -> io::Result<Self> {
        // Without the lock a step may not trade, but must still move aside.
        let lock = lock()
            .inspect_err(|error| slurm::log(&format!("{LOCK}: {error}")))
            .ok();
        let mut ledger = Self {
            swaps: Vec::new(),
            may_trade: lock.is_some(),
            has_script: false,
            _lock: lock,
        };
        for entry in fs::read_dir(own.job())? {
            let path = entry?.path();
            match path
                .file_name()
                .and_then(|name| name.to_str()?.strip_prefix("step_"))
            {
                None | Some("extern") => {}
                Some("batch" | "interactive") => ledger.has_script = true,
                Some(_) if path == own.directory => {}
                // A step that is starting has no process and no cpuset yet, and counts all the same.
                Some(_) => {
                    ledger.may_trade = false;
                    let record = sys::attribute(&path, RECORD).ok();
                    ledger
                        .swaps
                        .extend(record.and_then(|text| text.parse().ok()));
                }
            }
        }
        Ok(ledger)
    }
}

fn lock() -> io::Result<File> {
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(LOCK)?;
    let metadata = file.metadata()?;
    if metadata.uid() != 0 || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other("others than root can open it"));
    }
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        match sys::try_lock(&file) {
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock && Instant::now() < deadline =>
            {
                thread::sleep(Duration::from_millis(1))
            }
            other => return other.map(|()| file),
        }
    }
}

/// Moves the step and its held tasks. On an error they are put back.
pub fn carry_out(
    cgroup: &StepCgroup,
    cpuset: &CpuSet,
    swap: &Swap,
    pids: &[i32],
    masks: &[CpuSet],
) -> io::Result<()> {
    let both = cpuset | &swap.apply(cpuset);
    let move_by = |swap: &Swap| {
        write_cpuset(cgroup, &both, &swap.apply(cpuset))?;
        // The write has erased Slurm's binding of every task.
        let rebind = |(&pid, mask): (&i32, &CpuSet)| match bind::set_cpus(pid, &swap.apply(mask)) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) || mask.is_empty() => Ok(()),
            other => other,
        };
        pids.iter().zip(masks).map(rebind).fold(Ok(()), Result::and)
    };
    sys::set_attribute(&cgroup.directory, RECORD, &swap.to_string())?;
    move_by(swap).or_else(|error| {
        move_by(&Swap::default())?;
        sys::set_attribute(&cgroup.directory, RECORD, "")?;
        Err(error)
    })
}

fn write_cpuset(cgroup: &StepCgroup, wide: &CpuSet, cpus: &CpuSet) -> io::Result<()> {
    let write = |directory: &Path, cpus: &CpuSet| {
        fs::write(directory.join("cpuset.cpus"), cpus.to_string())
    };
    let step = cgroup.tasks();
    if !cgroup.unified {
        // On v1 each task's cgroup has a cpuset of its own, which must stay inside the step's.
        write(&step, wide)?;
        for entry in fs::read_dir(&step)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                write(&entry.path(), cpus)?;
            }
        }
    }
    write(&step, cpus)
}

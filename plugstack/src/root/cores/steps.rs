//! Reading the job's other steps from their cgroups, and writing this step's record and cpuset.
//!
//! A record is a `trusted.` attribute of the step's cgroup: only root can write it, and it is
//! removed with the cgroup.

use std::ffi::CStr;
use std::path::Path;
use std::{fs, io};

use gpu_affinity_core::cores::{CoreRecord, Moves, Sibling};
use gpu_affinity_core::slurm::cgroup::StepCgroup;
use gpu_affinity_core::sys::CpuSet;

use super::lock::JobLock;
use super::{CgroupOps, Error};

pub const RECORD: &CStr = c"trusted.gpu_affinity.cores";
/// A step with this attribute and no record has moved, and is taken to claim its cpuset.
pub const SWAP: &CStr = c"trusted.gpu_affinity.swap";

/// The step's processes, each with the mask that Slurm gave it.
pub type Tasks<'a> = [(i32, &'a CpuSet)];

/// The job's other srun steps that have a live task, except those that have yet to choose their cores.
pub fn siblings(
    cgroups: &dyn CgroupOps,
    own: &StepCgroup,
    lock: &JobLock,
) -> Result<Vec<Sibling>, Error> {
    let mut siblings = Vec::new();
    for (id, step) in own.srun_siblings().map_err(Error::at(own.job()))? {
        // The mark is tested before the record is read, because a step writes its record before it
        // removes its mark.
        let is_expected = lock.expects(id);
        let path = &step.directory;
        // The text of an error does not parse as a record, and so is reported as a damaged record.
        let unreadable = |error: std::io::Error| Some(error.to_string());
        let text = |name| cgroups.attribute(path, name).unwrap_or_else(unreadable);
        let record = text(RECORD);
        let may_have_moved = record.is_none() && text(SWAP).is_some();
        let cpuset = || step.cpus().unwrap_or_default();
        let (sibling, trouble) = Sibling::read(record.as_deref(), may_have_moved, cpuset);
        if (record.is_some() || !is_expected) && step.has_tasks(sibling.slurmstepd()) {
            if let Some(why) = trouble {
                cgroups.log(&format!(
                    "{}: its record cannot be read: {why}",
                    path.display()
                ));
            }
            siblings.push(sibling);
        }
    }
    Ok(siblings)
}

/// Writes the step's record. If that fails, any earlier record is removed, since a step without a
/// record claims its cpuset.
pub fn write_record(
    cgroups: &dyn CgroupOps,
    own: &StepCgroup,
    record: &CoreRecord,
) -> Result<(), Error> {
    let written = cgroups.set_attribute(&own.directory, RECORD, &record.to_string());
    if written.is_err() {
        // This fails too where there was no earlier record.
        let _ = cgroups.remove_attribute(&own.directory, RECORD);
    }
    written.map_err(Error::CoreRecord)
}

/// Moves the step and its held tasks as its record says. On an error they are put back.
pub fn move_step(
    cgroups: &dyn CgroupOps,
    own: &StepCgroup,
    record: &CoreRecord,
    tasks: &Tasks,
) -> Result<(), Error> {
    let CoreRecord { given, moves, .. } = record;
    let both = given | &record.held();
    let move_by = |moves: &Moves| {
        write_cpuset(own, &both, &moves.apply(given)).map_err(Error::at(&own.tasks()))?;
        // The write has erased Slurm's binding of every task.
        let rebind = |&(pid, mask): &(i32, &CpuSet)| match cgroups.bind(pid, &moves.apply(mask)) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) || mask.is_empty() => Ok(()),
            other => other.map_err(|error| Error::Bind(pid, error)),
        };
        // Every task is bound even after an error, and the first error is returned.
        let mut result = Ok(());
        for task in tasks {
            let bound = rebind(task);
            result = result.and(bound);
        }
        result
    };
    if let Err(error) = move_by(moves) {
        move_by(&Moves::default())?;
        return Err(error);
    }
    Ok(())
}

/// Sets the step's cpuset to `cpus`. `both` holds the step's old CPUs and its new ones.
fn write_cpuset(own: &StepCgroup, both: &CpuSet, cpus: &CpuSet) -> io::Result<()> {
    let write = |directory: &Path, cpus: &CpuSet| {
        fs::write(directory.join("cpuset.cpus"), cpus.to_string())
    };
    let step = own.tasks();
    if !own.unified {
        // On v1 each task's cgroup has a cpuset of its own, which must stay inside the step's.
        write(&step, both)?;
        for entry in fs::read_dir(&step)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                write(&entry.path(), cpus)?;
            }
        }
    }
    write(&step, cpus)
}

//! Which of its job's cores a step gets: reads the job's other steps, asks `cores::assign_cores`, and
//! writes the step's record and cpuset. `docs/architecture.md` has the rules.

mod gpus;
mod lock;
mod steps;
#[cfg(test)]
mod tests;

pub use lock::JobLock;

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use gpu_affinity_core::config::{Settings, Site, Tables};
use gpu_affinity_core::cores::{self, CoreAssignment, CoreMap, CoreRecord, GpuStep, NewStep};
use gpu_affinity_core::node::Node;
use gpu_affinity_core::numbering::{self, Masks, VisibleGpus};
use gpu_affinity_core::slurm::StepCpus;
use gpu_affinity_core::slurm::cgroup::StepCgroup;
use gpu_affinity_core::sys::{CpuSet, bind};
use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};
use rustix::io::Errno;

use super::{Root, machine};
use crate::launch::LaunchAction;
use crate::slurm;

/// The most times that a step chooses its cores. It has to choose again when a step without the lock
/// has chosen the same ones.
const ATTEMPTS: u64 = 16;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{}: {}", .0.display(), .1)]
    Cgroup(PathBuf, io::Error),
    #[error("cannot write the step's record: {0}")]
    CoreRecord(io::Error),
    #[error("cannot bind process {0}: {1}")]
    Bind(i32, io::Error),
}

impl Error {
    fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Cgroup(path.into(), error)
    }
}

/// The operations that only root in a slurmstepd can do. They are a trait so that tests can fake them.
trait CgroupOps {
    fn attribute(&self, path: &Path, name: &CStr) -> io::Result<Option<String>>;
    fn set_attribute(&self, path: &Path, name: &CStr, value: &str) -> io::Result<()>;
    fn remove_attribute(&self, path: &Path, name: &CStr) -> io::Result<()>;
    fn bind(&self, pid: i32, cpus: &CpuSet) -> io::Result<()>;
    fn log(&self, message: &str);
    /// Reads the machine, for a step that has to move although it is not placed.
    fn read_machine(&self, step: &mut NewStep) -> Option<Node>;
}

/// Chooses the step's cores and moves the step to them. Called after the last fork, while the tasks
/// are held. Only an srun step has a `lock`.
pub fn assign_cores(root: &Root, lock: Option<JobLock>) -> StepCpus {
    let launch = &root.launch;
    let own = StepCgroup::own();
    let mask = |&pid| bind::cpus_of(pid).unwrap_or_default();
    let given = StepCpus::as_given(root.pids.iter().map(mask).collect(), own.as_ref());
    let step = NewStep::of(&launch.step, &launch.finding, &launch.settings, &given);
    let (Some(own), Some(lock), Some(mut step)) = (own, lock, step) else {
        return given;
    };
    let node = match &launch.action {
        LaunchAction::Place(node, _) => Some(node),
        _ => None,
    };
    if let Some(node) = node
        && !step.is_whole_job()
    {
        add_gpus(root, node, &own, &given, &mut step);
    }
    let tasks: Vec<_> = root.pids.iter().copied().zip(&given.given).collect();
    match enter(root, &own, lock, node, step, &tasks) {
        Ok(assignment) => assignment.step_cpus(&launch.step, &given, own.job_has_script()),
        Err(error) => {
            root.log(&format!("the step keeps Slurm's cores: {error}"));
            given
        }
    }
}

/// Finds out which GPUs the step has, and adds them to `step`.
fn add_gpus(root: &Root, node: &Node, own: &StepCgroup, given: &StepCpus, step: &mut NewStep) {
    let launch = &root.launch;
    let mut openable = numbering::openable(node);
    if own.unified
        && let Some(job) = openable.clone()
    {
        let count = launch.step.gpu_count().unwrap_or(1);
        openable = gpus::of_step(node, &job, count, &own.tasks())
            .inspect_err(|error| root.log(&format!("cannot tell the step's GPUs: {error}")))
            .ok();
        step.job_gpus = Some(job);
    }
    let visible = VisibleGpus::read(node, openable, &launch.step.env, Masks::All);
    step.placed = GpuStep::of(
        &launch.step,
        &launch.finding,
        &launch.settings,
        given,
        &visible,
    );
}

/// Enters the step in its job's core map, and moves the step. After an error, the step's record is
/// rewritten to say where the step really runs.
fn enter(
    cgroups: &dyn CgroupOps,
    own: &StepCgroup,
    lock: JobLock,
    node: Option<&Node>,
    step: NewStep,
    tasks: &steps::Tasks,
) -> Result<CoreAssignment, Error> {
    if step.is_whole_job() {
        return Ok(cores::assign_cores(None, &[], &step));
    }
    let unmoved = CoreRecord {
        overlaps: step.overlaps,
        slurmstepd: lock.slurmstepd,
        ..CoreRecord::unmoved(step.cpuset.clone())
    };
    let correct_record = |_: &Error| {
        let given = own.cpus().unwrap_or(unmoved.given.clone());
        let record = CoreRecord {
            given,
            ..unmoved.clone()
        };
        if let Err(error) = steps::write_record(cgroups, own, &record) {
            cgroups.log(&error.to_string());
        }
    };
    let assignment = choose(cgroups, own, &lock, node, step).inspect_err(correct_record)?;
    drop(lock);
    if !assignment.record.moves.is_empty() {
        steps::move_step(cgroups, own, &assignment.record, tasks).inspect_err(correct_record)?;
    }
    Ok(assignment)
}

/// Chooses the step's cores under the job's lock, and writes its record.
fn choose(
    cgroups: &dyn CgroupOps,
    own: &StepCgroup,
    lock: &JobLock,
    node: Option<&Node>,
    mut step: NewStep,
) -> Result<CoreAssignment, Error> {
    let lock_and_read = || {
        if let Err(error) = lock.lock() {
            cgroups.log(&format!("going on without the lock: {error}"));
        }
        steps::siblings(cgroups, own, lock)
    };
    let mut siblings = lock_and_read()?;
    // Without a `node`, the machine is read here: at most once, and only if the step needs it.
    let mut late_read: Option<Option<Node>> = None;
    let mut assignment = CoreAssignment::default();
    for attempt in 1..=ATTEMPTS {
        if node.is_none()
            && late_read.is_none()
            && step.needs_node(&CoreMap::new(&step.job, &siblings))
        {
            // A driver can make this slow, and the other steps need not wait for it.
            lock.unlock();
            late_read = Some(cgroups.read_machine(&mut step));
            siblings = lock_and_read()?;
        }
        let node = node.or(late_read.as_ref().and_then(Option::as_ref));
        assignment = cores::assign_cores(node, &siblings, &step);
        assignment.record.slurmstepd = lock.slurmstepd;
        if let Err(error) = steps::write_record(cgroups, own, &assignment.record) {
            // The other steps will assume that this step has not moved, so it moves only if it must.
            cgroups.log(&error.to_string());
            step.placed = None;
            step.stays = true;
            assignment = cores::assign_cores(node, &siblings, &step);
            assignment.record.slurmstepd = lock.slurmstepd;
            let _ = steps::write_record(cgroups, own, &assignment.record);
            break;
        }
        // If two steps write at once, with or without the lock, at least one sees the other's record here.
        siblings = steps::siblings(cgroups, own, lock)?;
        if !CoreMap::new(&step.job, &siblings).clashes_with(&assignment.record) {
            break;
        } else if attempt == ATTEMPTS {
            cgroups.log(&format!(
                "steps may share CPUs {}",
                assignment.record.held()
            ));
        } else {
            // The step withdraws its record and pauses. The pause depends on slurmstepd's pid, so that the
            // two steps do not clash again.
            steps::write_record(cgroups, own, &CoreRecord::default())?;
            let pause = attempt * u64::from(1000 + lock.slurmstepd % 16 * 100);
            thread::sleep(Duration::from_micros(pause));
            siblings = steps::siblings(cgroups, own, lock)?;
        }
    }
    Ok(assignment)
}

impl CgroupOps for Root {
    fn attribute(&self, path: &Path, name: &CStr) -> io::Result<Option<String>> {
        // The kernel's limit for a value.
        let mut value = vec![0; 65_536];
        match getxattr(path, name, &mut value[..]) {
            Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
            length => Ok(Some(String::from_utf8_lossy(&value[..length?]).into())),
        }
    }

    fn set_attribute(&self, path: &Path, name: &CStr, value: &str) -> io::Result<()> {
        Ok(setxattr(path, name, value.as_bytes(), XattrFlags::empty())?)
    }

    fn remove_attribute(&self, path: &Path, name: &CStr) -> io::Result<()> {
        Ok(removexattr(path, name)?)
    }

    fn bind(&self, pid: i32, cpus: &CpuSet) -> io::Result<()> {
        bind::set_cpus(pid, cpus)
    }

    fn log(&self, message: &str) {
        slurm::log(&format!("job {}: {message}", self.launch.step.job));
    }

    fn read_machine(&self, step: &mut NewStep) -> Option<Node> {
        let arguments = &self.arguments;
        let env = &self.launch.step.env;
        if arguments.disable || matches!(self.launch.action, LaunchAction::Broken(_)) {
            return None;
        }
        let site = Site::load_tables(arguments.config.as_deref(), Tables::Placement);
        let site = site
            .inspect_err(|error| self.log(&error.to_string()))
            .unwrap_or_default();
        // A step without GPUs has not read the TOML's words until now.
        let mut warnings = Vec::new();
        let job = super::job::identify(&self.launch.step, self.launch.uid, &site, &mut warnings);
        step.follow(&Settings::for_job(
            arguments,
            &site,
            &job,
            self.spec.as_ref(),
        ));
        let found = machine::read(&site, env, &mut warnings);
        if let Err(error) = &found {
            warnings.push(error.to_string());
        }
        for warning in &warnings {
            self.log(warning);
        }
        Some(found.ok()?.0)
    }
}

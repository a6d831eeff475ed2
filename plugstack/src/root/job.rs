//! The job that a step belongs to, for the TOML's tables, `sample=` and the closing line.

use std::time::Duration;

use gpu_affinity_core::config::{Job, Site};
use gpu_affinity_core::place::report::StepRun;
use gpu_affinity_core::slurm::Step;
use gpu_affinity_core::sys::{child, host};
use slurm_spank::SpankHandle;

use crate::launch::Launch;

/// The timeout for looking up a user's name. The name service may be a server that does not answer.
const LOOKUP_LIMIT: Duration = Duration::from_secs(1);

/// Slurm's `NO_VAL`: the array index of a job that is not in an array.
const NO_ELEMENT: u32 = 0xffff_fffe;

/// The step's run time, array index and restarts. Call this after the last task has ended, since only
/// then does Slurm show root the count of restarts.
pub fn usage(launch: &Launch, spank: &SpankHandle) -> StepRun {
    let number = |name| spank.getenv_lossy(name).ok()??.parse().ok();
    let array = spank
        .job_array_id()
        .ok()
        .zip(spank.job_array_task_id().ok());
    StepRun {
        elapsed: launch.started.elapsed(),
        array: array.filter(|&(_, element)| element != NO_ELEMENT),
        restarts: number("SLURM_RESTART_COUNT").unwrap_or(0),
    }
}

/// Describes the step's job. The name of `uid` is looked up only if the TOML has `[users]`.
pub fn identify(step: &Step, uid: Option<u32>, site: &Site, warnings: &mut Vec<String>) -> Job {
    let mut job = step.job_by_variables();
    if !site.users.is_empty() {
        job.user = uid
            .and_then(|uid| child::answer_in_time(LOOKUP_LIMIT, || host::user_name(uid)).ok()?);
        if job.user.is_none() {
            warnings
                .push("[users] is ignored, since the name of the job's uid was not found".into());
        }
    }
    warnings.extend(site.mistakes_for(&job));
    job
}

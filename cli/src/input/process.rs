//! What this process has: its variables, the words in force for it, and the GPUs that it can open.

use gpu_affinity_core::config::{Job, Mode, Settings, Site, Spec};
use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::numbering;
use gpu_affinity_core::slurm::{JOB_SPEC, STEP_SPEC};
use gpu_affinity_core::sys::{Env, host};

pub use gpu_affinity_core::sys::env::own as own_env;

pub use super::site::{ARGUMENTS, parse_spec};
use crate::input::source::Source;

/// The words in force for a command that runs inside a job: the site's and the user's default, then
/// the job's, then the command's own. The mode is the command's, or else the job's, or else the
/// user's default, or else `auto`.
pub fn settings_in_job(site: &Site, env: &Env, own: Option<&Spec>) -> Settings {
    // The plugin has already warned of a SPEC that it could not read.
    let jobs: Option<Spec> = env
        .get(STEP_SPEC)
        .or(env.get(JOB_SPEC))
        .and_then(|text| text.parse().ok());
    let user = jobs
        .unwrap_or_default()
        .then(own.unwrap_or(&Spec::default()));
    let mut job = Job::from_env(env);
    if !site.users.is_empty() {
        job.user = host::user_name(uzers::get_current_uid());
    }
    let mut settings = Settings::for_job(&ARGUMENTS, site, &job, Some(&user));
    settings.mode = user
        .mode()
        .or(job.user_default.mode())
        .unwrap_or(Mode::Auto);
    settings.for_exec()
}

/// What a step needs to know of the machine's network.
pub fn network_for(source: &Source, node: &Node) -> Network {
    (source.files()).map_or_else(
        |_| Network::default(),
        |files| Network::for_step(files, node),
    )
}

/// The GPUs that this process can open. With `--node` there are no device files to test, so every GPU counts.
pub fn openable(source: &Source, node: &Node) -> Option<Vec<GpuIndex>> {
    match source.node {
        Some(_) => Some(node.gpu_indices().collect()),
        None => numbering::openable(node),
    }
}

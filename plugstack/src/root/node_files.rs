//! What root takes from the node's own file system, in `init`. In the next hook, an earlier plugin
//! may have moved slurmstepd into a jail that has neither the TOML, the watcher nor the log.

use gpu_affinity_core::config::{ConfigError, Site, Tables};
use gpu_affinity_core::slurm::{GPU_VARIABLES, StepType, grants_gpus, has_unlisted_gpus};
use gpu_affinity_core::sys::Env;
use slurm_spank::SpankHandle;

use super::logger::Logger;
use crate::slurm;
use crate::watcher_program::WatcherProgram;

/// The TOML, the watcher's program and the logger, for a step that may be placed.
pub struct NodeFiles {
    pub site: Result<Site, ConfigError>,
    pub watcher: WatcherProgram,
    pub logger: Option<Logger>,
}

impl NodeFiles {
    /// `None` if the step can have no GPU, or the plugin is disabled.
    pub fn open(spank: &SpankHandle) -> Option<Self> {
        let variable = |name: &str| Some((name.into(), spank.getenv_lossy(name).ok()??));
        let env: Env = GPU_VARIABLES.into_iter().filter_map(variable).collect();
        let arguments = slurm::arguments(spank).ok().filter(|it| !it.disable)?;
        let is_extern = StepType::from_id(spank.job_stepid().ok()?) == StepType::Extern;
        if is_extern || !(grants_gpus(&env) || has_unlisted_gpus()) {
            return None;
        }
        Some(Self {
            site: Site::load_tables(arguments.config.as_deref(), Tables::Placement),
            watcher: WatcherProgram::find(),
            logger: Logger::start(&arguments),
        })
    }
}

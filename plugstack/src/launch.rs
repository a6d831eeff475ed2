//! What root reads once for a step, and each task inherits.

use std::fs::File;
use std::io;
use std::time::Instant;

use gpu_affinity_core::config::{ConfigError, Mode, Settings, Site};
use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::place::MachineError;
use gpu_affinity_core::script::CommandSigns;
use gpu_affinity_core::slurm::Step;
use gpu_affinity_core::sys::limits;

use crate::slurm;
use crate::watcher_program::WatcherProgram;

/// The exit code of a refused task: `EX_CONFIG` of sysexits.h.
pub const REFUSED: i32 = 78;

/// A step on its way to its tasks.
pub struct Launch {
    pub step: Step,
    /// That of the job's owner.
    pub uid: Option<u32>,
    pub started: Instant,
    /// What srun found in the command. A batch script is searched by its task.
    pub finding: CommandSigns,
    pub settings: Settings,
    pub site: Site,
    pub action: LaunchAction,
    pub warnings: Vec<String>,
    pub watcher: WatcherProgram,
    /// The file in memory where the step's watcher keeps its numbers, if it is to have one.
    pub tally: Option<File>,
}

/// What is to be done for the step's tasks.
pub enum LaunchAction {
    /// It has no GPU, or the plugin is disabled.
    Nothing,
    /// Its mode is `off`.
    Off,
    Place(Node, Network),
    /// Slurm knows of no GPU, so the step may use any or none. Only a watcher is started.
    Watch(Node),
    /// It cannot be placed.
    Broken(LaunchError),
}

/// The plugin's own trouble, which leaves a step as Slurm made it.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum LaunchError {
    #[error("{0} tasks on one node are over the limit of {max}", max = limits::TASKS)]
    TooManyTasks(usize),
    #[error("cannot map a shared page: {0}")]
    Page(io::Error),
    #[error(transparent)]
    Variable(#[from] slurm::EnvError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Machine(#[from] MachineError),
    #[error("{0}")]
    Panic(String),
}

impl Launch {
    /// Whether its tasks are to be placed or watched.
    pub fn is_active(&self) -> bool {
        matches!(
            self.action,
            LaunchAction::Place(..) | LaunchAction::Watch(..)
        )
    }

    /// Whether the plugin's own trouble fails the step.
    pub fn user_typed_strict(&self) -> bool {
        self.settings.typed_mode == Some(Mode::Strict)
    }
}

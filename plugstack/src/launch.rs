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

/// A step that is being launched, and all that its tasks need to know.
pub struct Launch {
    pub step: Step,
    /// The uid of the job's owner.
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
    pub counts: Option<File>,
}

/// What is to be done for the step's tasks.
pub enum LaunchAction {
    /// The step has no GPU, or the plugin is disabled.
    Nothing,
    /// The step's mode is `off`.
    Off,
    /// The tasks are placed on this machine.
    Place(Node, Network),
    /// Slurm knows of no GPU, so the step may use any or none. Only a watcher is started.
    Watch(Node),
    /// The step cannot be placed.
    Broken(LaunchError),
}

/// A failure of the plugin itself, which leaves a step as Slurm made it.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum LaunchError {
    #[error("{0} tasks on one node are over the limit of {max}", max = limits::TASKS)]
    TooManyTasks(usize),
    #[error("cannot make the memory that the step's processes share: {0}")]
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

    /// Whether the user typed `strict`. Only then does a failure of the plugin itself fail the step.
    pub fn user_typed_strict(&self) -> bool {
        self.settings.typed_mode == Some(Mode::Strict)
    }
}

//! What a plan has to say beside its placements.

use std::fmt;

use crate::config::{Mode, Settings};

/// Something that the user should know about a plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Note {
    /// `strict` leaves over half of the pool idle.
    Idle {
        /// CPUs that no task has.
        idle: usize,
        /// CPUs in the pool.
        pool: usize,
    },
    /// The task starts workers of its own.
    Launcher,
    /// The user's `--cpu-bind` or `--distribution` is left as it is.
    UserBinding,
    /// Nothing confines the step.
    Unconfined,
    /// Tasks outnumber CPUs.
    Overcommitted,
    /// Slurm's own CPU masks have more local tasks than even shares would.
    SlurmIsNearer,
    /// The machine does not say where some GPU is.
    UnknownLocality,
}

impl Note {
    /// Whether a running step prints this note. A dry run prints every note.
    pub fn is_due(&self, settings: &Settings) -> bool {
        settings.verbose
            || match self {
                Self::Idle { .. } | Self::Unconfined | Self::UnknownLocality => true,
                Self::Launcher => settings.mode == Mode::Strict,
                Self::UserBinding | Self::Overcommitted | Self::SlurmIsNearer => false,
            }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Idle { idle, pool } => {
                return write!(f, "strict leaves {idle} of {pool} CPUs idle; --gpu-affinity=auto would use them");
            }
            Self::Launcher => "this task is taken for a launcher and keeps its CPUs; `gpu-affinity exec -- CMD` places its workers",
            Self::UserBinding => "your --cpu-bind or --distribution is left as it is",
            Self::Unconfined => "CPUs are left alone: nothing confines the step to CPUs of its own (ConstrainCores, task/affinity)",
            Self::Overcommitted => "CPUs are left alone: there are more tasks than CPUs",
            Self::SlurmIsNearer => "CPUs are left alone: Slurm's own binding has more local tasks than even shares would",
            Self::UnknownLocality => "locality is unknown: the firmware does not say which CPUs are next to a GPU; an administrator can list them under [devices] in the TOML",
        })
    }
}

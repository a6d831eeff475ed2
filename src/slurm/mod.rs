//! Everything that knows about Slurm: a step's variables, flags and cgroups, and Slurm's files and commands.
#![forbid(unsafe_code)]

pub mod cgroup;
mod command;
mod conf;
pub mod finding;
pub(crate) mod flags;
pub mod log_file;
mod ownership;
pub mod plugstack;
pub mod releases;
pub mod searching;
mod site;
pub mod srun;
mod step;
mod step_cpus;
mod unlisted;

pub use command::*;
pub use conf::*;
pub use ownership::check_ownership;
pub use step::{GPU_VARIABLES, JOB_SPEC, STEP_SPEC, Step, StepType, grants_gpus};
pub use step_cpus::*;
pub use unlisted::has_unlisted_gpus;

//! What the plugin asks of Slurm through its handle, and how it speaks to the log and the user.

use std::io::PipeWriter;
use std::sync::OnceLock;

use gpu_affinity_core::config::Arguments;
use gpu_affinity_core::place::report::with_prefix;
use gpu_affinity_core::slurm::{JOB_SPEC, Step, StepType};
use gpu_affinity_core::sys::{Changes, Env};
use slurm_spank::{LogLevel, SpankHandle, SpankOption, slurm_spank_log, spank_log};

use crate::sys;

pub const OPTION: &str = "gpu-affinity";

/// The pipe to the step's logger, if the site has `log=`. Tasks inherit it until their `exec`.
static LOGGER: OnceLock<PipeWriter> = OnceLock::new();

pub fn register_option(spank: &mut SpankHandle) {
    let usage =
        "Place each task next to its GPU: strict, near, auto, report or off; help lists more words";
    if let Err(error) =
        spank.register_option(SpankOption::new(OPTION).takes_value("SPEC").usage(usage))
    {
        log_error(&format!("cannot register --{OPTION}: {error}"));
    }
}

/// The text of `--gpu-affinity`, if the user gave it.
pub fn option(spank: &SpankHandle, env: &Env) -> Option<String> {
    spank
        .get_option_value_lossy(OPTION)
        .map(String::from)
        // Before Slurm 23.11, `--export=NONE` lets only this copy through to the batch step.
        .or_else(|| env.get(JOB_SPEC).cloned())
}

pub fn arguments(spank: &SpankHandle) -> Result<Arguments, String> {
    let arguments = spank.plugin_argv();
    Arguments::parse(&arguments.map_err(|error| format!("plugstack.conf: {error}"))?)
}

/// Reads the step. Only for slurmstepd.
pub fn step(spank: &SpankHandle) -> Result<Step, slurm_spank::SpankError> {
    Ok(Step {
        job: spank.job_id()?,
        kind: StepType::from_id(spank.job_stepid()?),
        nodes: spank.job_nnodes()?,
        tasks: spank.job_local_task_count()? as usize,
        // Slurm writes 32 bits of the crate's 64, which on a little-endian host are the low ones.
        cpus_per_task: spank.step_cpus_per_task()? as usize,
        env: env(spank),
    })
}

/// The step's command.
pub fn command(spank: &SpankHandle) -> Vec<String> {
    let words = spank.job_argv_os().unwrap_or_default().into_iter();
    words.map(|word| word.to_string_lossy().into()).collect()
}

/// The variables that the step's program will get, which are not this process's.
pub fn env(spank: &SpankHandle) -> Env {
    let entries = spank.job_env_os().unwrap_or_default();
    let pair = |entry: &std::ffi::OsStr| {
        entry
            .to_string_lossy()
            .split_once('=')
            .map(|(name, value)| (name.into(), value.into()))
    };
    // Of two entries with one name, Slurm and libc take the first.
    entries.into_iter().rev().filter_map(pair).collect()
}

/// A variable that Slurm would not change, and why.
#[derive(Debug, thiserror::Error)]
#[error("cannot change {0}: {1}")]
pub struct EnvError(String, String);

pub fn change_env(spank: &SpankHandle, changes: &Changes) -> Result<(), EnvError> {
    changes.iter().try_for_each(|(name, value)| {
        let changed = match value {
            Some(value) => spank.setenv(name, value, true),
            None => spank.unsetenv(name),
        };
        changed.map_err(|error| EnvError(name.clone(), error.to_string()))
    })
}

/// Writes to the slurmd log only.
pub fn log(message: &str) {
    with_prefix(message)
        .lines()
        .for_each(|line| spank_log(LogLevel::Info, line));
}

/// Writes one of a step's two lines to the slurmd log, and to the file of `log=`.
pub fn log_step(line: &str) {
    log(line);
    if let Some(pipe) = LOGGER.get() {
        let line = format!("[{}] {}", sys::timestamp(), with_prefix(line));
        // The pipe does not block, and has room for both lines.
        let _ = rustix::io::write(pipe, line.as_bytes());
    }
}

pub fn copy_step_lines_to(pipe: PipeWriter) {
    LOGGER.get_or_init(|| pipe);
}

/// Writes an error to the log. From `task_init` on, Slurm shows the user these too.
pub fn log_error(message: &str) {
    with_prefix(message)
        .lines()
        .for_each(|line| spank_log(LogLevel::Error, line));
}

/// Writes from slurmstepd to the user, and to the log. Slurm does not wait long for a user's full pipe.
pub fn tell_user(message: &str) {
    slurm_spank_log(with_prefix(message).trim_end());
}

/// Writes to the stderr of a client or a task, in one piece. The standard library's stderr is avoided
/// because it has a lock, which a fork could have copied while it was held.
pub fn print_stderr(message: &str) {
    if rustix::io::write(rustix::stdio::stderr(), with_prefix(message).as_bytes()).is_err() {
        log(message);
    }
}

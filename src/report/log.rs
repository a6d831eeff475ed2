//! The line that each GPU step leaves in the slurmd log.

use std::fmt;

use crate::config::Mode;
use crate::step::{Kind, Step};

/// How a step ended up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The planner chose its CPUs; under `report`, would have.
    Placed,
    /// It keeps the CPUs that Slurm gave it.
    Kept,
    /// It starts workers of its own, and keeps its CPUs.
    Launcher,
    /// `strict` could not be met.
    Refused,
    /// The plugin had trouble of its own.
    Error,
}

/// One step's line.
#[derive(Debug, Clone, Copy)]
pub struct LogLine<'a> {
    /// The step.
    pub step: &'a Step,
    /// The mode in force.
    pub mode: Mode,
    /// How it ended up.
    pub verdict: Verdict,
    /// Its local tasks under Slurm alone, and with the plugin, if they were counted.
    pub local: Option<(usize, usize)>,
    /// Whether it traded cores; under `report`, would have.
    pub traded: bool,
}

impl fmt::Display for LogLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = match self.step.kind {
            Kind::Srun(id) => id.to_string(),
            other => format!("{other:?}").to_lowercase(),
        };
        let result = format!("{:?}", self.verdict).to_lowercase();
        write!(
            f,
            "job={} step={step} mode={} result={result} tasks={}",
            self.step.job, self.mode, self.step.tasks
        )?;
        if let Some((before, after)) = self.local {
            write!(f, " local_before={before} local_after={after}")?;
        }
        write!(f, " traded={}", if self.traded { "yes" } else { "no" })
    }
}

//! The line that each GPU step leaves in the slurmd log.

use std::fmt;

use super::FarCause;
use crate::config::Mode;
use crate::slurm::Step;
use crate::sys::printable;

/// How a step ended up. Its words in the log are a documented format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum StepResult {
    /// The planner chose the step's CPUs. Under `report`, it would have chosen them.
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

/// Each `reason=` of a refusal or an error, and what it means.
pub const REASONS: [(&str, &str); 12] = [
    (
        "too-few-local",
        "the tasks need more CPUs than the step has next to their GPUs",
    ),
    (
        "unknown",
        "it is not known which CPUs are next to a task's GPU",
    ),
    (
        "far-binding",
        "the job's own --cpu-bind puts a task far from its GPU",
    ),
    ("unconfined", "nothing confines the step to CPUs of its own"),
    ("overcommitted", "the tasks outnumber the step's CPUs"),
    (
        "config",
        "the site's TOML cannot be used; run `gpu-affinity doctor`",
    ),
    (
        "machine",
        "the node's files cannot be read; run `gpu-affinity doctor`",
    ),
    ("too-many-tasks", "the step has more tasks than the limit"),
    ("page", "slurmstepd could not map memory"),
    ("variable", "Slurm would not set a variable"),
    (
        "task",
        "a task could not be bound; the log's next line says why",
    ),
    (
        "panic",
        "the plugin has a bug; please report the log's next line",
    ),
];

/// One step's line.
#[derive(Debug, Clone, Copy)]
pub struct StepLog<'a> {
    /// The step.
    pub step: &'a Step,
    /// The mode in force.
    pub mode: Mode,
    /// How it ended up.
    pub result: StepResult,
    /// How many tasks are local under Slurm alone, and how many with the plugin, if they were counted.
    pub local: Option<(usize, usize)>,
    /// Whether the step traded cores. Under `report`, whether it would have.
    pub traded: bool,
    /// The job's owner.
    pub user: &'a str,
    /// Why tasks stay far, if any does.
    pub cause: Option<FarCause>,
    /// For a refusal or an error, one of [`super::REASONS`].
    pub reason: Option<&'static str>,
    /// The node's host name.
    pub host: &'a str,
}

impl fmt::Display for StepLog<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = step_fields(self.step, self.mode);
        let result = self.result;
        let tasks = self.step.tasks;
        write!(f, "{name} result={result} tasks={tasks}")?;
        if let Some((before, after)) = self.local {
            write!(f, " local_before={before} local_after={after}")?;
        }
        write!(f, " traded={}", if self.traded { "yes" } else { "no" })?;
        let gpus = self.step.gpu_count().unwrap_or(0);
        write!(f, " {} gpus={gpus}", owner_fields(self.step, self.user))?;
        if let Some(cause) = self.cause {
            write!(f, " cause={cause}")?;
        }
        if let Some(reason) = self.reason {
            write!(f, " reason={reason}")?;
        }
        write!(f, " node={}", field(self.host))
    }
}

/// The fields that both of a step's lines begin with.
pub(super) fn step_fields(step: &Step, mode: Mode) -> String {
    format!("job={} step={} mode={mode}", step.job, step.name())
}

pub(super) fn owner_fields(step: &Step, user: &str) -> String {
    let partition = step
        .env
        .get("SLURM_JOB_PARTITION")
        .map_or("", String::as_str);
    format!("user={} partition={}", field(user), field(partition))
}

/// Makes a name from the job's variables safe for the log, so that it cannot end its field or start another.
pub(super) fn field(name: &str) -> String {
    let short: String = name.chars().take(64).collect();
    match printable(&short).replace(|c: char| c.is_whitespace() || c == '=', "?") {
        name if name.is_empty() => "-".into(),
        name => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::StepType;
    use crate::sys::Env;

    #[test]
    fn the_line_has_the_documented_words_and_a_name_stays_one_field() {
        let env = [
            ("SLURM_JOB_PARTITION", "a b\ncause=x"),
            ("SLURM_GPUS_ON_NODE", "2"),
        ];
        let env = Env::from(env.map(|(name, value)| (name.into(), value.into())));
        let step = Step {
            job: 7,
            kind: StepType::Batch,
            nodes: 1,
            tasks: 1,
            cpus_per_task: 1,
            env,
        };
        let line = StepLog {
            step: &step,
            mode: Mode::Near,
            result: StepResult::Kept,
            local: Some((0, 0)),
            traded: false,
            user: "alice",
            cause: Some(FarCause::JobCpus),
            reason: None,
            host: "n1",
        };
        assert_eq!(
            line.to_string(),
            "job=7 step=batch mode=near result=kept tasks=1 local_before=0 local_after=0 traded=no \
             user=alice partition=a?b?cause?x gpus=2 cause=job-cpus node=n1"
        );
        let verdicts = [
            StepResult::Placed,
            StepResult::Launcher,
            StepResult::Refused,
            StepResult::Error,
        ];
        assert_eq!(
            verdicts.map(|it| it.to_string()),
            ["placed", "launcher", "refused", "error"]
        );
    }
}

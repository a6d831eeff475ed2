//! Why `strict` cannot be met, in words.

use std::fmt;

use super::reach::Map;
use super::remedy::Remedy;
use super::request::Request;
use crate::config::Policy;
use crate::cpuset::{CpuSet, ranges};
use crate::node::GpuIndex;

/// What stands in the way.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    /// These tasks together need more local CPUs than the step holds.
    TooFewLocal {
        /// Their local ranks.
        tasks: Vec<usize>,
        /// What each needs.
        need: usize,
    },
    /// Which GPU this task has, or which CPUs are next to it, is not known.
    Unknown(usize),
    /// The user's own map or mask puts this task on far CPUs.
    FarBinding(usize),
    /// This task is on far CPUs, and nothing says which others are the step's.
    Unconfined(usize),
    /// This task is on far CPUs, and there are more tasks than CPUs.
    Overcommitted(usize),
}

/// A step that `strict` will not run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// What stands in the way.
    pub cause: Cause,
    /// The changes that would each let the step run.
    pub remedies: Vec<Remedy>,
    evidence: String,
}

impl Refusal {
    pub(super) fn new(
        map: &Map,
        request: &Request,
        policy: &Policy,
        cause: Cause,
        remedies: Vec<Remedy>,
    ) -> Self {
        Self {
            evidence: evidence(map, request, policy, &cause),
            cause,
            remedies,
        }
    }
}

/// Two lines: what happened, and what to type.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "strict placement is impossible: {}.", self.evidence)?;
        let remedies: Vec<String> = self.remedies.iter().map(Remedy::to_string).collect();
        match remedies.as_slice() {
            [] => f.write_str(
                "this site enforces strict, and no flag cures this step: ask an administrator",
            ),
            [only] => write!(f, "try {only}"),
            [first, second] => write!(f, "try {first} or {second}"),
            [most @ .., last] => write!(f, "try {}, or {last}", most.join(", ")),
        }
    }
}

fn evidence(map: &Map, request: &Request, policy: &Policy, cause: &Cause) -> String {
    let tasks = match cause {
        Cause::TooFewLocal { tasks, .. } => tasks.as_slice(),
        Cause::Unknown(task)
        | Cause::FarBinding(task)
        | Cause::Unconfined(task)
        | Cause::Overcommitted(task) => std::slice::from_ref(task),
    };
    let mut gpus: Vec<GpuIndex> = tasks
        .iter()
        .flat_map(|&task| request.tasks[task].gpus.clone())
        .collect();
    gpus.sort_unstable();
    gpus.dedup();
    let (named, local) = (name(map, &gpus), map.local_cpus(&gpus, policy.within));
    let (first, held) = (
        &request.tasks[tasks[0]],
        request.pool.cpus().cloned().unwrap_or_default(),
    );
    let far = |task: usize| {
        format!(
            "task {task} is on CPUs {}, but the CPUs next to {named} are {local}",
            first.cpus
        )
    };
    match *cause {
        Cause::TooFewLocal { need, .. } => {
            let cpus = if need == 1 {
                "1 CPU".to_owned()
            } else {
                format!("{need} CPUs")
            };
            let wish = match tasks {
                [task] => format!("task {task} needs {cpus}"),
                _ => format!(
                    "tasks {} need {cpus} each",
                    ranges(tasks.iter().map(|&task| task as u32))
                ),
            };
            let verb = if gpus.len() == 1 { "has" } else { "share" };
            format!(
                "{wish}, but {named} {verb} {} ({local}), {}",
                local.len(),
                holding(map, request, &held, &local)
            )
        }
        Cause::Unknown(task) if gpus.is_empty() => {
            format!("which GPU task {task} has is not known")
        }
        Cause::Unknown(task) => format!(
            "the firmware does not say which CPUs are next to {named}, of task {task}; an administrator can, under [devices] in the TOML, which `gpu-affinity import` prints for a cloud VM"
        ),
        Cause::FarBinding(task) => format!("by --cpu-bind {}", far(task)),
        Cause::Unconfined(task) => format!(
            "{}, and nothing confines the step to CPUs of its own (ConstrainCores, task/affinity)",
            far(task)
        ),
        Cause::Overcommitted(task) => format!(
            "{}, and the step's {} tasks outnumber its CPUs ({held})",
            far(task),
            request.tasks.len()
        ),
    }
}

fn holding(map: &Map, request: &Request, held: &CpuSet, local: &CpuSet) -> String {
    let usable = (&super::cpus::usable(map, request, held) & local).len();
    match usable {
        0 => format!("and the step holds none of them: its CPUs are {held}"),
        _ if usable == local.len() => format!("and the step's CPUs are {held}"),
        _ => format!("and the step can use {usable} of them: its CPUs are {held}"),
    }
}

/// `GPUs 0-1 (0000:07:00.0, 0000:0f:00.0)`, numbered in PCI order over the machine.
fn name(map: &Map, gpus: &[GpuIndex]) -> String {
    let mut addresses: Vec<String> = gpus
        .iter()
        .take(4)
        .map(|&gpu| map.node.gpu(gpu).to_string())
        .collect();
    addresses.extend((gpus.len() > 4).then(|| "...".to_owned()));
    let noun = if gpus.len() == 1 { "GPU" } else { "GPUs" };
    format!(
        "{noun} {} ({})",
        ranges(gpus.iter().map(|gpu| gpu.0 as u32)),
        addresses.join(", ")
    )
}

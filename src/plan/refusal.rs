//! A refusal, in words.

use std::fmt;

use super::cpus;
use super::locality::NumaIndex;
use super::reason::RefusalReason;
use super::remedy::RefusalFix;
use super::request::Request;
use super::trade::is_allowed;
use crate::config::{Settings, Within};
use crate::node::GpuIndex;
use crate::sys::CpuSet;
use crate::sys::cpuset::ranges;

/// A step that `strict` will not run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// Why the step is refused.
    pub reason: RefusalReason,
    /// The changes that would each let the step run.
    pub remedies: Vec<RefusalFix>,
    evidence: String,
    /// The CPUs that count as local to the refused tasks.
    local: CpuSet,
    /// Whether this is a step, which may run in a job that an earlier command made.
    is_step: bool,
    within: Within,
}

impl Refusal {
    pub(super) fn new(
        machine: &NumaIndex,
        request: &Request,
        settings: &Settings,
        reason: RefusalReason,
        remedies: Vec<RefusalFix>,
    ) -> Self {
        Self {
            evidence: evidence(machine, request, settings, &reason),
            local: machine.local_cpus(&gpus_of(request, &reason), settings.within),
            is_step: request.tradable.is_some(),
            within: settings.within,
            reason,
            remedies,
        }
    }

    /// Adds that the job's other steps run on these CPUs, if that is part of the cause.
    pub fn beside(mut self, busy: &CpuSet) -> Self {
        let busy = busy & &self.local;
        if matches!(self.reason, RefusalReason::TooFewLocal { .. }) && !busy.is_empty() {
            self.evidence += &format!(", while other steps of the job run on {busy}");
            // The other steps would hold those CPUs on a whole node too.
            self.remedies
                .retain(|remedy| *remedy != RefusalFix::Exclusive);
        }
        self
    }

    /// A remedy as this user has to type it.
    fn spell(&self, remedy: &RefusalFix) -> String {
        match remedy {
            // In a job, srun's `--exclusive` means something else.
            RefusalFix::Exclusive if self.is_step => format!("{remedy} when you ask for the job"),
            // A new SPEC replaces the old one completely, so `within=socket` must be repeated.
            RefusalFix::Trade if self.within == Within::Socket => format!("{remedy},within=socket"),
            _ => remedy.to_string(),
        }
    }
}

/// Two lines: what happened, and what to type.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "strict placement is impossible: {}.", self.evidence)?;
        let remedies: Vec<String> = self.remedies.iter().map(|r| self.spell(r)).collect();
        match remedies.as_slice() {
            [] => f.write_str(
                "this site enforces strict, and no option lets this step run: ask an administrator",
            ),
            [only] => write!(f, "try {only}"),
            [first, second] => write!(f, "try {first} or {second}"),
            [most @ .., last] => write!(f, "try {}, or {last}", most.join(", ")),
        }
    }
}

fn tasks_of(reason: &RefusalReason) -> &[usize] {
    match reason {
        RefusalReason::TooFewLocal { tasks, .. } => tasks,
        RefusalReason::Unknown(task)
        | RefusalReason::FarBinding(task)
        | RefusalReason::Unconfined(task)
        | RefusalReason::Overcommitted(task) => std::slice::from_ref(task),
    }
}

fn gpus_of(request: &Request, reason: &RefusalReason) -> Vec<GpuIndex> {
    let tasks = tasks_of(reason).iter();
    let mut gpus: Vec<GpuIndex> = tasks
        .flat_map(|&task| request.tasks[task].gpus.clone())
        .collect();
    gpus.sort_unstable();
    gpus.dedup();
    gpus
}

/// The sentence that says why the step is refused, with the numbers that show it.
fn evidence(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
    reason: &RefusalReason,
) -> String {
    let tasks = tasks_of(reason);
    let gpus = gpus_of(request, reason);
    let named = name(machine, &gpus);
    let local = machine.local_cpus(&gpus, settings.within);
    let first = &request.tasks[tasks[0]];
    let held = request.pool.cpus().cloned().unwrap_or_default();
    let far = |task: usize| {
        format!(
            "task {task} is on CPUs {}, but the CPUs near {named} are {local}",
            first.cpus
        )
    };
    match *reason {
        RefusalReason::TooFewLocal { need, .. } => {
            let cpus = count(need);
            let wish = match tasks {
                [task] => format!("task {task} needs {cpus}"),
                _ => format!(
                    "tasks {} need {cpus} each",
                    ranges(tasks.iter().map(|&task| task as u32))
                ),
            };
            let (has, them) = if gpus.len() == 1 {
                ("has", "it")
            } else {
                ("have", "them")
            };
            let near = format!("{} near {them} ({local})", count(local.len()));
            match holding(machine, request, settings, &local) {
                Some(holding) if local.len() >= need * tasks.len() => {
                    format!("{wish}. {named} {has} {near}, but {holding}")
                }
                Some(holding) => format!("{wish}, but {named} {has} only {near}, and {holding}"),
                None => format!("{wish}, but {named} {has} only {near}"),
            }
        }
        RefusalReason::Unknown(task) if gpus.is_empty() => {
            format!("it is not known which GPU task {task} has")
        }
        RefusalReason::Unknown(task) => format!(
            "the firmware does not say which CPUs are next to {named}, which task {task} uses. An administrator can list them under [devices] in the TOML; on a cloud VM, `gpu-affinity import` prints that table"
        ),
        RefusalReason::FarBinding(task) => format!("with this --cpu-bind, {}", far(task)),
        RefusalReason::Unconfined(task) => format!(
            "{}, and nothing confines the step to CPUs of its own (ConstrainCores, task/affinity)",
            far(task)
        ),
        RefusalReason::Overcommitted(task) => format!(
            "{}, and the step's {} tasks outnumber its CPUs ({held})",
            far(task),
            request.tasks.len()
        ),
    }
}

fn count(cpus: usize) -> String {
    format!("{cpus} CPU{}", if cpus == 1 { "" } else { "s" })
}

/// A clause that says how many of the local CPUs the step can have. `None` if it can have them all.
fn holding(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
    local: &CpuSet,
) -> Option<String> {
    let tradable = request.tradable.as_ref();
    let tradable =
        tradable.filter(|tradable| tradable.job != tradable.step && is_allowed(request, settings));
    let held = tradable
        .map(|tradable| &tradable.job)
        .or(request.pool.cpus())?;
    let usable = (&cpus::usable(machine, request, held) & local).len();
    match (usable, tradable) {
        (usable, _) if usable == local.len() => None,
        (0, None) => Some(format!("the step holds none of them: its CPUs are {held}")),
        (usable, None) => Some(format!(
            "the step can use only {usable} of them: its CPUs are {held}"
        )),
        (0, _) => Some(format!(
            "the job has none of them for this step: it can have {held}"
        )),
        (usable, _) => Some(format!(
            "the job has only {usable} of them for this step: it can have {held}"
        )),
    }
}

/// `GPUs 0-1 (0000:07:00.0, 0000:0f:00.0)`, numbered in PCI order over the machine.
fn name(machine: &NumaIndex, gpus: &[GpuIndex]) -> String {
    let mut addresses = machine.node.gpu_names(&gpus[..gpus.len().min(4)]);
    if gpus.len() > 4 {
        addresses.push("...".to_owned());
    }
    let noun = if gpus.len() == 1 { "GPU" } else { "GPUs" };
    format!(
        "{noun} {} ({})",
        ranges(gpus.iter().map(|gpu| gpu.0 as u32)),
        addresses.join(", ")
    )
}

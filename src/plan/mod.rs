//! The planner: a machine, a request and the settings give a plan or a refusal.
//!
//! It is pure and knows nothing of Slurm. Every task of a step runs it on the same input, and must
//! get the same answer.
#![forbid(unsafe_code)]

mod cpus;
mod flow;
mod harmless;
mod layout;
mod locality;
mod memory;
mod moves;
mod note;
mod passes;
mod picker;
mod quota;
mod reason;
mod refusal;
mod remedy;
mod request;
mod slices;
pub(crate) mod trade;

pub use locality::{Locality, NumaIndex};
pub use moves::Moves;
pub use note::Note;
pub(crate) use picker::Unit;
pub use reason::RefusalReason;
pub use refusal::Refusal;
pub use remedy::RefusalFix;
pub use request::{
    CommandKind, CpuBind, CpuRequest, MemBind, Pool, ProcessRole, Request, Task, TradableCpus,
};

use crate::config::{Mode, Settings};
use crate::node::{GpuIndex, NicIndex, Node};
use crate::sys::CpuSet;
use crate::sys::memory::MemoryPolicy;
use cpus::Budget;

/// Where one task runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// Its GPUs, in PCI order.
    pub gpus: Vec<GpuIndex>,
    /// Its CPUs.
    pub cpus: CpuSet,
    /// How far the farthest of its CPUs is from its GPUs.
    pub locality: Locality,
    /// Whether that counts as local under the settings.
    pub local: bool,
    /// The memory policy to set. [`MemoryPolicy::None`] leaves the task's as it is.
    pub memory: MemoryPolicy,
    /// Its network ports, which the planner leaves to [`place`](crate::place).
    pub nics: Vec<NicIndex>,
}

/// Where the tasks of a step run on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    /// The tasks, by local rank.
    pub tasks: Vec<Placement>,
    /// Whether the planner chose the CPUs. If not, each task keeps those it had.
    pub binds_cpus: bool,
    /// What the user should know.
    pub notes: Vec<Note>,
}

impl Plan {
    /// How many tasks have only local CPUs.
    pub fn local_tasks(&self) -> usize {
        self.tasks.iter().filter(|task| task.local).count()
    }
}

/// Plans a step's CPUs and memory. `report` plans as `auto` does, and `off` leaves every task as it is.
pub fn plan(node: &Node, request: &Request, settings: &Settings) -> Result<Plan, Refusal> {
    let machine = NumaIndex::new(node);
    let mut choice = under_mode(&machine, request, settings)?;
    if request.whole_cores
        && let Some(chosen) = &mut choice.cpus
        && let Some(pool) = request.pool.cpus()
    {
        let pool = cpus::usable(&machine, request, pool);
        for cpus in chosen {
            *cpus = &node.cores_of(cpus) & &pool;
        }
    }
    Ok(complete(&machine, request, settings, choice))
}

/// Chooses the tasks' CPUs by the rules of the mode.
fn under_mode(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
) -> Result<CpuChoice, Refusal> {
    let strict = settings.under(Mode::Strict);
    if settings.mode == Mode::Near
        && let Ok(nearest) = choose_cpus(machine, request, &strict)
    {
        return Ok(nearest);
    }
    let mut choice = choose_cpus(machine, request, settings).map_err(|reason| {
        let remedies = remedy::remedies(machine, request, settings, &reason);
        Refusal::new(machine, request, settings, reason, remedies)
    })?;
    if settings.mode != Mode::Strict {
        choice.cpus = (choice.cpus)
            .and_then(|shares| harmless::if_harmless(machine, request, settings.within, shares));
    }
    Ok(choice)
}

/// Adds memory and notes to a choice of CPUs.
fn complete(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
    choice: CpuChoice,
) -> Plan {
    let node = machine.node;
    let is_on = settings.mode != Mode::Off && !is_launcher(request);
    let placed = is_on && request.handling == CommandKind::Plain;
    let place = |(rank, task): (usize, &Task)| {
        let chosen = choice.cpus.as_ref();
        let cpus = chosen.map_or(&task.cpus, |chosen| &chosen[rank]).clone();
        let locality = machine.locality(&task.gpus, &cpus);
        let memory = match request.mem_bind {
            MemBind::Unset
                if placed && (choice.cpus.is_some() || locality != Locality::Unknown) =>
            {
                memory::for_word(node, &cpus, settings.memory())
            }
            MemBind::Local(kind) if choice.cpus.is_some() => memory::next_to(node, &cpus, kind),
            _ => MemoryPolicy::None,
        };
        Placement {
            gpus: task.gpus.clone(),
            memory,
            cpus,
            locality,
            local: locality.is_within(settings.within),
            nics: Vec::new(),
        }
    };
    let tasks: Vec<Placement> = request.tasks.iter().enumerate().map(place).collect();
    let mut notes = Vec::from_iter(choice.note);
    if is_on
        && tasks
            .iter()
            .any(|task| task.locality == Locality::Unknown && !task.gpus.is_empty())
    {
        notes.push(Note::UnknownLocality);
    }
    Plan {
        tasks,
        binds_cpus: choice.cpus.is_some(),
        notes,
    }
}

/// How many tasks have only local CPUs before they are placed.
pub fn local_tasks(machine: &NumaIndex, tasks: &[Task], settings: &Settings) -> usize {
    let is_local = |task: &&Task| machine.is_local(task, settings.within);
    tasks.iter().filter(is_local).count()
}

/// Whether the step starts workers of its own, and so keeps its CPUs.
pub fn is_launcher(request: &Request) -> bool {
    let starts_workers = |task: &Task| task.gpus.len() > 1 || request.cpu_bind == CpuBind::Unbound;
    match (request.role, request.tasks.as_slice()) {
        (ProcessRole::Launcher, _) => true,
        (ProcessRole::Task | ProcessRole::Script, [lone]) => starts_workers(lone),
        _ => false,
    }
}

/// Whether the user's `--cpu-bind` or `--distribution` is left as it is.
fn keeps_user_binding(request: &Request, settings: &Settings) -> bool {
    match request.cpu_bind {
        CpuBind::Unset => false,
        CpuBind::Explicit => true,
        CpuBind::Unbound | CpuBind::Automatic | CpuBind::Distribution => {
            settings.mode != Mode::Strict
        }
    }
}

/// The tasks' new CPUs, or `None` to leave them alone.
struct CpuChoice {
    cpus: Option<Vec<CpuSet>>,
    note: Option<Note>,
}

fn choose_cpus(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
) -> Result<CpuChoice, RefusalReason> {
    let leave = |note| Ok(CpuChoice { cpus: None, note });
    let tasks = &request.tasks;
    let strict = settings.mode == Mode::Strict;
    if settings.mode == Mode::Off {
        return leave(None);
    }
    // A script's steps and programs would inherit a narrower CPU mask, which nothing could undo.
    let is_spared = request.role == ProcessRole::Script && !settings.mode.is_hard();
    if is_spared || !request.handling.places_tasks() {
        return leave(None);
    }
    if is_launcher(request) {
        return leave(Some(Note::Launcher));
    }
    let unknown = |task: &Task| machine.gpu_numa(&task.gpus).is_empty();
    match tasks.iter().position(unknown) {
        Some(task) if strict => return Err(RefusalReason::Unknown(task)),
        Some(_) if tasks.iter().all(unknown) => return leave(None),
        _ => {}
    }
    let leave_if_near = |note, reason: fn(usize) -> RefusalReason| {
        let is_far = |task: &Task| strict && !machine.is_local(task, settings.within);
        match tasks.iter().position(is_far) {
            Some(task) => Err(reason(task)),
            None => leave(Some(note)),
        }
    };
    if keeps_user_binding(request, settings) {
        return leave_if_near(Note::UserBinding, RefusalReason::FarBinding);
    }
    let budget = match Budget::of(machine, request) {
        Some(budget) => budget,
        None if request.pool == Pool::Unconfined => {
            return leave_if_near(Note::Unconfined, RefusalReason::Unconfined);
        }
        None => return leave_if_near(Note::Overcommitted, RefusalReason::Overcommitted),
    };
    let chosen = cpus::assign(machine, tasks, &budget, settings).map_err(|tasks| {
        RefusalReason::TooFewLocal {
            tasks,
            need: budget.need,
        }
    })?;
    if !strict {
        let moved = request.tasks_on(&chosen);
        if local_tasks(machine, &moved, settings) < local_tasks(machine, tasks, settings) {
            return leave(Some(Note::SlurmIsNearer));
        }
    }
    let used: usize = chosen.iter().map(CpuSet::len).sum();
    let pool = budget.pool.len();
    let leaves_most_idle = strict && used < budget.share * tasks.len() && used * 2 < pool;
    Ok(CpuChoice {
        cpus: Some(chosen),
        note: leaves_most_idle.then_some(Note::Idle {
            idle: pool - used,
            pool,
        }),
    })
}

//! The one pipeline, from a request to each task's CPUs, memory, variables and messages.
//!
//! The plugin enters it through [`TaskInputs`] and `exec` through [`WorkerInputs`]. `plan` calls [`place`]
//! directly.
#![forbid(unsafe_code)]

mod exec;
pub mod forecast;
mod launch_advice;
mod machine;
mod messages;
pub mod own_cpus;
mod policy;
pub mod record;
pub mod report;
mod task;
mod unlisted;
mod variables;
mod watcher;
pub mod workers;

pub use exec::WorkerInputs;
pub use machine::{MachineError, correct_machine, read_machine};
pub use task::{PeerGpus, TaskInputs};
pub use unlisted::UnlistedStep;
pub use watcher::watcher_config;

use std::io;

use crate::config::{Mode, NicSettings, Settings};
use crate::network::{Network, Pairing, UcxSetup};
use crate::node::Node;
use crate::numbering::Order;
use crate::place::report::{FarCause, StepResult};
use crate::plan::{self, CommandKind, CpuBind, Placement, Plan, ProcessRole, Refusal, Request};
use crate::sys::{Changes, CpuSet, bind, memory};
use crate::worker::facts::StepFacts;
use crate::worker::policy::Policy;

/// The machine and the settings in force, which are the same for every task of a step.
#[derive(Clone, Copy)]
pub struct PlacementContext<'a> {
    /// The machine.
    pub node: &'a Node,
    /// The machine's network.
    pub network: &'a Network,
    /// The site's NIC settings.
    pub nic: &'a NicSettings,
    /// The settings in force.
    pub settings: &'a Settings,
    /// Finds how UCX is set up for the step. It is called only if a variable of UCX's is to be set.
    pub ucx: &'a dyn Fn() -> UcxSetup,
}

/// A step's request, together with the plan that was made for it.
pub struct PlannedStep<'a> {
    context: PlacementContext<'a>,
    /// The node's ports, paired with its GPUs. Empty if the step is not told of any port.
    ports: Pairing,
    /// What was asked.
    pub request: Request,
    /// Where each task runs.
    pub plan: Plan,
}

/// What one task is to do and say, worked out before it does any of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TaskActions {
    /// What was asked for the whole step.
    pub request: Request,
    /// Where each of the step's tasks runs.
    pub plan: Plan,
    /// This task's local rank.
    pub rank: usize,
    /// The changes to its variables.
    pub changes: Changes,
    /// The `result=` of the log line.
    pub result: StepResult,
    /// How many of the step's tasks are local under Slurm alone, and how many with the plugin. Only the first
    /// task counts them, and only if it is certain which GPU each task uses.
    pub local: Option<(usize, usize)>,
    /// Why tasks stay far. Only the first task has it.
    pub cause: Option<FarCause>,
    /// Lines for the user. Only the first task has any.
    pub messages: Vec<String>,
    /// A line that explains the kind of the step. It quotes the user's files, so it must never be logged.
    pub kind: Option<String>,
    /// What the step's watcher is to do. Only the first task has it, and only if there is to be one.
    pub watching: Option<WatcherOrders>,
    /// A line with the tasks' real CPUs, if Slurm has printed others for `--cpu-bind=verbose`.
    pub real_masks: Option<String>,
}

/// What a step's watcher is to do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WatcherOrders {
    /// What may be done to the step.
    pub policy: Policy,
    /// The CPUs that workers may be given.
    pub pool: CpuSet,
    /// The facts about the step that advice needs.
    pub facts: StepFacts,
}

/// Plans a step, and gives its tasks their ports.
pub fn place(context: PlacementContext<'_>, request: Request) -> Result<PlannedStep<'_>, Refusal> {
    let PlacementContext { node, settings, .. } = context;
    let mut plan = plan::plan(node, &request, settings)?;
    let are_workers = request.role == ProcessRole::Task && !plan::is_launcher(&request);
    // A launcher has no port, and gets the site's variables that hold for all its workers.
    let needs_ports = are_workers || !context.nic.env.is_empty();
    let ports = if needs_ports && settings.mode != Mode::Off && settings.finds_ports() {
        Pairing::new(node, context.network, context.nic)
    } else {
        Pairing::default()
    };
    if are_workers && request.handling == CommandKind::Plain {
        for task in &mut plan.tasks {
            task.nics = ports.of(&task.gpus);
        }
    }
    Ok(PlannedStep {
        context,
        ports,
        request,
        plan,
    })
}

/// The order in which a step's tasks see their GPUs. CPUs that were chosen by hand were chosen for
/// the order that Slurm gives.
fn order(request: &Request, settings: &Settings) -> Order {
    let is_by_hand = !matches!(request.cpu_bind, CpuBind::Unset | CpuBind::Unbound);
    if request.handling.places_tasks() && (settings.mode.is_hard() || !is_by_hand) {
        Order::Pci
    } else {
        Order::AsGiven
    }
}

impl PlannedStep<'_> {
    /// Whether the step starts workers of its own.
    pub fn is_launcher(&self) -> bool {
        plan::is_launcher(&self.request)
    }

    /// The outcome for one task.
    fn outcome(self, rank: usize, changes: Changes, messages: Vec<String>) -> TaskActions {
        TaskActions {
            changes,
            result: if self.plan.binds_cpus {
                StepResult::Placed
            } else if self.is_launcher() {
                StepResult::Launcher
            } else {
                StepResult::Kept
            },
            local: None,
            kind: None,
            watching: None,
            real_masks: None,
            cause: None,
            messages,
            request: self.request,
            plan: self.plan,
            rank,
        }
    }
}

impl TaskActions {
    /// This task's GPUs, CPUs and ports.
    pub fn placement(&self) -> &Placement {
        &self.plan.tasks[self.rank]
    }

    /// Binds this process and sets its memory policy. After an error, the process is as it was before.
    /// If the kernel refuses the memory policy, as it may in a container, the binding is kept and a warning is returned.
    pub fn apply(&self) -> io::Result<Option<String>> {
        if self.plan.binds_cpus {
            bind_or_restore(&self.placement().cpus)?;
        }
        Ok(memory::set(&self.placement().memory)
            .err()
            .map(|error| format!("memory is not placed: {error}")))
    }
}

fn bind_or_restore(cpus: &CpuSet) -> io::Result<()> {
    let before = bind::cpus_of(0)?;
    if let Err(error) = bind::set_cpus(0, cpus) {
        bind::set_cpus(0, &before)?;
        return Err(error);
    }
    Ok(())
}

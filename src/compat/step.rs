//! The `step` module of release 0.1.0, whose parts are now in `slurm`, `numbering`, `worker` and `place`.

use crate::config::{NicSettings, Policy};
use crate::env::{Changes, Env};
use crate::network::{Network, UcxSetup};
use crate::node::{GpuIndex, Node};
use crate::place::{Setup, TaskInputs};
use crate::plan::{Placement, Refusal, Request};
use crate::report::Verdict;
use crate::slurm::{StepCpus, srun};

pub use super::trade::{Briefing, Surroundings};
pub use crate::numbering::{
    DeviceNumber, Masks, VisibleGpus as Selection, counts_cards, device_numbers, runtime_order,
    runtime_view,
};
pub use crate::place::PeerGpus as Siblings;
pub use crate::slurm::srun::BINDING_HINT;
pub use crate::slurm::{Kind, Step};
pub use crate::worker::{Launcher, Worker};

/// The value for [`BINDING_HINT`], from srun's own arguments.
#[deprecated(note = "use slurm::srun::hints")]
pub fn binding_hint(arguments: &[String]) -> Option<String> {
    // Callers have passed the arguments both with and without the program's name.
    let name = arguments
        .first()
        .filter(|first| first.starts_with('-'))
        .cloned();
    let arguments: Vec<String> = name.into_iter().chain(arguments.iter().cloned()).collect();
    srun::hints(&arguments, None).remove(BINDING_HINT)
}

impl Step {
    /// Whether Slurm may have bound GPUs to each task.
    #[deprecated(note = "use needs_gpu_exchange")]
    pub fn must_meet(&self, task_env: &Env) -> bool {
        self.needs_gpu_exchange(task_env)
    }

    /// The request, given each task's GPUs.
    #[deprecated(note = "use StepCpus::request")]
    pub fn request(
        &self,
        gpus: Vec<Vec<GpuIndex>>,
        briefing: &Briefing,
        task_env: &Env,
    ) -> Request {
        StepCpus::from(briefing).request(self, gpus, task_env)
    }
}

/// What a task knows in `task_init`.
#[deprecated(note = "use place::TaskInputs")]
#[derive(Debug, Clone, Copy)]
pub struct Scene<'a> {
    /// Its step.
    pub step: &'a Step,
    /// The machine.
    pub node: &'a Node,
    /// The policy in force.
    pub policy: &'a Policy,
    /// The site's NIC settings.
    pub nic: &'a NicSettings,
    /// What root told it.
    pub briefing: &'a Briefing,
    /// Its variables.
    pub env: &'a Env,
    /// The GPUs that those select.
    pub selection: &'a Selection,
    /// Its siblings' GPUs.
    pub siblings: &'a Siblings,
}

/// What a task is to do.
#[deprecated(note = "use place::Outcome")]
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    /// Its placement.
    pub placement: Placement,
    /// Whether to bind it to the placement's CPUs.
    pub binds_cpus: bool,
    /// The changes to its variables.
    pub changes: Changes,
    /// For the log.
    pub verdict: Verdict,
    /// The step's local tasks under Slurm alone, and now.
    pub local: (usize, usize),
    /// Lines for the user. Only the first task has any.
    pub messages: Vec<String>,
}

impl Scene<'_> {
    /// Decides for the task of this local rank.
    pub fn decide(&self, rank: usize) -> Result<Decision, Refusal> {
        let inputs = TaskInputs {
            setup: Setup {
                node: self.node,
                network: &Network::default(),
                nic: self.nic,
                settings: &(*self.policy).into(),
                read_ucx: UcxSetup::unread,
            },
            step: self.step,
            cpus: &self.briefing.into(),
            env: self.env,
            visible: self.selection,
            peers: self.siblings,
        };
        let outcome = inputs.decide(rank)?;
        Ok(Decision {
            placement: outcome.placement().clone(),
            binds_cpus: outcome.plan.binds_cpus,
            changes: outcome.changes,
            verdict: outcome.verdict,
            local: inputs.decide(0)?.local,
            messages: outcome.messages,
        })
    }
}

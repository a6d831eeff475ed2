//! From what Slurm or another launcher says of a step to the planner's request.
#![forbid(unsafe_code)]

mod briefing;
mod decision;
mod runtime;
mod selection;
mod wishes;
mod worker;

pub use briefing::Briefing;
pub use decision::{Decision, Scene, Siblings};
pub use runtime::{DeviceNumber, device_numbers, runtime_order, runtime_view};
pub use selection::{Masks, Selection, counts_cards};
pub use wishes::{BINDING_HINT, binding_hint};
pub use worker::{Launcher, Worker};

use crate::config::{Policy, Visible};
use crate::cpuset::CpuSet;
use crate::env::{self, Changes, Env};
use crate::node::{GpuIndex, Node};
use crate::plan::{CpuBind, MemBind, Need, Offer, Pool, Request, Role, Task};
use wishes::count;

/// The kind of a step, which its id tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Started by srun.
    Srun(u32),
    /// The job's script.
    Batch,
    /// salloc's shell.
    Interactive,
    /// The container for adopted processes, or any other step that starts no task of the user's.
    Extern,
}

impl Kind {
    /// From `S_JOB_STEPID`.
    pub fn from_id(id: u32) -> Self {
        match id {
            0..=0xffff_fff0 => Self::Srun(id),
            0xffff_fffb => Self::Batch,
            0xffff_fffa => Self::Interactive,
            _ => Self::Extern,
        }
    }
}

/// One step on one node, as Slurm describes it before it forks the tasks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Step {
    /// `S_JOB_ID`.
    pub job: u32,
    /// From `S_JOB_STEPID`.
    pub kind: Kind,
    /// `S_JOB_NNODES`: the step's nodes.
    pub nodes: u32,
    /// `S_JOB_LOCAL_TASK_COUNT`.
    pub tasks: usize,
    /// `S_STEP_CPUS_PER_TASK`.
    pub cpus_per_task: usize,
    /// The step's variables in `init_post_opt`.
    pub env: Env,
}

/// What the cgroups say of the job around a step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Surroundings {
    /// The step's cpuset.
    pub step: CpuSet,
    /// The job's cpuset.
    pub job: CpuSet,
    /// Whether the job has a batch or interactive step on this node.
    pub has_script: bool,
    /// Whether root sees the job's devices, as on cgroup v2, and not the step's.
    pub sees_jobs_devices: bool,
}

impl Step {
    /// Whether Slurm gave the step a GPU, or a share of one.
    pub fn has_gpus(&self) -> bool {
        let shares_one = self.env.contains_key("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
            && self.env.contains_key(env::CUDA);
        self.gpus().is_some() || count(&self.env, "SLURM_SHARDS_ON_NODE").is_some() || shares_one
    }

    /// Whether Slurm may have bound GPUs to each task, so that none can tell its siblings'.
    pub fn must_meet(&self, task_env: &Env) -> bool {
        let hinted = self
            .env
            .get(BINDING_HINT)
            .and_then(|hint| wishes::gpu_binding(hint));
        self.tasks > 1 && (wishes::binds_gpus(task_env) || hinted.is_some())
    }

    /// The request, given each task's GPUs. `task_env` is empty before the tasks have theirs.
    pub fn request(
        &self,
        gpus: Vec<Vec<GpuIndex>>,
        briefing: &Briefing,
        task_env: &Env,
    ) -> Request {
        let by_srun = matches!(self.kind, Kind::Srun(_));
        // Without a cpuset only task/affinity's masks say what is the step's. They count only if
        // the tasks really have them, since the variable can be inherited.
        let masks = || {
            wishes::slurms_masks(task_env)
                .filter(|masks| by_srun && *masks == briefing.held.iter().collect())
        };
        let forced_none = self.tasks == 1
            && task_env
                .get("SLURM_CPU_BIND_TYPE")
                .is_some_and(|kind| kind == "none");
        Request {
            tasks: gpus
                .into_iter()
                .zip(&briefing.held)
                .map(|(gpus, cpus)| Task {
                    gpus,
                    cpus: cpus.clone(),
                })
                .collect(),
            pool: briefing
                .cpuset
                .clone()
                .or_else(masks)
                .map_or(Pool::Unconfined, Pool::Step),
            threads_per_core: count(&self.env, "SLURM_THREADS_PER_CORE"),
            need: self.need(),
            role: self.role(),
            cpu_bind: match (by_srun, forced_none) {
                (false, _) => CpuBind::Unset,
                // Slurm does this for the daemons of an MPI launcher.
                (true, true) => CpuBind::Unbound,
                (true, false) => wishes::cpu_bind(&self.env),
            },
            mem_bind: match wishes::mem_bind(&self.env) {
                // sbatch's shows only in the task's variables.
                MemBind::Unset => wishes::mem_bind(task_env),
                given => given,
            },
            offer: briefing.offer.clone(),
        }
    }

    /// What the job's only srun step may trade for. It must hold all the job's GPUs here, or it
    /// could take the cores that a later step needs. `selection` is root's, not a task's.
    pub fn offer(
        &self,
        node: &Node,
        selection: &Selection,
        around: &Surroundings,
    ) -> Option<Offer> {
        let held = self.gpus()?;
        let cards = |gpus: &mut dyn Iterator<Item = GpuIndex>| {
            gpus.map(|gpu| node.gpu(gpu).device_file())
                .collect::<std::collections::BTreeSet<_>>()
                .len()
        };
        let of_job = self
            .env
            .get("SLURM_JOB_GPUS")
            .map(|list| list.split(',').count());
        let holds_all = held == node.gpus.len()
            || (around.sees_jobs_devices && held == cards(&mut selection.openable.iter().copied()))
            // The variable describes the node that the job's script runs on.
            || (around.has_script && of_job == Some(held))
            // An srun that made its own job asked for the job's GPUs.
            || (!around.sees_jobs_devices && !around.has_script && of_job.is_none() && self.kind == Kind::Srun(0));
        (holds_all && matches!(self.kind, Kind::Srun(_))).then(|| Offer {
            step: around.step.clone(),
            job: around.job.clone(),
            job_is_fixed: around.has_script || of_job.is_some() || around.step != around.job,
            keep_local: wishes::gpus_may_be_uneven(&self.env),
        })
    }

    /// Unsets what Slurm said of a binding that no longer holds, or that a script inherited.
    pub fn stale_binding(&self, moved: bool) -> Changes {
        let stale = match self.kind {
            // Slurm writes all four variables. `SLURM_CPU_BIND` alone is the user's wish for sruns.
            Kind::Batch | Kind::Interactive => self.env.contains_key("SLURM_CPU_BIND_TYPE"),
            _ => moved,
        };
        env::unset(env::CPU_BIND.into_iter().filter(|_| stale))
    }

    /// A user who never asked for the plugin, and has set `HIP_VISIBLE_DEVICES`, keeps their masks.
    /// Slurm never writes that one, and renumbering would unset it.
    pub fn sparing_own_masks(&self, policy: Policy, user_gave_spec: bool) -> Policy {
        match !user_gave_spec && self.env.contains_key(env::HIP) {
            true => Policy {
                visible: Visible::Keep,
                ..policy
            },
            false => policy,
        }
    }

    fn gpus(&self) -> Option<usize> {
        count(&self.env, "SLURM_GPUS_ON_NODE")
    }

    fn need(&self) -> Need {
        // A script's item is all of the job's CPUs. On 22.05 an srun's is 1 under `#SBATCH -c`.
        let item = (matches!(self.kind, Kind::Srun(_)) && self.cpus_per_task > 1)
            .then_some(self.cpus_per_task);
        let typed = count(&self.env, "SLURM_CPUS_PER_TASK");
        match (
            count(&self.env, "SLURM_CPUS_PER_GPU").filter(|_| typed.is_none()),
            item.or(typed),
        ) {
            (Some(each), _) => Need::PerGpu(each * self.gpus().unwrap_or(1) / self.tasks.max(1)),
            (None, Some(cpus)) => Need::PerTask(cpus),
            (None, None) => Need::Unstated,
        }
    }

    fn role(&self) -> Role {
        let at_most_one = |name: &&str| count(&self.env, name).is_none_or(|count| count == 1);
        let sizes = [
            "SLURM_JOB_NUM_NODES",
            "SLURM_GPUS_ON_NODE",
            "SLURM_NTASKS",
            "SLURM_NTASKS_PER_NODE",
            "SLURM_NTASKS_PER_GPU",
            "SLURM_HET_SIZE",
        ];
        match self.kind {
            Kind::Srun(_) => Role::Worker,
            Kind::Batch if sizes.iter().all(at_most_one) => Role::Script,
            _ => Role::Launcher,
        }
    }
}

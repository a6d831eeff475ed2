//! From what Slurm says of a step to the planner's request.

use itertools::Itertools;

use super::finding::JOB_BINDS;
use super::flags;
use super::srun::{BINDING_HINT, CHILDREN_HINT, LAUNCHER_HINT, OVERLAP_HINT};
use crate::config::{Job, Settings};
use crate::node::{GpuIndex, Node};
use crate::numbering;
use crate::numbering::VisibleGpus;
use crate::plan::{CommandKind, CpuBind, CpuRequest, MemBind, Pool, ProcessRole, Request, Task};
use crate::script::{CommandSigns, GpuAssignment, KindDecision};
use crate::sys::{Changes, CpuSet, Env, env};
use flags::count;

/// The variable in which a job's SPEC reaches its script, and every program started from there.
pub const JOB_SPEC: &str = "SLURM_SPANK__SLURM_SPANK_OPTION_gpu_affinity_gpu_affinity";

/// The variable in which the plugin passes srun's own SPEC to the step's programs.
pub const STEP_SPEC: &str = "SLURM_GPU_AFFINITY_SPEC";

/// All the variables that [`grants_gpus`] reads.
pub const GPU_VARIABLES: [&str; 4] = [
    "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    numbering::CUDA,
];

/// Whether Slurm gave the step that has these variables a GPU, or a share of one.
pub fn grants_gpus(env: &Env) -> bool {
    let [gpus, shards, mps_share, mask] = GPU_VARIABLES;
    count(env, gpus).is_some()
        || count(env, shards).is_some()
        || (env.contains_key(mps_share) && env.contains_key(mask))
}

/// The kind of a step, which its id tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepType {
    /// Started by srun.
    Srun(u32),
    /// The job's script.
    Batch,
    /// salloc's shell.
    Interactive,
    /// The container for adopted processes, or any other step that starts no task of the user's.
    Extern,
}

impl StepType {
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
    pub kind: StepType,
    /// `S_JOB_NNODES`: the step's nodes.
    pub nodes: u32,
    /// `S_JOB_LOCAL_TASK_COUNT`.
    pub tasks: usize,
    /// `S_STEP_CPUS_PER_TASK`.
    pub cpus_per_task: usize,
    /// The step's variables in `init_post_opt`.
    pub env: Env,
}

impl Step {
    /// Whether Slurm gave the step a GPU, or a share of one.
    pub fn has_gpus(&self) -> bool {
        grants_gpus(&self.env)
    }

    /// What follows the job's number in the step's id, as sacct prints it.
    pub fn name(&self) -> String {
        match self.kind {
            StepType::Srun(id) => id.to_string(),
            StepType::Batch => "batch".into(),
            StepType::Interactive => "interactive".into(),
            StepType::Extern => "extern".into(),
        }
    }

    /// The step's job, as its variables describe it. The user's name is left out, since no variable is trusted for it.
    pub fn job_by_variables(&self) -> Job {
        Job {
            id: Some(self.job),
            ..Job::from_env(&self.env)
        }
    }

    /// Whether it is certain that srun was given `--overlap`.
    pub fn overlaps(&self) -> bool {
        self.env.contains_key(OVERLAP_HINT)
    }

    /// Whether a task ends only once its cgroup is empty, so that a watcher there would hold it open.
    pub fn waits_for_children(&self) -> bool {
        self.env.contains_key(CHILDREN_HINT)
    }

    /// Whether the step keeps Slurm's cores because its job's script binds itself. A later step of that
    /// script may name the cores that a trade would take.
    pub fn spares_siblings(&self, settings: &Settings) -> bool {
        !settings.mode.is_hard() && self.env.contains_key(JOB_BINDS)
    }

    /// The step's kind, given the signs in its command and the GPUs that a task sees.
    pub fn judge(
        &self,
        finding: &CommandSigns,
        settings: &Settings,
        visible: &VisibleGpus,
        gpus_are_bound: bool,
    ) -> KindDecision {
        let tasks = if gpus_are_bound { 1 } else { self.tasks };
        let mut circumstances = GpuAssignment::of(tasks, visible.gpus.len());
        circumstances.has_users_mask = visible.has_users_mask;
        finding.judge(settings, circumstances)
    }

    /// Whether `auto` leaves the order of the CPUs to a `--distribution` that the user typed.
    pub(super) fn keeps_distribution(&self, settings: &Settings) -> bool {
        let is_typed =
            matches!(self.kind, StepType::Srun(_)) && flags::cpu_distribution(&self.env).is_some();
        is_typed && !settings.mode.is_hard()
    }

    /// Whether Slurm may have bound GPUs to each task, so that no task can tell the other tasks' GPUs by itself.
    pub fn needs_gpu_exchange(&self, task_env: &Env) -> bool {
        let hinted = self
            .env
            .get(BINDING_HINT)
            .and_then(|hint| flags::gpu_binding(hint));
        self.tasks > 1 && (flags::binds_gpus(task_env) || hinted.is_some())
    }

    /// The planner's request, given each task's GPUs and CPUs, and the step's cpuset. `task_env` is
    /// empty if the tasks have no variables of their own yet.
    pub fn plan_request(
        &self,
        gpus: Vec<Vec<GpuIndex>>,
        held: &[CpuSet],
        cpuset: Option<&CpuSet>,
        task_env: &Env,
    ) -> Request {
        let by_srun = matches!(self.kind, StepType::Srun(_));
        // Without a cpuset, only task/affinity's CPU masks say which CPUs are the step's. They count only if
        // the tasks really have those masks, since the variable can be inherited.
        let masks = || {
            flags::slurms_masks(task_env).filter(|masks| by_srun && *masks == held.iter().collect())
        };
        let forced_none = self.tasks == 1
            && task_env
                .get("SLURM_CPU_BIND_TYPE")
                .is_some_and(|kind| kind == "none");
        Request {
            tasks: gpus
                .into_iter()
                .zip(held)
                .map(|(gpus, cpus)| Task {
                    gpus,
                    cpus: cpus.clone(),
                })
                .collect(),
            pool: cpuset
                .cloned()
                .or_else(masks)
                .map_or(Pool::Unconfined, Pool::Step),
            threads_per_core: count(&self.env, "SLURM_THREADS_PER_CORE"),
            whole_cores: flags::binds_whole_cores(&self.env),
            need: self.need(),
            role: self.role(),
            handling: CommandKind::Plain,
            cpu_bind: if !by_srun {
                CpuBind::Unset
            } else if forced_none {
                // Slurm does this for the daemons of an MPI launcher.
                CpuBind::Unbound
            } else {
                flags::cpu_bind(&self.env)
            },
            mem_bind: match flags::mem_bind(&self.env) {
                MemBind::Unset if self.has_forced_mem_bind(task_env) => MemBind::Unset,
                // A `--mem-bind` that was given to sbatch shows only in the task's variables.
                MemBind::Unset => flags::mem_bind(task_env),
                given => given,
            },
            tradable: None,
        }
    }

    /// Unsets Slurm's variables about a CPU binding, if the task was moved or a script only inherited them.
    pub fn stale_binding(&self, moved: bool) -> Changes {
        let stale = match self.kind {
            // Slurm writes all four variables. If only `SLURM_CPU_BIND` is set, the user set it for later sruns.
            StepType::Batch | StepType::Interactive => self.env.contains_key("SLURM_CPU_BIND_TYPE"),
            _ => moved,
        };
        if stale {
            env::unset(env::CPU_BIND)
        } else {
            Changes::new()
        }
    }

    /// Later releases give an interactive step and an MPI launcher's daemons `--mem-bind=none`.
    fn has_forced_mem_bind(&self, task_env: &Env) -> bool {
        (self.kind == StepType::Interactive || self.is_proxy())
            && flags::mem_bind(&self.env) == MemBind::Unset
            && (task_env.get("SLURM_MEM_BIND_TYPE")).is_some_and(|kind| kind == "none")
    }

    /// Unsets a `--mem-bind` of Slurm's own, which `exec` and a nested srun would take for the user's.
    pub(crate) fn forced_mem_bind(&self, task_env: &Env) -> Changes {
        if self.has_forced_mem_bind(task_env) {
            env::unset(env::MEM_BIND)
        } else {
            Changes::new()
        }
    }

    /// How many GPUs Slurm gave the step on this node.
    pub fn gpu_count(&self) -> Option<usize> {
        count(&self.env, "SLURM_GPUS_ON_NODE")
    }

    /// Treats the step as if Slurm had given it all the node's GPUs. The step's programs see no change.
    pub fn take_all_gpus(&mut self, node: &Node) {
        // As in Slurm's count, the tiles of a card are one.
        let cards = (node.gpus.iter()).map(|gpu| (gpu.pci.address, gpu.device_file()));
        let count = cards.dedup().count().to_string();
        self.env.insert("SLURM_GPUS_ON_NODE".into(), count);
    }

    /// Whether Slurm gave the step's job at least as many CPUs here as the node has.
    pub fn job_holds(&self, node_cpus: &CpuSet) -> bool {
        // A list such as `16(x2),8`. A step is not told which entry is this node's.
        let of_entry = |entry: &str| entry.split('(').next()?.parse::<usize>().ok();
        let fewest = (self.env.get("SLURM_JOB_CPUS_PER_NODE"))
            .and_then(|list| list.split(',').map(of_entry).min()?);
        fewest.is_some_and(|count| count >= node_cpus.len())
    }

    fn need(&self) -> CpuRequest {
        let typed = count(&self.env, "SLURM_CPUS_PER_TASK");
        if typed.is_none()
            && let Some(each) = count(&self.env, "SLURM_CPUS_PER_GPU")
        {
            return CpuRequest::PerGpu(each * self.gpu_count().unwrap_or(1) / self.tasks.max(1));
        }
        // For a script, `S_STEP_CPUS_PER_TASK` is all the job's CPUs. For an srun on 22.05, it is 1 under `#SBATCH -c`.
        if matches!(self.kind, StepType::Srun(_)) && self.cpus_per_task > 1 {
            return CpuRequest::PerTask(self.cpus_per_task);
        }
        typed.map_or(CpuRequest::Unstated, CpuRequest::PerTask)
    }

    /// Whether the step runs the daemons of an MPI launcher.
    fn is_proxy(&self) -> bool {
        [LAUNCHER_HINT, "SLURM_EXTERNAL_LAUNCHER"]
            .iter()
            .any(|name| self.env.contains_key(*name))
    }

    fn role(&self) -> ProcessRole {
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
            StepType::Srun(_) if self.is_proxy() => ProcessRole::Launcher,
            StepType::Srun(_) => ProcessRole::Task,
            StepType::Batch if sizes.iter().all(at_most_one) => ProcessRole::Script,
            _ => ProcessRole::Launcher,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_holds_the_node_only_if_it_does_on_each_of_its_nodes() {
        for (list, expected) in [
            ("16", true),
            ("32,16(x4)", true),
            ("16(x4),8", false),
            ("16,x", false),
        ] {
            let step = Step {
                job: 1,
                kind: StepType::Srun(0),
                nodes: 1,
                tasks: 1,
                cpus_per_task: 1,
                env: Env::from([("SLURM_JOB_CPUS_PER_NODE".into(), list.into())]),
            };
            assert_eq!(step.job_holds(&(0..16).collect()), expected, "{list}");
        }
    }

    #[test]
    fn a_mem_bind_of_none_is_slurms_own_only_where_slurm_forces_it() {
        let env = |pairs: &[(&str, &str)]| -> Env {
            pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect()
        };
        let none = ("SLURM_MEM_BIND", "quiet,none");
        let task_env = env(&[none, ("SLURM_MEM_BIND_TYPE", "none")]);
        let proxy = (LAUNCHER_HINT, "yes");
        for (kind, typed, expected, unset) in [
            (StepType::Interactive, &[][..], MemBind::Unset, 4),
            (StepType::Srun(0), &[proxy], MemBind::Unset, 4),
            (StepType::Srun(0), &[proxy, none], MemBind::Fixed, 0),
            (StepType::Interactive, &[none], MemBind::Fixed, 0),
            (StepType::Srun(0), &[], MemBind::Fixed, 0),
        ] {
            let step = Step {
                job: 1,
                kind,
                nodes: 1,
                tasks: 1,
                cpus_per_task: 1,
                env: env(typed),
            };
            let request = step.plan_request(vec![vec![]], &[CpuSet::default()], None, &task_env);
            let found = (request.mem_bind, step.forced_mem_bind(&task_env).len());
            assert_eq!(found, (expected, unset), "{kind:?} {typed:?}");
        }
    }
}

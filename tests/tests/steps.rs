//! What the plugin makes of a step's items and variables. Each row is what a plugin in
//! `init_post_opt` and `task_init` recorded under real Slurm, less the variables that nothing reads.
//! `GPU_AFFINITY_*` are the hints that srun adds.

use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::plan::{CpuBind, CpuRequest, ProcessRole};
use gpu_affinity_core::slurm::{Step, StepType};
use gpu_affinity_core::sys::{CpuSet, Env};

const BATCH: u32 = 0xffff_fffb;

struct Row {
    command: &'static str,
    release: &'static str,
    /// `S_JOB_STEPID`, `S_JOB_LOCAL_TASK_COUNT` and `S_STEP_CPUS_PER_TASK`.
    items: (u32, usize, usize),
    /// Before the fork, without their `SLURM_`.
    variables: &'static str,
    /// `SLURMD_TRES_BIND` in the task.
    gpu_bind: Option<&'static str>,
    /// The need, the role, the user's binding, and whether tasks must tell each other their GPUs.
    expected: (CpuRequest, ProcessRole, CpuBind, bool),
}

use CpuBind::{Unbound, Unset};
use CpuRequest::{PerGpu, PerTask, Unstated};
use ProcessRole::{Launcher, Script};

#[rustfmt::skip]
const ROWS: [Row; 18] = [
    Row { command: "srun -n4 --gpus=4", release: "both", items: (0, 4, 1),
          variables: "NTASKS=4 JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: None, expected: (Unstated, ProcessRole::Task, Unset, false) },
    Row { command: "srun -n4 -c2 --gpus-per-task=1", release: "22.05", items: (0, 4, 2),
          variables: "NTASKS=4 CPUS_PER_TASK=2 JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: Some("gpu:per_task:1"), expected: (PerTask(2), ProcessRole::Task, Unset, true) },
    Row { command: "srun -n4 -c2 --gpus-per-task=1", release: "24.11", items: (0, 4, 2),
          variables: "TRES_BIND=gres/gpu:per_task:1 NTASKS=4 CPUS_PER_TASK=2 JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: Some("gres/gpu:per_task:1"), expected: (PerTask(2), ProcessRole::Task, Unset, true) },
    Row { command: "srun -n4 --gpus=4 --cpus-per-gpu=2 --gpu-bind=closest", release: "22.05", items: (0, 4, 1),
          variables: "GPU_AFFINITY_GPU_BIND=closest NTASKS=4 JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: Some("gpu:closest"), expected: (Unstated, ProcessRole::Task, Unset, true) },
    Row { command: "srun -n4 --gpus=4 --cpus-per-gpu=2 --gpu-bind=closest", release: "24.11", items: (0, 4, 2),
          variables: "CPUS_PER_GPU=2 TRES_BIND=gres/gpu:closest GPU_AFFINITY_GPU_BIND=closest NTASKS=4 JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: Some("gres/gpu:closest"), expected: (PerGpu(2), ProcessRole::Task, Unset, true) },
    Row { command: "srun -n4 --gpus=4 --hint=nomultithread", release: "both", items: (0, 4, 1),
          variables: "NTASKS=4 CPU_BIND=quiet,threads CPU_BIND_TYPE=threads JOB_NUM_NODES=1 THREADS_PER_CORE=1 GPUS_ON_NODE=4",
          gpu_bind: None, expected: (Unstated, ProcessRole::Task, Unset, false) },
    Row { command: "srun -n8 --ntasks-per-gpu=2 --cpu-bind=cores", release: "22.05", items: (0, 8, 1),
          variables: "NTASKS=8 CPU_BIND=quiet,corescores CPU_BIND_TYPE=cores JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: Some("gpu:single:2"), expected: (Unstated, ProcessRole::Task, Unset, true) },
    Row { command: "srun -n8 --ntasks-per-gpu=2 --cpu-bind=cores", release: "24.11", items: (0, 8, 1),
          variables: "TRES_BIND=gres/gpu:single:2 NTASKS=8 CPU_BIND=quiet,cores CPU_BIND_TYPE=cores JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: Some("gres/gpu:single:2"), expected: (Unstated, ProcessRole::Task, Unset, true) },
    Row { command: "sbatch -n4 -c4 --gpus=4", release: "both", items: (BATCH, 1, 16),
          variables: "CPUS_PER_TASK=4 NTASKS=4 JOB_NUM_NODES=1 GPUS_ON_NODE=4",
          gpu_bind: None, expected: (PerTask(4), Launcher, Unset, false) },
    Row { command: "srun in it", release: "22.05", items: (0, 4, 1),
          variables: "JOB_NUM_NODES=1 GPUS_ON_NODE=4 CPUS_PER_TASK=4 NTASKS=4",
          gpu_bind: None, expected: (PerTask(4), ProcessRole::Task, Unset, false) },
    Row { command: "srun in it", release: "24.11", items: (0, 4, 4),
          variables: "JOB_NUM_NODES=1 GPUS_ON_NODE=4 CPUS_PER_TASK=4 NTASKS=4",
          gpu_bind: None, expected: (PerTask(4), ProcessRole::Task, Unset, false) },
    Row { command: "srun -n1 --cpu-bind=none in it", release: "22.05", items: (1, 1, 1),
          variables: "JOB_NUM_NODES=1 GPUS_ON_NODE=4 CPUS_PER_TASK=4 NTASKS=1 CPU_BIND=quiet,none CPU_BIND_TYPE=none",
          gpu_bind: None, expected: (PerTask(4), ProcessRole::Task, Unbound, false) },
    Row { command: "srun -n1 --cpu-bind=none in it", release: "24.11", items: (1, 1, 4),
          variables: "JOB_NUM_NODES=1 GPUS_ON_NODE=4 CPUS_PER_TASK=4 NTASKS=1 CPU_BIND=quiet,none CPU_BIND_TYPE=none",
          gpu_bind: None, expected: (PerTask(4), ProcessRole::Task, Unbound, false) },
    Row { command: "sbatch -c4 --gpus=1", release: "both", items: (BATCH, 1, 4),
          variables: "CPUS_PER_TASK=4 JOB_NUM_NODES=1 GPUS_ON_NODE=1",
          gpu_bind: None, expected: (PerTask(4), Script, Unset, false) },
    Row { command: "srun -n1 --external-launcher in it", release: "24.11", items: (0, 1, 4),
          variables: "GPU_AFFINITY_LAUNCHER=yes JOB_NUM_NODES=1 GPUS_ON_NODE=1 CPUS_PER_TASK=4 NTASKS=1",
          gpu_bind: None, expected: (PerTask(4), Launcher, Unset, false) },
    Row { command: "sbatch -n2 --gpus=2 --cpus-per-gpu=4", release: "both", items: (BATCH, 1, 8),
          variables: "CPUS_PER_GPU=4 NTASKS=2 JOB_NUM_NODES=1 GPUS_ON_NODE=2",
          gpu_bind: None, expected: (PerGpu(8), Launcher, Unset, false) },
    Row { command: "srun in it", release: "22.05", items: (0, 2, 1),
          variables: "JOB_NUM_NODES=1 GPUS_ON_NODE=2 CPUS_PER_GPU=4 NTASKS=2",
          gpu_bind: None, expected: (PerGpu(4), ProcessRole::Task, Unset, false) },
    Row { command: "srun in it", release: "24.11", items: (0, 2, 4),
          variables: "CPUS_PER_GPU=4 JOB_NUM_NODES=1 GPUS_ON_NODE=2 NTASKS=2",
          gpu_bind: None, expected: (PerGpu(4), ProcessRole::Task, Unset, false) },
];

#[test]
fn recorded_steps_give_their_need_role_and_binding() {
    for row in ROWS {
        let pair = |word: &str| {
            word.split_once('=')
                .map(|(name, value)| (format!("SLURM_{name}"), value.to_owned()))
        };
        let (id, tasks, cpus_per_task) = row.items;
        let env = row.variables.split(' ').filter_map(pair).collect();
        let step = Step {
            job: 1,
            kind: StepType::from_id(id),
            nodes: 1,
            tasks,
            cpus_per_task,
            env,
        };
        let in_task = Env::from_iter(
            row.gpu_bind
                .map(|bind| ("SLURMD_TRES_BIND".into(), bind.into())),
        );
        let request = step.plan_request(
            vec![vec![GpuIndex(0)]; tasks],
            &vec![CpuSet::default(); tasks],
            None,
            &in_task,
        );
        assert!(step.has_gpus());
        assert_eq!(
            (
                request.need,
                request.role,
                request.cpu_bind,
                step.needs_gpu_exchange(&in_task)
            ),
            row.expected,
            "{} on {}",
            row.command,
            row.release
        );
    }
}

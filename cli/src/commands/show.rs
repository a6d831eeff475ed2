//! `gpu-affinity show`: a task's real binding, from the kernel and its variables.

use gpu_affinity_core::config::Spec;
use gpu_affinity_core::node::NicIndex;
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::numbering::{self, Masks, OWN_DEVICES, VisibleGpus, device_numbers};
use gpu_affinity_core::place::report::{MemoryRow, TaskRow};
use gpu_affinity_core::plan::{Locality, NumaIndex, Placement};
use gpu_affinity_core::sys::{Changes, Env, bind, list, memory};
use gpu_affinity_core::worker::{Launcher, LocalRank};

use crate::input::process::{openable, own_env, parse_spec, settings_in_job};
use crate::input::source::Source;
use crate::outcome::Failure;
use crate::render::tasks::print_tasks;

/// The variables that are shown in addition to those that number the GPUs.
const ALSO_SHOWN: [&str; 3] = [
    "UCX_NET_DEVICES",
    "NCCL_IB_HCA",
    "CUDA_DEVICE_MAX_CONNECTIONS",
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// As for srun; `within=` says what counts as local
    #[arg(long, value_name = "SPEC", value_parser = parse_spec)]
    gpu_affinity: Option<Spec>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Prints this process's binding. Exits 1 if it has a GPU and is not known to be next to it.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let env = own_env();
    let site = source.site()?;
    let node = source.machine(&site, &env)?;
    let openable = openable(source, &node);
    let has_gpus = openable.as_ref().is_none_or(|gpus| !gpus.is_empty());
    let visible = VisibleGpus::read(&node, openable, &env, Masks::All);
    let worker = LocalRank::find(&env).ok();
    let gpus = own_gpus(&node, &visible, &env, worker);

    let cpus = bind::cpus_of(0).map_err(Failure::input)?;
    let machine = NumaIndex::new(&node);
    let within = settings_in_job(&site, &env, args.gpu_affinity.as_ref()).within;
    let locality = machine.locality(&gpus, &cpus);
    let verdict = if !has_gpus {
        "this task can open no GPU".to_owned()
    } else if gpus.is_empty() {
        "not local: the variables select no GPU, or it is not certain which one they select"
            .to_owned()
    } else if locality == Locality::Unknown {
        "not known to be local: the firmware does not say which CPUs are next to the GPU".to_owned()
    } else if locality.is_within(within) {
        "local: every CPU is next to the task's GPU".to_owned()
    } else {
        format!(
            "not local: the CPUs next to the task's GPU are {}",
            machine.local_cpus(&gpus, within)
        )
    };
    let devices = device_numbers(&node, &visible.openable, &env, &gpus).map(list);
    let placement = Placement {
        gpus,
        cpus,
        locality,
        local: locality.is_within(within),
        memory: Default::default(),
        nics: nics(&node, &env),
    };
    let variables: Changes = numbering::variables()
        .chain(ALSO_SHOWN)
        .map(|name| (name.to_owned(), env.get(name).cloned()))
        .collect();
    let mut row = TaskRow::new(
        &node,
        worker.map_or(0, |worker| worker.rank),
        &placement,
        variables,
    );
    row.devices = devices;
    // A container may forbid the call.
    row.memory = MemoryRow::new(memory::get().ok().as_ref());
    print_tasks(&[row], &[verdict], Default::default(), args.json)?;
    if placement.local || !has_gpus {
        Ok(())
    } else {
        Err(Failure::refused(""))
    }
}

/// This process's GPUs: those that the plugin or `exec` named, or else those that a program would pick by its rank.
fn own_gpus(
    node: &Node,
    visible: &VisibleGpus,
    env: &Env,
    worker: Option<LocalRank>,
) -> Vec<GpuIndex> {
    let shown = visible.by_device_number(node, env);
    let named = env.get(OWN_DEVICES).and_then(|numbers| {
        numbers
            .split(',')
            .map(|number| shown.get(number.parse::<usize>().ok()?).copied())
            .collect::<Option<Vec<_>>>()
    });
    let mut own = match (named, worker) {
        // If a worker of torchrun or mpirun sees several named devices, they were named for its whole launcher.
        (Some(named), _)
            if named.len() == 1
                || worker.is_none_or(|worker| worker.launcher == Launcher::Slurm) =>
        {
            named
        }
        (_, Some(worker)) if !worker.has_own_gpus => {
            let mut each = worker.gpus_of_each(&shown);
            each.swap_remove(worker.rank % each.len())
        }
        _ => shown,
    };
    own.sort_unstable();
    own
}

/// The network ports that this process's variables name.
fn nics(node: &Node, env: &Env) -> Vec<NicIndex> {
    let named = env
        .get("UCX_NET_DEVICES")
        .or(env.get("GPU_AFFINITY_NICS"))
        .map_or("", String::as_str);
    let is_named = |&at: &usize| named.split(',').any(|it| it == node.nics[at].to_string());
    (0..node.nics.len())
        .filter(is_named)
        .map(NicIndex)
        .collect()
}

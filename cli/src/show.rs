//! `gpu-affinity show`: a task's real binding, from the kernel and its variables.

use gpu_affinity_core::bind;
use gpu_affinity_core::config::{Policy, Spec};
use gpu_affinity_core::env::{self, Changes, Env, list};
use gpu_affinity_core::node::{GpuIndex, Node, Vendor};
use gpu_affinity_core::plan::{Locality, Map, NicIndex, Placement, deal};
use gpu_affinity_core::report::TaskRow;
use gpu_affinity_core::step::{Launcher, Masks, Selection, Worker, device_numbers, runtime_view};

use crate::outcome::Failure;
use crate::source::Source;
use crate::tasks::{machine_for, openable, own_env, print_tasks};

const REPORTED: [&str; 9] = [
    env::CUDA,
    env::CUDA_ORDER,
    env::ROCR,
    env::HIP,
    env::ORDINAL,
    env::ZE,
    "UCX_NET_DEVICES",
    "NCCL_IB_HCA",
    "CUDA_DEVICE_MAX_CONNECTIONS",
];

/// The options of `show`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// As for srun; `within=` says what counts as local
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    gpu_affinity: Spec,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Prints this process's binding. Exits 1 if it has a GPU and is not known to be next to it.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let env = own_env();
    let node = machine_for(source, &source.site()?, &env)?;
    let openable = openable(source, &node);
    let has_gpus = openable.as_ref().is_none_or(|gpus| !gpus.is_empty());
    let selection = Selection::read(&node, openable, &env, Masks::All);
    let worker = Worker::find(&env).ok();
    let gpus = own_gpus(&node, &selection, &env, worker);

    let cpus = bind::cpus_of(0).map_err(Failure::input)?;
    let (map, within) = (
        Map::new(&node),
        args.gpu_affinity.over(Policy::default()).within,
    );
    let locality = map.locality(&gpus, &cpus);
    let verdict = match locality {
        _ if !has_gpus => "this task can open no GPU".to_owned(),
        _ if gpus.is_empty() => {
            "not local: the variables select no GPU, or which is not certain".to_owned()
        }
        Locality::Unknown => {
            "not known to be local: the firmware does not say which CPUs are next to the GPU"
                .to_owned()
        }
        _ if locality.is_within(within) => "local: every CPU is next to the task's GPU".to_owned(),
        _ => format!(
            "not local: the CPUs next to the task's GPU are {}",
            map.local_cpus(&gpus, within)
        ),
    };
    let devices = device_numbers(&node, &selection.openable, &env, &gpus).map(list);
    let memory = bind::memory()
        .map_err(|error| Failure::input(format!("cannot read the memory policy: {error}")))?;
    let placement = Placement {
        gpus,
        cpus,
        locality,
        local: locality.is_within(within),
        memory,
        nics: nics(&node, &env),
    };
    let variables: Changes = REPORTED
        .iter()
        .map(|&name| (name.to_owned(), env.get(name).cloned()))
        .collect();
    let mut row = TaskRow::new(
        &node,
        worker.map_or(0, |worker| worker.rank),
        &placement,
        variables,
    );
    row.devices = devices;
    print_tasks(&[row], &[verdict], args.json)?;
    if placement.local || !has_gpus {
        Ok(())
    } else {
        Err(Failure::refused(""))
    }
}

/// The devices that the plugin or `exec` named, else those that a program would pick by its rank.
fn own_gpus(
    node: &Node,
    selection: &Selection,
    env: &Env,
    worker: Option<Worker>,
) -> Vec<GpuIndex> {
    let of = |vendor| {
        selection
            .gpus
            .iter()
            .any(|&gpu| node.gpu(gpu).vendor() == vendor)
    };
    let view = |vendor| runtime_view(node, &selection.openable, env, vendor);
    let views: Option<Vec<_>> = Vendor::ALL
        .into_iter()
        .filter(|&vendor| of(vendor))
        .map(view)
        .collect();
    // MIG instances have no view of their own here, and go by their parents.
    let shown = views.map_or_else(|| selection.gpus.clone(), |views| views.concat());
    let named = env.get("GPU_AFFINITY_DEVICES").and_then(|numbers| {
        numbers
            .split(',')
            .map(|number| shown.get(number.parse::<usize>().ok()?).copied())
            .collect::<Option<Vec<_>>>()
    });
    let mut own = match (named, worker) {
        // Several devices, seen by the worker of another launcher, were named for that launcher.
        (Some(named), _)
            if named.len() == 1
                || worker.is_none_or(|worker| worker.launcher == Launcher::Slurm) =>
        {
            named
        }
        (_, Some(worker)) if !worker.has_own_gpus => {
            deal(&shown, worker.count(shown.len())).swap_remove(worker.rank)
        }
        _ => shown,
    };
    own.sort_unstable();
    own
}

fn nics(node: &Node, env: &Env) -> Vec<NicIndex> {
    let named = env
        .get("UCX_NET_DEVICES")
        .or(env.get("GPU_AFFINITY_NICS"))
        .map_or("", String::as_str);
    let is_named = |&index: &usize| {
        named
            .split(',')
            .any(|name| name == node.nics[index].to_string())
    };
    (0..node.nics.len())
        .filter(is_named)
        .map(NicIndex)
        .collect()
}

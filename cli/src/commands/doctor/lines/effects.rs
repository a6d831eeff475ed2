//! Warnings of how the suggested lines would affect the requests that users make today.

use gpu_affinity_core::sys::CpuSet;

use crate::commands::doctor::node::devices::Device;
use crate::commands::doctor::node::layout::{Geometry, Layout};
use crate::commands::doctor::node::{Host, Setup};
use crate::commands::doctor::release;

/// A request that stops working, and a spelling that works.
type Respelling = (String, String);

const MISCOUNTS_KEPT_CORES: [&str; 3] = [
    "This Slurm miscounts kept cores. A job that needs more than those of its own GPUs may be refused,",
    "or get too few CPUs, or get more GPUs than it asked for. No spelling was found that avoids all three.",
    "Leave out RestrictedCoresPerGPU= until you run Slurm 25.11, unless every job fits its kept cores.",
];

/// The node as a job's request sees it, once the lines are applied.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub gpus: u32,
    /// The node's CPUs, without those of specialised cores.
    pub cpus: u32,
    /// The CPUs for each GPU on its own socket, on the socket where that number is lowest.
    pub near_cpus: u32,
    /// The CPUs that a job with one GPU can have on that GPU's socket, on the socket where that number is lowest.
    pub socket_cpus: u32,
    /// Slurm's CPUs in each core.
    pub threads: u32,
    /// The CPUs that `RestrictedCoresPerGPU=` reserves for each GPU.
    pub kept_cpus: u32,
    /// Whether some socket has no GPU.
    pub is_sparse: bool,
}

impl Capacity {
    pub fn of(setup: &Setup, restricted_cores: u32) -> Self {
        let (layout, geometry) = (setup.layout, setup.layout.declared);
        let each = (geometry.cpus / geometry.cores()).max(1);
        let usable = &layout.all() - &layout.specialised(setup.host);
        // Slurm ties a GPU to the first socket of its cores, unless it has them all.
        let home_of = |device: &Device| {
            if let Some(Ok(cores)) = device.cores.as_deref().map(str::parse::<CpuSet>)
                && cores != layout.all()
                && let Some(first) = cores.iter().next()
            {
                return geometry.socket(first / geometry.per_socket);
            }
            layout.all()
        };
        let homes: Vec<CpuSet> = setup.devices.iter().map(home_of).collect();
        let cores = |home: &CpuSet| (home & &usable).len() as u32;
        let gpus = |home: &CpuSet| homes.iter().filter(|it| *it == home).count() as u32;
        let share = |home| cores(home) / gpus(home);
        let unkept = |home| cores(home).saturating_sub((gpus(home) - 1) * restricted_cores);
        Self {
            gpus: homes.len() as u32,
            cpus: usable.len() as u32 * each,
            near_cpus: homes.iter().map(share).min().unwrap_or(0) * each,
            socket_cpus: homes.iter().map(unkept).min().unwrap_or(0) * each,
            threads: each,
            kept_cpus: restricted_cores * each,
            is_sparse: (usable.iter()).any(|core| !homes.iter().any(|home| home.contains(core))),
        }
    }
}

/// The requests that break because they need more CPUs than their GPUs' sockets have. Slurm first tries a job on
/// those sockets alone. It then finds the cores of the other sockets only if the request fixes the number of tasks
/// on each node.
fn beyond_near_cpus(host: &Host, node: Capacity, has_script: bool) -> Vec<Respelling> {
    let (gpus, cpus) = (node.gpus, node.cpus / node.gpus.max(1));
    if cpus <= node.near_cpus || gpus < 2 {
        return Vec::new();
    }
    let by_gpu = (
        format!("--gpus={gpus} --cpus-per-gpu={cpus}"),
        format!("-N1 --gpus-per-node={gpus} --cpus-per-gpu={cpus}"),
    );
    if has_script {
        return if host.release < release::FAR_CPUS_PER_GPU {
            vec![by_gpu]
        } else {
            Vec::new()
        };
    }
    let on_one_node = [
        format!("-n{gpus} -c{cpus} --gpus={gpus}"),
        format!("-n{gpus} -c{cpus} --gpus-per-task=1"),
        format!("-n{gpus} -c{cpus} --gres=gpu:{gpus}"),
    ];
    let on_two_nodes = (
        format!("-N2 -n{0} -c{cpus} --gpus={0}", 2 * gpus),
        format!("-N2 --ntasks-per-node={gpus} -c{cpus} --gpus={}", 2 * gpus),
    );
    let pinned = on_one_node.map(|request| (request.clone(), format!("-N1 {request}")));
    pinned.into_iter().chain([by_gpu, on_two_nodes]).collect()
}

/// The requests that break because the sockets become smaller.
fn by_socket(host: &Host, old: Geometry, new: Geometry, node: Capacity) -> Vec<Respelling> {
    let whole_node = |it: Geometry| {
        format!(
            "-N1 --sockets-per-node={} --cores-per-socket={}",
            it.sockets, it.per_socket
        )
    };
    let socket_cpus = old.per_socket * (new.cpus / new.cores()).max(1);
    let one_socket = format!("-n1 -c{socket_cpus} --gpus=1");
    let is_default = host.release >= release::ENFORCE_BINDING_SETTING
        && host
            .cluster
            .lists("SelectTypeParameters", "ENFORCE_BINDING_GRES");
    let enforced = if is_default {
        (
            one_socket.clone(),
            format!("{one_socket} --gres-flags=disable-binding"),
        )
    } else {
        (
            format!("{one_socket} --gres-flags=enforce-binding"),
            one_socket,
        )
    };
    // Where cores are kept for GPUs, a job has them only with their GPUs or with the whole node.
    let respelt = if node.kept_cpus == 0 {
        whole_node(new)
    } else {
        "-N1 --exclusive".into()
    };
    let can_be_had = socket_cpus + node.gpus.saturating_sub(1) * node.kept_cpus <= node.cpus;
    let mut respellings = vec![(whole_node(old), respelt)];
    if can_be_had {
        respellings.push(enforced);
    }
    respellings
}

/// Warns that a job too large for its GPU's socket gets a core of each socket in turn, unless the cluster
/// distributes in blocks. doctor does not suggest that setting: it changes every job, and brings no more jobs near
/// their GPUs.
fn scattering(host: &Host, new: Geometry, node: Capacity) -> Vec<String> {
    if (host.cluster).lists("SelectTypeParameters", "CR_CORE_DEFAULT_DIST_BLOCK") {
        return Vec::new();
    }
    let cpus = new.per_socket * node.threads;
    vec![
        format!("A job with one GPU and more than {cpus} CPUs will get cores of several sockets, and maybe fewer near ones than today."),
        "Under auto, one near core is enough to drive a GPU. With `-m block:block` a job keeps its cores together.".into(),
    ]
}

/// The requests that break because cores are reserved for GPUs.
fn on_kept_cores(node: Capacity) -> Vec<Respelling> {
    let Capacity { gpus, cpus, .. } = node;
    let without_gpu = (format!("-N1 -n{cpus}"), format!("-N1 -n{cpus} --exclusive"));
    let with_one = (
        format!("-n1 -c{cpus} --gpus=1"),
        format!("-n1 -c{cpus} --gpus={gpus}"),
    );
    if gpus > 1 {
        vec![without_gpu, with_one]
    } else {
        vec![without_gpu]
    }
}

/// The comments that come before the lines. `has_script` is whether the example job_submit.lua
/// comes with them.
pub fn warnings(now: &Layout, then: &Setup, node: Capacity, has_script: bool) -> Vec<String> {
    let (host, old, new) = (then.host, now.declared, then.layout.declared);
    let (mut text, mut respellings) = (Vec::new(), Vec::new());
    if new.cpus != old.cpus {
        text.push(format!(
            "Slurm will count {} CPUs on the node, and not {}.",
            new.cpus, old.cpus
        ));
    }
    if new.threads > old.threads && new.cores() < old.cores() {
        text.push("Jobs will get whole cores, where they got single threads.".into());
    }
    let is_cluster_wide = host.release < release::NODE_PARAMETERS;
    if then.layout.kind != now.kind && is_cluster_wide && host.cluster.records("NodeName").len() > 1
    {
        text.push(
            "SlurmdParameters holds for every node. Run doctor on each other kind of GPU node too."
                .into(),
        );
    }
    if new.per_socket < old.per_socket {
        text.push(
            "Options that count sockets, such as --ntasks-per-socket, will count the new ones."
                .into(),
        );
        text.extend(scattering(host, new, node));
        respellings.extend(by_socket(host, old, new, node));
    }
    if new.per_socket != old.per_socket {
        respellings.splice(..0, beyond_near_cpus(host, node, has_script));
    }
    if node.kept_cpus > host.restricted_cores() * (new.cpus / new.cores()).max(1) {
        let kept = node.kept_cpus;
        let free = node.cpus.saturating_sub(node.gpus * kept);
        text.push(format!(
            "A job can have {free} of the node's {} CPUs, and {kept} more for each of its GPUs.",
            node.cpus
        ));
        if host.release < release::COUNTS_KEPT_CORES {
            text.extend(MISCOUNTS_KEPT_CORES.map(String::from));
        }
        respellings.extend(on_kept_cores(node));
    }
    if !respellings.is_empty() {
        text.push("Slurm may then refuse requests like those on the left, or spread them over more nodes.".into());
        text.push("The spellings on the right work.".into());
    }
    let width = respellings.iter().map(|it| it.0.len()).max().unwrap_or(0);
    let line = |(request, cure): &(_, _)| format!("  {request:width$}  ->  {cure}");
    text.extend(respellings.iter().map(line));
    text
}

//! Whether the GPUs that Slurm names are the ones that a job opens, and its cores are near them.

use gpu_affinity_core::node::Gpu;
use gpu_affinity_core::sys::CpuSet;

use super::devices::{Detected, Device, runtime_order};
use super::gres::Detection;
use super::layout::{Geometry, Layout, SocketKind, crossed_sockets};
use super::{Host, Setup};
use crate::commands::doctor::finding::{Diagnosis, DoctorCheck, USE_LINES};
use crate::commands::doctor::release;

/// The layout that matches the hardware, with sockets of this kind. A count of threads or CPUs that
/// the admin set low on purpose is kept.
pub fn true_layout(host: &Host, now: &Layout, kind: SocketKind) -> Layout {
    let hardware = Geometry::of_hardware(host.machine, kind);
    let threads = if now.has_real_cores() {
        now.declared.threads
    } else {
        hardware.threads
    };
    let cpus = if now.declared.cpus == hardware.cores() {
        hardware.cores()
    } else {
        hardware.cores() * threads
    };
    let geometry = Geometry {
        cpus,
        threads,
        ..hardware
    };
    Layout::new(host, geometry, kind)
}

/// Whether each GPU's NUMA node is made of whole sockets, so that Slurm can keep a job on it.
pub fn is_fine_enough(host: &Host, layout: &Layout) -> bool {
    let mut near = host.machine.gpus.iter().map(|gpu| host.near(layout, gpu));
    near.all(|cores| layout.declared.widen(&cores) == cores)
}

/// Why this node's NUMA nodes cannot be declared sockets, if they cannot.
pub fn obstacle_to_numa_sockets(host: &Host) -> Option<String> {
    if let Some(why) = crossed_sockets(host.machine) {
        return Some(why);
    }
    if !SocketKind::Numa.is_even(host.machine) {
        return Some("sockets must be equal, and the NUMA nodes are not".into());
    }
    let has_others = host.cluster.records("NodeName").len() > 1;
    if SocketKind::named_in(host.cluster_parameters()) == SocketKind::L3 && has_others {
        return Some(
            "l3cache_as_socket in SlurmdParameters wins, and other nodes may depend on it".into(),
        );
    }
    None
}

/// The layout to aim for. Sockets change only where jobs share the node and need finer ones, or
/// where slurm.conf counts NUMA nodes already and lacks only the parameter.
pub fn best_layout(host: &Host, now: &Layout) -> Layout {
    let is_on_purpose =
        host.overrides_hardware() && now.has_real_cores() && is_fine_enough(host, now);
    let has_no_cure = !now.kind.is_even(host.machine) && now.declared.cpus <= now.hardware.cpus;
    if is_on_purpose || has_no_cure {
        return now.clone();
    }
    let same = true_layout(host, now, now.kind);
    let numa = true_layout(host, now, SocketKind::Numa);
    let counts_numa_nodes = now.declared.sockets == numa.declared.sockets && now.has_real_cores();
    let is_wanted = (host.is_shared() || counts_numa_nodes) && !is_fine_enough(host, &same);
    if is_wanted && obstacle_to_numa_sockets(host).is_none() {
        numa
    } else {
        same
    }
}

/// Sorts GPUs as close to the runtime's order as Slurm allows. Slurm numbers one type after another, so the GPUs of
/// a type stay together.
pub fn best_order<'a, T>(
    host: &Host,
    items: &mut [T],
    key: impl Fn(&T) -> (Option<&'a Gpu>, Option<&'a str>),
) {
    let runtime = runtime_order(host.machine);
    let position = |item: &T| runtime.iter().position(|&gpu| Some(gpu) == key(item).0);
    items.sort_by_cached_key(position);
    let kinds: Vec<Option<&str>> = items.iter().map(|item| key(item).1).collect();
    items.sort_by_cached_key(|item| kinds.iter().position(|&kind| kind == key(item).1));
}

/// Checks that Slurm numbers the GPUs as the runtime does. Slurm writes its own GPU numbers into
/// `CUDA_VISIBLE_DEVICES` and the like, unless a device cgroup hides the other GPUs or Slurm writes UUIDs.
pub fn of_order(setup: &Setup) -> Option<Diagnosis> {
    let (host, devices) = (setup.host, &setup.devices);
    // A MIG instance's number is not its GPU's.
    if setup.has_mig() || !host.shows_device_files() || devices.iter().any(|it| it.gpu.is_none()) {
        return None;
    }
    if setup.source_of_uuids().is_some() {
        return None;
    }
    let is_confined = setup.is_confined;
    let mut best = devices.clone();
    best_order(host, &mut best, |it| (it.gpu, it.declared_kind));
    let expected = if is_confined {
        best.iter().filter_map(|device| device.gpu).collect()
    } else {
        runtime_order(host.machine)
    };
    let mut pairs = devices.iter().zip(expected).enumerate();
    let (index, (device, gpu)) = pairs.find(|(_, (device, gpu))| device.gpu != Some(gpu))?;
    let (slurm, runtime) = (&device.file, gpu.device_file()?);
    let message = format!("Slurm's GPU {index} is {slurm}, but the runtime's is {runtime}");
    Some(if is_confined || are_interchangeable(setup) {
        Diagnosis::advice(
            DoctorCheck::GresOrder,
            format!("{message}, so SLURM_JOB_GPUS and --gpu-bind's maps count in another order"),
            USE_LINES,
        )
    } else {
        Diagnosis::fault(
            DoctorCheck::GresOrder,
            format!("{message}; without ConstrainDevices, a job is pointed at another job's GPU"),
            USE_LINES,
        )
    })
}

/// Whether Slurm has every GPU, and no type, link or binding to cores sets one apart from another. In that case
/// each job gets the right number of GPUs to itself, in whatever order Slurm numbers them.
fn are_interchangeable(setup: &Setup) -> bool {
    let (cluster, devices) = (setup.host.cluster, &setup.devices);
    let binds_cpus =
        cluster.constrains("ConstrainCores") || cluster.lists("TaskPlugin", "affinity");
    let is_plain = |it: &Device| {
        it.kind == devices[0].kind && it.links == 0 && (it.cores.is_none() || !binds_cpus)
    };
    devices.len() == runtime_order(setup.host.machine).len() && devices.iter().all(is_plain)
}

/// The most serious finding about the GPUs' `Cores=`. If several GPUs share that level, it is the first one's.
pub fn of_cores(setup: &Setup, best: &Layout) -> Option<Diagnosis> {
    let (host, layout) = (setup.host, setup.layout);
    let is_shared = host.is_shared();
    let judge = |device: &Device| {
        let (file, gpu) = (&device.file, device.gpu?);
        let near = host.near(layout, gpu);
        if near.is_empty() {
            return None;
        }
        let advice = |why: String| Some(Diagnosis::advice(DoctorCheck::GresCores, why, USE_LINES));
        let attainable = best.declared.widen(&host.near(best, gpu));
        let Some(value) = &device.cores else {
            let matters = is_shared && attainable != best.all();
            if !matters {
                return None;
            }
            return advice(format!("{file} has no Cores=, so its jobs get any cores"));
        };
        let stated = value.parse::<CpuSet>().ok();
        let Some(stated) = stated.filter(|stated| stated.is_subset(&layout.all())) else {
            let since = release::WHOLE_SOCKETS;
            return advice(format!(
                "{file} has Cores={value}, which Slurm ignores and from {since} refuses; \
                 in Slurm's numbering it is near {near}"
            ));
        };
        if !stated.intersects(&near) {
            let why =
                format!("{file} has Cores={stated}, but in Slurm's numbering it is near {near}");
            return Some(Diagnosis::fault(DoctorCheck::GresCores, why, USE_LINES));
        }
        let whole = layout.declared.widen(&stated);
        let could_be_nearer =
            attainable == host.near(best, gpu) || !whole.is_subset(&layout.declared.widen(&near));
        if is_shared && !whole.is_subset(&near) && could_be_nearer {
            return advice(format!(
                "{file} is near cores {near}, but Slurm gives its jobs any of {whole}"
            ));
        }
        None
    };
    let findings = setup.devices.iter().filter_map(judge);
    findings.min_by_key(|finding| finding.level)
}

/// A finding for each thing that the checks above could not judge.
pub fn blind_spots(setup: &Setup) -> Vec<Diagnosis> {
    let host = setup.host;
    let mut findings = Vec::new();
    let unlocated = host.machine.gpus.iter().filter(|it| it.pci.numa.is_empty());
    let unlocated: Vec<String> = unlocated.map(Gpu::to_string).collect();
    if !unlocated.is_empty() {
        findings.push(Diagnosis::advice(
            DoctorCheck::Locality,
            format!("the firmware does not say which cores are near {}", unlocated.join(", ")),
            "give their NUMA nodes under [devices] in the TOML; `gpu-affinity import` can print them",
        ));
    }
    if let Some(why) = crossed_sockets(host.machine) {
        findings.push(Diagnosis::advice(
            DoctorCheck::Locality,
            format!("{why}, so Slurm cannot keep a job on its GPU's NUMA node"),
            "compare `lscpu` with the real machine, and correct the firmware or the virtual machine's definition",
        ));
    }
    let card = (setup.devices.iter()).find(|it| it.gpu.is_none() && it.file.contains("card"));
    if !host.shows_device_files() {
        findings.push(Diagnosis::unjudged(
            "the machine does not show which device file is which GPU, so gres.conf's order and Cores= were not compared with it",
            "run doctor on the node outside a job, or on a file from `gpu-affinity capture`",
        ));
    } else if let Some(Device { file, .. }) = card {
        findings.push(Diagnosis::unjudged(
            format!("doctor cannot tell which GPU {file} belongs to, so gres.conf's order and Cores= were not compared with it"),
            "list the GPU's /dev/dri/renderD file, which is the one that its runtime opens",
        ));
    }
    let order = |way| Detected::of(host, Detection::By(way)).gpus;
    if setup.gres.detection == Detection::By("full")
        && host.has_plugin("gpu_nvml.so").is_none()
        && order("nvml") != order("nvidia")
    {
        findings.push(Diagnosis::unjudged(
            "AutoDetect=full numbers these GPUs in the runtime's order only if Slurm has NVML, which was not found out",
            "say AutoDetect=nvml, or run doctor on the node",
        ));
    }
    findings
}

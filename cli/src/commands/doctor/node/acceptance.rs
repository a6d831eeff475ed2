//! Whether slurmd starts, and slurmctld takes the node into service. It follows slurmctld's
//! `validate_node_specs` and `_node_config_validate`.

use std::path::Path;

use gpu_affinity_core::sys::CpuSet;

use super::devices::{self, Detected, Device};
use super::gres::cores_field;
use super::layout::Layout;
use super::{Host, Setup};
use crate::commands::doctor::finding::{Diagnosis, DoctorCheck, USE_LINES};
use crate::commands::doctor::release;

const INVALID: &str = "which invalidates the node";
const FATAL: &str = "which stops slurmd";

/// The end of a message, which says what happens when slurmctld objects to a GPU.
fn consequence(host: &Host) -> &'static str {
    if host.restricted_cores() > 0 && host.release < release::RESTRICTION_HIDES_NOTHING {
        "which slurmctld logs as an error, and then gives out GPUs wrongly"
    } else {
        INVALID
    }
}

/// Compares the counts of CPUs, sockets and cores on the `NodeName=` line with the hardware.
pub fn of_sockets(host: &Host, layout: &Layout) -> Option<Diagnosis> {
    let (name, declared, hardware) = (&host.cluster.name, layout.declared, layout.hardware);
    if declared.cpus > hardware.cpus && !host.overrides_hardware() {
        let (declared, real) = (declared.cpus, hardware.cpus);
        let mut message =
            format!("slurm.conf gives {name} {declared} CPUs and it has {real}, {INVALID}");
        if real % hardware.cores() != 0 {
            message += "; see with `lscpu` whether a CPU is offline that could be brought back";
        }
        return Some(Diagnosis::fault(DoctorCheck::Sockets, message, USE_LINES));
    }
    let message = if !layout.kind.is_even(host.machine) {
        let message = format!(
            "the sockets of {name} have unequal numbers of cores, so Slurm's core numbers are uncertain"
        );
        return Some(Diagnosis::unjudged(
            message,
            "see whether CPUs are offline, with `lscpu`",
        ));
    } else if layout.has_real_cores()
        && (declared.sockets == hardware.sockets || host.overrides_hardware())
    {
        return None;
    } else if layout.counts_threads_as_sockets() {
        format!("slurm.conf gives {name} only CPUs=, so Slurm takes each thread for a socket")
    } else {
        format!("slurm.conf gives {name} {declared}, but slurmd finds {hardware}")
    };
    Some(Diagnosis::advice(DoctorCheck::Sockets, message, USE_LINES))
}

/// The first thing wrong with which GPUs are listed, and how many.
pub fn of_list(setup: &Setup) -> Option<Diagnosis> {
    let host = setup.host;
    if let Some((line, why)) = setup.gres.fatal_line(host.release) {
        let message = format!("{}: {why}, {FATAL}", host.cluster.place(line));
        return Some(Diagnosis::fault(DoctorCheck::GresConf, message, USE_LINES));
    }
    bad_device_file(setup)
        .or_else(|| too_few(setup))
        .or_else(|| mismatch(setup))
}

/// Finds a device file in gres.conf that is missing, is not a GPU of this node, or is listed twice.
fn bad_device_file(setup: &Setup) -> Option<Diagnosis> {
    let (host, listed) = (setup.host, &setup.gres.listed);
    let mut files = listed.iter().flat_map(|it| &it.files);
    let missing = if host.is_live {
        files.find(|file| !Path::new(file).exists())
    } else {
        None
    };
    let is_not_a_gpu = |files: &&Vec<String>| {
        // It is not known here which GPU a /dev/dri/card file belongs to.
        host.shows_device_files()
            && files.iter().any(|file| !file.contains("card"))
            && devices::gpu_of(host.machine, files).is_none()
    };
    let not_a_gpu = listed.iter().map(|it| &it.files).find(is_not_a_gpu);
    let twice = setup.devices.iter().enumerate().find(|&(index, device)| {
        !setup.has_mig()
            && setup.devices[..index]
                .iter()
                .any(|it| it.file == device.file)
    });
    let message = match (missing, not_a_gpu, twice) {
        (Some(file), ..) => format!("gres.conf lists {file} and there is no such file, {FATAL}"),
        (_, Some(files), _) => {
            format!(
                "gres.conf lists {}, which is not a GPU of {}",
                files[0], host.cluster.name
            )
        }
        (.., Some((_, device))) => format!("gres.conf lists {} twice, {FATAL}", device.file),
        _ => return None,
    };
    Some(Diagnosis::fault(DoctorCheck::GresOrder, message, USE_LINES))
}

/// Reports that slurmd finds fewer GPUs than slurm.conf declares, with the likeliest cause.
fn too_few(setup: &Setup) -> Option<Diagnosis> {
    let (host, name) = (setup.host, &setup.host.cluster.name);
    let wanted: usize = setup.declared.iter().map(|it| it.count).sum();
    let found = setup.devices.len();
    let real = devices::runtime_order(host.machine).len();
    let detected = Detected::of(host, setup.gres.detection);
    if found >= wanted {
        return None;
    }
    let counts = format!("slurm.conf gives {name} {wanted} GPUs and slurmd finds {found}");
    let may_be_partitioned = match detected.by {
        Some("nvml") => setup.has_mig() || (wanted > real && setup.declared[0].kind.is_none()),
        Some("oneapi") => wanted > real,
        _ => false,
    };
    if may_be_partitioned {
        let message = format!(
            "slurm.conf gives {name} {wanted} GPUs and it has {real} cards; MIG instances and tiles were not counted"
        );
        return Some(Diagnosis::unjudged(message, "compare with `slurmd -G`"));
    }
    let has_no_file = setup.gres.listed.iter().all(|it| it.files.is_empty());
    let lacking = setup.declared.iter().find(|declared| {
        let of_kind = setup
            .devices
            .iter()
            .filter(|it| it.declared_kind == declared.kind);
        of_kind.count() < declared.count
    });
    let kind = lacking.and_then(|it| it.kind);
    let stated_cores = setup.gres.listed.iter().any(|it| it.cores.is_some());
    let (check, cause) = match (detected.failure, detected.by, kind) {
        _ if wanted > real && !setup.has_mig() => (
            DoctorCheck::GresConf,
            format!("the machine has {real} GPUs"),
        ),
        (Some(failure), ..) => (DoctorCheck::GresConf, failure),
        (_, Some(way), _) if way != "nvidia" && stated_cores => (
            DoctorCheck::GresCores,
            "AutoDetect drops a GPU whose Cores= are not those that it finds".into(),
        ),
        (_, Some(_), Some(kind)) => (
            DoctorCheck::GresConf,
            format!("too few GPUs have {kind} in their name"),
        ),
        (_, None, _) if has_no_file => (
            DoctorCheck::GresOrder,
            "gres.conf lists no device file".into(),
        ),
        (.., Some(kind)) => (
            DoctorCheck::GresConf,
            format!("gres.conf lists too few with Type={kind}"),
        ),
        _ => (DoctorCheck::GresConf, "gres.conf lists too few".into()),
    };
    let message = format!("{counts}, {}: {cause}", consequence(host));
    Some(Diagnosis::fault(check, message, USE_LINES))
}

/// Finds a GPU whose type or links disagree with slurm.conf. slurmctld checks these only if some GPU has cores.
fn mismatch(setup: &Setup) -> Option<Diagnosis> {
    let (host, devices) = (setup.host, &setup.devices);
    if devices.iter().all(|device| device.cores.is_none()) {
        return None;
    }
    let message = devices.iter().find_map(|device| {
        let Device { file, links, .. } = device;
        if *links > devices.len() && !setup.has_mig() {
            let source = if device.is_detected {
                "AutoDetect"
            } else {
                "Links="
            };
            let count = devices.len();
            return Some(format!(
                "{source} links {file} with {links} GPUs and slurm.conf has {count}"
            ));
        }
        let (declared, kind) = device.declared_kind.zip(device.kind)?;
        (declared != kind)
            .then(|| format!("{file} has Type={kind} and slurm.conf spells it {declared}"))
    })?;
    let message = format!("{message}, {}", consequence(host));
    Some(Diagnosis::fault(DoctorCheck::GresConf, message, USE_LINES))
}

/// An `AutoDetect=` that does nothing, on a node whose GPUs are listed anyway.
pub fn idle_detection(setup: &Setup) -> Option<Diagnosis> {
    let failure = Detected::of(setup.host, setup.gres.detection).failure?;
    let message = format!("{failure}, so only the listed files count");
    Some(Diagnosis::advice(DoctorCheck::GresConf, message, USE_LINES))
}

/// Why slurmctld refuses a value of `Cores=`, if it does.
pub fn refusal_of_cores(host: &Host, layout: &Layout, value: &str) -> Option<String> {
    let (geometry, all) = (layout.registered, layout.all());
    let size = geometry.per_socket;
    if host.release < release::WHOLE_SOCKETS {
        return None;
    }
    match value.parse::<CpuSet>() {
        Ok(cores) if cores == all => None,
        Ok(cores) if !cores.is_subset(&all) => Some(format!("beyond Slurm's cores {all}")),
        Ok(cores) if geometry.widen(&cores) != cores => Some(format!(
            "part of a socket (slurmd counts {size} cores in each)"
        )),
        Ok(cores) if cores.len() > size as usize && host.release >= release::ONE_SOCKET => Some(
            format!("more than one socket (slurmd counts {size} cores in each)"),
        ),
        Ok(_) => None,
        Err(_) => Some("not a list of cores".into()),
    }
}

/// The first `Cores=` that slurmctld refuses, stated or detected.
pub fn of_cores(setup: &Setup) -> Option<Diagnosis> {
    let (host, layout) = (setup.host, setup.layout);
    let of_gpus = setup.devices.iter().filter_map(|device| {
        let (file, cores) = (&device.file, device.cores.as_deref()?);
        Some(if device.is_detected {
            (format!("AutoDetect gives {file}"), cores)
        } else {
            (format!("{file} has"), cores)
        })
    });
    let others = setup.gres.other_lines(&host.record).into_iter();
    let others =
        others.filter_map(|it| Some((format!("{} has", host.cluster.place(it)), cores_field(it)?)));
    of_gpus.chain(others).find_map(|(who, cores)| {
        let why = refusal_of_cores(host, layout, cores)?;
        let message = format!("{who} Cores={cores}, {why}, {}", consequence(host));
        Some(Diagnosis::fault(DoctorCheck::GresCores, message, USE_LINES))
    })
}

/// Checks `RestrictedCoresPerGPU=count`, which needs `count` separate cores for each GPU.
pub fn of_restriction(setup: &Setup, count: u32) -> Option<Diagnosis> {
    if count == 0 || setup.host.release < release::RESTRICTED_CORES {
        return None;
    }
    let fault = |why: String| {
        let message = format!("RestrictedCoresPerGPU={count}, but {why}, {INVALID}");
        Some(Diagnosis::fault(DoctorCheck::GresCores, message, USE_LINES))
    };
    if setup.devices.iter().all(|device| device.cores.is_none()) {
        return fault("no GPU has Cores=".into());
    }
    let mut taken = setup.layout.specialised(setup.host);
    for device in &setup.devices {
        let Some(Ok(cores)) = device.cores.as_deref().map(str::parse::<CpuSet>) else {
            continue;
        };
        let own: CpuSet = (&cores - &taken).iter().take(count as usize).collect();
        if own.len() < count as usize {
            return fault(format!("only {} are left for {}", own.len(), device.file));
        }
        taken |= &own;
    }
    None
}

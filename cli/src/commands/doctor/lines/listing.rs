//! A node's GPUs written out for gres.conf, one a line, with all that the old lines said of each.

use gpu_affinity_core::node::{Gpu, Vendor};
use gpu_affinity_core::sys::CpuSet;

use super::edit::Pairs;
use crate::commands::doctor::cluster::field;
use crate::commands::doctor::node::devices::{self, Detected, Device, is_of_type, runtime_order};
use crate::commands::doctor::node::gres::{Declared, Detection, Listed, UUID_FLAG};
use crate::commands::doctor::node::layout::Layout;
use crate::commands::doctor::node::{Host, Setup, acceptance, nearness};

/// One GPU of the list.
#[derive(Debug, Clone)]
struct GpuLine<'a> {
    gpu: &'a Gpu,
    /// Its type in slurm.conf.
    kind: Option<&'a str>,
    /// What gres.conf says of it today.
    old: Option<Listed<'a>>,
    /// Its column in today's `Links=`.
    old_index: Option<usize>,
}

/// The GPUs that slurm.conf promises, in the best order.
#[derive(Debug)]
pub struct Listing<'a> {
    items: Vec<GpuLine<'a>>,
    /// The GPUs that gres.conf lists beyond those. Slurm ignores them, and their lines stay at the end.
    spare: Vec<GpuLine<'a>>,
}

impl<'a> Listing<'a> {
    /// Fails, with advice for the admin, if doctor cannot tell which GPUs are meant.
    pub fn of(setup: &Setup<'_, 'a>) -> Result<Self, String> {
        let (host, name) = (setup.host, &setup.host.cluster.name);
        let is_detecting = Detected::of(host, setup.gres.detection).by.is_some();
        if !host.shows_device_files() {
            return Err(
                "the GPUs' device files are not known; run doctor on the node, outside a job"
                    .into(),
            );
        }
        if setup.has_mig() && is_detecting {
            return Err(
                "only AutoDetect can list MIG instances; compare Gres= with `slurmd -G`".into(),
            );
        }
        if setup
            .devices
            .iter()
            .any(|it| it.gpu.is_none() && it.file.contains("card"))
        {
            return Err("list each GPU's /dev/dri/renderD file, and run doctor again".into());
        }
        let mut left = candidates(setup);
        let wanted: usize = setup.declared.iter().map(|it| it.count).sum();
        if wanted > left.len() {
            return Err(format!(
                "if no GPU of {name} has failed, lower the count in Gres="
            ));
        }

        let mut items = Vec::new();
        // The declared types that no GPU has been given yet.
        let mut open = Vec::new();
        let kinds = setup
            .declared
            .iter()
            .flat_map(|it| std::iter::repeat_n(it.kind, it.count));
        for kind in kinds {
            let is_named = |item: &GpuLine| {
                let own = item.old.as_ref().and_then(|old| old.kind).or(item.kind);
                kind.is_none_or(|kind| own.is_some_and(|own| own.eq_ignore_ascii_case(kind)))
            };
            match left.iter().position(is_named) {
                Some(position) => items.push(GpuLine {
                    kind,
                    ..left.remove(position)
                }),
                None => open.extend(kind),
            }
        }
        while let Some(kind) = open.pop() {
            let fits = |item: &GpuLine| is_of_type(item.gpu, kind);
            let has_no_rival = open.iter().all(|&other| other == kind);
            // Without AutoDetect a type can be any label. With it, the type must be part of the model's name.
            let may_be =
                |item: &GpuLine| has_no_rival && !(is_detecting && fits(item) == Some(false));
            let position = (left.iter().position(|item| fits(item) == Some(true)))
                .or_else(|| left.iter().position(may_be))
                .ok_or(format!(
                    "say which GPUs are of type {kind}, or correct that type in Gres="
                ))?;
            items.push(GpuLine {
                kind: Some(kind),
                ..left.remove(position)
            });
        }
        nearness::best_order(host, &mut items, |item| (Some(item.gpu), item.kind));
        left.retain(|item| item.old.is_some());
        Ok(Self { items, spare: left })
    }

    /// Whether Slurm's number for each GPU would be the runtime's, with no device cgroup to help.
    pub fn is_in_runtime_order(&self, host: &Host) -> bool {
        let mut pairs = self.items.iter().zip(runtime_order(host.machine));
        pairs.all(|(item, gpu)| item.gpu == gpu)
    }

    /// The items of `Gres=` in the order of the list, since that decides the order of the types.
    pub fn declared(&self, old: &[Declared<'a>]) -> Vec<Declared<'a>> {
        let mut declared = old.to_vec();
        declared.sort_by_key(|it| self.items.iter().position(|item| item.kind == it.kind));
        declared
    }

    /// What slurmd would report.
    pub fn devices(&self, host: &Host, layout: &Layout) -> Vec<Device<'a>> {
        let device = |item: &GpuLine<'a>| Device {
            file: item.gpu.to_string(),
            gpu: Some(item.gpu),
            declared_kind: item.kind,
            kind: item.kind,
            cores: cores_for(host, layout, item.gpu).map(|cores| cores.to_string()),
            links: 0,
            is_detected: false,
        };
        self.items.iter().map(device).collect()
    }

    /// The lines, less their `NodeName=`.
    pub fn lines(&self, setup: &Setup, layout: &Layout) -> Vec<Pairs> {
        let all = || self.items.iter().chain(&self.spare);
        let kind_of = |item: &GpuLine<'a>| item.kind.or_else(|| item.old.as_ref()?.kind);
        // slurmd stops unless every GPU has a type or none has, and all have the same flags.
        let some_kind = all().find_map(kind_of);
        let flags = setup.gres.gpu_lines().find_map(|line| field(line, "Flags"));
        let was_detecting = Detected::of(setup.host, setup.gres.detection).by.is_some();
        let kept = kept_detection(setup, layout);
        let mut flags = flags.map(String::from);
        if kept.is_some()
            && let Some(flags) = &mut flags
            && !flags.to_lowercase().contains(UUID_FLAG)
        {
            *flags += &format!(",{UUID_FLAG}");
        }
        let line = |item: &GpuLine<'a>| {
            let files = item.old.as_ref().map(|old| old.files.join(","));
            let is_multiple = item.old.as_ref().is_some_and(|old| old.files.len() > 1);
            let mut pairs = Pairs::default();
            if setup.gres.detection != Detection::Off {
                pairs.set("AutoDetect", kept.unwrap_or("off"));
            }
            pairs.set("Name", "gpu");
            if let Some(kind) = kind_of(item).or(some_kind) {
                pairs.set("Type", kind);
            }
            if let Some(files) = files.or(item.gpu.device_file()) {
                pairs.set(if is_multiple { "MultipleFiles" } else { "File" }, files);
            }
            if kept.is_none()
                && let Some(cores) = cores_for(setup.host, layout, item.gpu)
            {
                pairs.set("Cores", cores);
            }
            if let Some(links) = self.links(item) {
                pairs.set("Links", links);
            }
            if let Some(flags) = &flags {
                pairs.set("Flags", flags);
            } else if was_detecting {
                pairs.set("Flags", own_variable(item.gpu));
            }
            pairs
        };
        all().map(line).collect()
    }

    /// `Links=` has a column for each GPU by its index, so the columns move with the GPUs.
    fn links(&self, item: &GpuLine) -> Option<String> {
        let old: Vec<&str> = item.old.as_ref()?.links?.split(',').collect();
        let column = |it: &GpuLine| it.old_index.and_then(|at| old.get(at)).map_or("0", |it| it);
        Some(self.items.iter().map(column).collect::<Vec<_>>().join(","))
    }
}

/// The value of `AutoDetect=` to keep on the listed GPUs' lines, if any. Only detection gives Slurm the UUIDs that
/// the site has asked for, so detection is kept if Slurm accepts the detected cores.
pub fn kept_detection(today: &Setup, layout: &Layout) -> Option<&'static str> {
    let mut detecting = today.gres.only_gpus();
    detecting.listed.clear();
    let then = Setup::new(today.host, layout, today.declared, &detecting);
    let way = today.source_of_uuids()?;
    if acceptance::of_cores(&then).is_some() {
        return None;
    }
    Some(way)
}

/// Every GPU that could be listed: those that Slurm has today, then the others that gres.conf
/// names, and last those that the admin left out.
fn candidates<'a>(setup: &Setup<'_, 'a>) -> Vec<GpuLine<'a>> {
    let (machine, listed) = (setup.host.machine, &setup.gres.listed);
    let is_complete = setup.devices.len() >= listed.len();
    let mut items: Vec<GpuLine> = Vec::new();
    for (position, old) in listed.iter().enumerate() {
        let Some(gpu) = devices::gpu_of(machine, &old.files) else {
            continue;
        };
        if setup.has_mig() || items.iter().all(|item| item.gpu != gpu) {
            let index = setup
                .devices
                .iter()
                .position(|device| device.gpu == Some(gpu));
            let old_index = if is_complete && !setup.has_mig() {
                index.unwrap_or(position)
            } else {
                position
            };
            items.push(GpuLine {
                gpu,
                kind: None,
                old: Some(old.clone()),
                old_index: Some(old_index),
            });
        }
    }
    for gpu in runtime_order(machine) {
        if items.iter().all(|item| item.gpu != gpu) {
            let device = setup.devices.iter().find(|device| device.gpu == Some(gpu));
            let kind = device.and_then(|device| device.declared_kind);
            items.push(GpuLine {
                gpu,
                kind,
                old: None,
                old_index: None,
            });
        }
    }
    items.sort_by_key(|item| setup.devices.iter().all(|it| it.gpu != Some(item.gpu)));
    items
}

/// A GPU's `Cores=`: one socket, since Slurm ties a GPU to no more. If a NUMA node has several sockets, its GPUs
/// are spread over them in PCI order, as the plugin's slices are.
fn cores_for(host: &Host, layout: &Layout, gpu: &Gpu) -> Option<CpuSet> {
    let sockets = layout.declared.sockets_of(&host.near(layout, gpu));
    if sockets.len() == layout.declared.sockets as usize {
        return Some(layout.all());
    }
    let gpus = host.machine.gpus.iter();
    let peers = gpus.filter(|it| it.pci.numa == gpu.pci.numa);
    let position = peers.clone().position(|it| it == gpu)?;
    let socket = sockets.get(position * sockets.len() / peers.count())?;
    Some(layout.declared.socket(*socket))
}

/// The flag that has Slurm set only this vendor's variable, as `AutoDetect` does. Without it, Slurm sets every
/// vendor's.
fn own_variable(gpu: &Gpu) -> &'static str {
    match gpu.vendor() {
        Vendor::Nvidia => "nvidia_gpu_env",
        Vendor::Amd => "amd_gpu_env",
        Vendor::Intel => "intel_gpu_env",
    }
}

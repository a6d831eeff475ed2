//! The GPUs that slurmd reports, once it has merged slurm.conf, gres.conf and what it detects.
//! It follows `_merge_config` and `_merge_system_gres_conf`.

use gpu_affinity_core::node::{Driver, Gpu, Node, Vendor};
use gpu_affinity_core::sys::CpuSet;

use super::Host;
use super::gres::{Declared, Detection, Gres, Listed};
use super::layout::Layout;

/// One GPU in slurmd's report. Its position there is its GRES index.
#[derive(Debug, Clone)]
pub struct Device<'a> {
    /// Its device file, or the first of them.
    pub file: String,
    /// `None` if the file belongs to no GPU of the machine, or the machine does not show its device files.
    pub gpu: Option<&'a Gpu>,
    /// Its type as slurm.conf spells it.
    pub declared_kind: Option<&'a str>,
    /// Its type as slurmd reports it.
    pub kind: Option<&'a str>,
    /// The value of `Cores=`.
    pub cores: Option<String>,
    /// The number of entries in its `Links=`, which has one for each GPU.
    pub links: usize,
    /// Whether `AutoDetect` found it.
    pub is_detected: bool,
}

/// The GPUs as their runtime counts them when it can open them all: ROCm by KFD, others by PCI.
pub fn runtime_order(machine: &Node) -> Vec<&Gpu> {
    let mut gpus = in_pci_order(machine);
    gpus.sort_by_key(|gpu| match &gpu.driver {
        Driver::Amd(kfd) => kfd.as_ref().map(|kfd| kfd.node),
        _ => None,
    });
    gpus
}

fn in_pci_order(machine: &Node) -> Vec<&Gpu> {
    let mut gpus: Vec<&Gpu> = machine.gpus.iter().collect();
    // An Intel card's tiles share one device file, and are one GRES.
    gpus.dedup_by(|a, b| a.vendor() == Vendor::Intel && a.pci.address == b.pci.address);
    gpus
}

/// The GPU that has one of these device files, under its own name or udev's link by PCI address.
pub fn gpu_of<'a>(machine: &'a Node, files: &[String]) -> Option<&'a Gpu> {
    machine.gpus.iter().find(|gpu| {
        let link = format!("/dev/dri/by-path/pci-{}-render", gpu.pci.address);
        files.contains(&link) || gpu.device_file().is_some_and(|file| files.contains(&file))
    })
}

/// Whether a `Type=` fits a GPU, as a part of its name. `None` if the driver does not tell the name.
pub fn is_of_type(gpu: &Gpu, kind: &str) -> Option<bool> {
    match &gpu.driver {
        Driver::Nvidia {
            model: Some(model), ..
        } if model != "Unknown" => Some(
            model
                .to_lowercase()
                .replace(' ', "_")
                .contains(&kind.to_lowercase()),
        ),
        _ => None,
    }
}

/// The result of `AutoDetect` on this node.
#[derive(Debug, Clone, Default)]
pub struct Detected<'a> {
    /// The method of detection that Slurm uses, such as `nvml`. `full` is resolved to the method that it picks.
    pub by: Option<&'static str>,
    /// The detected GPUs, in the order that Slurm numbers them.
    pub gpus: Vec<&'a Gpu>,
    /// Why detection finds nothing, although gres.conf asks for it.
    pub failure: Option<String>,
}

impl<'a> Detected<'a> {
    pub fn of(host: &Host<'a>, detection: Detection) -> Self {
        let failed = |why: String| Self {
            failure: Some(why),
            ..Self::default()
        };
        let word = match detection {
            Detection::Off => return Self::default(),
            Detection::By(word) => word,
            Detection::Unknown(word) => {
                let release = host.release;
                let words = Vec::from_iter(Detection::words(release)).join(", ");
                return failed(format!(
                    "Slurm {release} has no AutoDetect={word} (only {words})"
                ));
            }
        };
        let vendor = match word {
            "nvml" | "nvidia" => Some(Vendor::Nvidia),
            "rsmi" => Some(Vendor::Amd),
            "oneapi" => Some(Vendor::Intel),
            "full" => {
                let ways = ["nvml", "nvidia", "rsmi", "oneapi"].map(Detection::By);
                let mut results = ways.into_iter().map(|way| Self::of(host, way));
                let found = results.find(|it| it.by.is_some());
                return found.unwrap_or(failed("AutoDetect=full finds no GPU here".into()));
            }
            _ => None,
        };
        let mut gpus = in_pci_order(host.machine);
        gpus.retain(|gpu| Some(gpu.vendor()) == vendor);
        if gpus.is_empty() {
            return failed(format!("AutoDetect={word} is not for this node's GPUs"));
        }
        if host.has_plugin(&format!("gpu_{word}.so")) == Some(false) {
            return failed(format!(
                "AutoDetect={word} needs gpu_{word}.so, which this Slurm lacks"
            ));
        }
        if word == "nvidia" {
            gpus.sort_by_cached_key(|gpu| gpu.device_file().map(|file| (file.len(), file)));
        }
        Self {
            by: Some(word),
            gpus,
            failure: None,
        }
    }
}

/// The GPUs that slurmd would report, by GRES index.
pub fn reported<'a>(
    host: &Host<'a>,
    layout: &Layout,
    declared: &[Declared<'a>],
    gres: &Gres<'a>,
) -> Vec<Device<'a>> {
    let slots = pair_with_gres_conf(declared, &gres.listed);
    let detected = Detected::of(host, gres.detection);
    let as_listed = |&(declared_kind, listed): &DeclaredGpu<'a, '_>| {
        let listed = listed?;
        let has_self = |links: &&str| links.split(',').filter(|&it| it == "-1").count() == 1;
        Some(Device {
            file: listed.files.first()?.clone(),
            gpu: gpu_of(host.machine, &listed.files),
            declared_kind,
            kind: declared_kind.and(listed.kind),
            cores: listed.cores.map(Into::into),
            links: listed
                .links
                .filter(has_self)
                .map_or(0, |it| it.split(',').count()),
            is_detected: false,
        })
    };
    let Some(way) = detected.by else {
        return slots.iter().filter_map(as_listed).collect();
    };

    let mut unclaimed = detected.gpus.clone();
    let mut devices = Vec::new();
    for slot @ (kind, listed) in &slots {
        let files = listed.map_or(&[][..], |it| &it.files);
        let fits = |gpu: &&Gpu| {
            kind.is_none_or(|kind| is_of_type(gpu, kind) != Some(false))
                && (files.is_empty() || gpu.device_file().is_none_or(|file| files == [file]))
        };
        let Some(position) = unclaimed.iter().position(fits) else {
            devices.extend(as_listed(slot));
            continue;
        };
        let gpu = unclaimed.remove(position);
        let cores = layout.detected_cores_of(&host.firmware_cpus(gpu));
        // With a vendor's library, a GPU whose stated cores are not the detected ones is dropped.
        let stated = listed.and_then(|it| it.cores).map(str::parse::<CpuSet>);
        if way != "nvidia" && stated.is_some_and(|stated| stated.ok().as_ref() != Some(&cores)) {
            continue;
        }
        devices.push(Device {
            file: gpu.device_file().unwrap_or(gpu.to_string()),
            gpu: Some(gpu),
            declared_kind: *kind,
            kind: *kind,
            cores: Some(cores.to_string()),
            links: if way == "nvidia" {
                0
            } else {
                detected.gpus.len()
            },
            is_detected: true,
        });
    }
    devices.sort_by_key(|device| detected.gpus.iter().position(|&it| Some(it) == device.gpu));
    devices
}

/// One GPU that slurm.conf promises: its type, and the entry of gres.conf that stands for it.
type DeclaredGpu<'a, 'b> = (Option<&'a str>, Option<&'b Listed<'a>>);

/// Each type in slurm.conf takes gres.conf's entries of that type, in order. The rest are dropped.
fn pair_with_gres_conf<'a, 'b>(
    declared: &[Declared<'a>],
    listed: &'b [Listed<'a>],
) -> Vec<DeclaredGpu<'a, 'b>> {
    let mut left: Vec<&Listed> = listed.iter().collect();
    let kinds = declared
        .iter()
        .flat_map(|it| std::iter::repeat_n(it.kind, it.count));
    let slot = |kind: Option<&'a str>| {
        let fits = |it: &&Listed| {
            kind.is_none_or(|kind| it.kind.is_some_and(|own| own.eq_ignore_ascii_case(kind)))
        };
        (kind, left.iter().position(fits).map(|it| left.remove(it)))
    };
    kinds.map(slot).collect()
}

//! Reads the evidence. What cannot bear on this node's verdict is not read.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::acs::peer_ports;
use super::{
    Adapter, Card, Distribution, DownPort, Evidence, Family, IommuMode, PcieLink, PeerMemory,
    Platform, asks_passthrough, gather_data_direct,
};
use crate::config::{NicSettings, Site};
use crate::network::{Network, Pairing, PortVerdicts, add_allowed_functions};
use crate::node::private::{COMMAND_LINE, KERNEL_LOG, NVIDIA_VERSION};
use crate::node::{Acs, Driver, Fabric, Gpu, KernelLog, LinkFile, Nic, Node, PciAddress};
use crate::sys::{FileError, Files, limits};

/// The version of the set of checks. A capture names the version that it was made under, and is judged
/// by that, so that it keeps its verdict.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Rules(u32);

impl Rules {
    /// The rules of this release. `Rules::default()` is for captures that name no rules.
    pub const CURRENT: Self = Self::THIRD;
    /// Adds Data Direct, ports that are down, idle links, and hives of gfx10 and later.
    const SECOND: Self = Self(2);
    /// Of the ports' PCIe links, only those of the ports that serve jobs count.
    const THIRD: Self = Self(3);
}

/// Reads all the evidence that files hold. It takes a [`Reader`](crate::node::Reader) to read a
/// live kernel's log.
pub fn gather(files: &dyn Files, site: &Site, rules: Rules) -> Result<Evidence, FileError> {
    let node = Node::discover_devices(files)?;
    let mut evidence = Evidence {
        platform: platform(files),
        gpus: cards(files, &node, rules),
        ..Evidence::default()
    };
    if evidence.gpus.is_empty() {
        return Ok(evidence);
    }
    evidence.nics = adapters(files, &node);
    let mut nvidia = evidence
        .gpus
        .iter()
        .filter(|gpu| gpu.family == Family::Nvidia);
    // The peer-memory modules serve verbs adapters; EFA and Slingshot have their own ways.
    let has_verbs = (node.nics.iter()).any(|nic| {
        nic.active
            && matches!(
                nic.fabric,
                Fabric::InfiniBand | Fabric::Roce | Fabric::Iwarp
            )
    });
    if has_verbs && nvidia.clone().count() > 0 {
        evidence.peer_memory = Some(peer_memory(files));
    }
    evidence.nvswitch = nvidia.any(|gpu| gpu.mode.translates()) && node.has_nvswitch(files);
    if evidence.platform.is_bare_x86() {
        let ports: Vec<PciAddress> = peer_ports(&evidence).into_keys().collect();
        evidence.acs = Acs::read_all(files, &ports);
        evidence.kernel_log = Some(kernel_log(files));
    }
    let ports = JobPorts::read(files, &node, site);
    // A hypervisor makes up its ports' widths.
    if evidence.platform != Platform::Guest {
        let rails = match &ports {
            Some(ports) if rules >= Rules::THIRD => ports.serving.clone(),
            _ => candidates(&node),
        };
        evidence.links = links(files, &node, &rails, rules);
    }
    if rules >= Rules::SECOND {
        evidence.down_ports = ports.map(|it| it.down).unwrap_or_default();
        // Data Direct needs one of NVIDIA's own CPUs, so no x86 machine is searched for it.
        if evidence.platform == Platform::NotX86 && !evidence.nvidia_gpus().is_empty() {
            evidence.data_direct = gather_data_direct::functions(files);
        }
    }
    evidence.balancing_against = balancing_against(files, &node, evidence.platform);
    let os_release = (files.text("etc/os-release")).or_else(|_| files.text("usr/lib/os-release"));
    evidence.distribution = Distribution::parse(&os_release.unwrap_or_default());
    evidence.passthrough_asked = asks_passthrough(&files.text(COMMAND_LINE).unwrap_or_default());
    Ok(evidence)
}

fn platform(files: &dyn Files) -> Platform {
    // The first CPU is enough, and the whole file takes milliseconds on a large machine.
    let start = files.read("proc/cpuinfo", 8192).unwrap_or_default();
    Platform::parse(&String::from_utf8_lossy(&start))
}

/// One card for all the partitions, tiles and virtual functions of a GPU.
fn cards(files: &dyn Files, node: &Node, rules: Rules) -> Vec<Card> {
    let is_virtual = |address: PciAddress| {
        let parent = address.physical_function(files);
        node.gpus.iter().any(|gpu| Some(gpu.pci.address) == parent)
    };
    let functions = node.gpus.chunk_by(|a, b| a.pci.address == b.pci.address);
    functions
        .map(|partitions| &partitions[0])
        .filter(|gpu| !is_virtual(gpu.pci.address))
        .map(|gpu| Card {
            pci: gpu.pci.clone(),
            family: family(&gpu.driver, rules),
            hive: match &gpu.driver {
                Driver::Amd(Some(kfd)) => kfd.hive_id,
                _ => 0,
            },
            mode: mode(files, gpu.pci.address),
        })
        .collect()
}

fn family(driver: &Driver, rules: Rules) -> Family {
    const GFX10: u64 = 100_000;
    match driver {
        Driver::Nvidia { .. } => Family::Nvidia,
        Driver::Amd(Some(kfd)) if kfd.gfx_target_version < GFX10 => Family::Instinct,
        Driver::Amd(Some(kfd)) if kfd.hive_id != 0 && rules >= Rules::SECOND => Family::Instinct,
        Driver::Amd(Some(_)) => Family::Radeon,
        Driver::Amd(None) => Family::HiddenAmd,
        Driver::Intel(_) => Family::Intel,
    }
}

/// The network ports, as a step's launch would judge them.
struct JobPorts {
    /// The ports that serve jobs, with their real places in the PCI tree, whatever `[devices]` says.
    serving: Vec<Nic>,
    down: Vec<DownPort>,
}

impl JobPorts {
    /// `None` if the machine cannot be read or `[devices]` is wrong, so that no launch gets a port.
    fn read(files: &dyn Files, devices: &Node, site: &Site) -> Option<Self> {
        // `devices` lacks the NUMA nodes, and reading them takes time.
        let needs_numa = !site.devices.is_empty()
            || !site.nic.allow.is_empty()
            || devices.nics.iter().any(|nic| !nic.active);
        let mut node = if needs_numa {
            Node::discover(files).ok()?
        } else {
            devices.clone()
        };
        add_allowed_functions(files, &mut node, &site.nic);
        let real = node.nics.clone();
        site.correct(&mut node).ok()?;
        let pairing = Pairing::new(&node, &Network::for_step(files, &node), &site.nic);
        Some(Self {
            serving: pairing.usable.iter().map(|it| real[it.0].clone()).collect(),
            down: down_ports(&node, &pairing),
        })
    }
}

/// The ports that might serve jobs, whatever their rates and the site's settings.
fn candidates(node: &Node) -> Vec<Nic> {
    let verdicts = PortVerdicts::new(node, &Network::default(), &NicSettings::default());
    let ports = verdicts.candidates().into_iter();
    ports.map(|port| node.nics[port.0].clone()).collect()
}

fn down_ports(node: &Node, pairing: &Pairing) -> Vec<DownPort> {
    let mut down = Vec::new();
    for gpu in node.gpu_indices() {
        let missed = pairing.missed(node, BTreeSet::from([&[gpu][..]]));
        down.extend(missed.into_iter().map(|nic| DownPort {
            name: nic.to_string().escape_default().to_string(),
            adapter: nic.pci.address,
            gpu: node.gpu(gpu).pci.address,
        }));
    }
    down
}

/// Every adapter with a link to a network, since storage may reach GPU memory through one that serves no job.
fn adapters(files: &dyn Files, node: &Node) -> Vec<Adapter> {
    let mut ports: Vec<_> = node.nics.iter().collect();
    ports.retain(|nic| nic.active && nic.fabric != Fabric::NvSwitchManagement);
    ports.dedup_by_key(|nic| nic.pci.address);
    ports
        .into_iter()
        .map(|nic| Adapter {
            name: nic.device.escape_default().to_string(),
            pci: nic.pci.clone(),
            mode: mode(files, nic.pci.address),
        })
        .collect()
}

/// The links above GPUs and rails that use fewer than 16 lanes. No link has more than 16, so the
/// maximum width is read only for the ends of these links.
fn links(files: &dyn Files, node: &Node, rails: &[Nic], rules: Rules) -> Vec<PcieLink> {
    /// 2.5 GT/s, in whole GT/s.
    const LOWEST_SPEED: u32 = 2;
    let of_rails = rails
        .iter()
        .flat_map(|nic| nic.dma.iter().chain([&nic.pci]));
    let mut beneath: BTreeMap<[PciAddress; 2], BTreeSet<PciAddress>> = BTreeMap::new();
    for device in node.gpus.iter().map(|gpu| &gpu.pci).chain(of_rails) {
        // From the root port down, every second step is a link, and the others are inside a switch.
        let path = [&device.bridges[..], &[device.address]].concat();
        for ends in path.chunks_exact(2) {
            let ends = [ends[0], ends[1].first_function()];
            beneath.entry(ends).or_default().insert(device.address);
        }
    }
    files.ask_ahead(&Vec::from_iter(
        beneath.keys().map(|it| LinkFile::Width.path(it[1])),
    ));
    let lanes = |(ends, devices): ([PciAddress; 2], _)| {
        let lanes = LinkFile::Width.read(files, ends[1]).filter(|&it| it < 16)?;
        Some((ends, lanes, devices))
    };
    let narrow = Vec::from_iter(beneath.into_iter().filter_map(lanes));
    let ends = narrow.iter().flat_map(|(ends, ..)| *ends);
    files.ask_ahead(&Vec::from_iter(ends.map(|it| LinkFile::MaxWidth.path(it))));
    let lower_ends = narrow.iter().map(|([_, lower], ..)| *lower);
    files.ask_ahead(&Vec::from_iter(
        lower_ends.map(|it| LinkFile::Speed.path(it)),
    ));
    let link = |(ends, lanes, devices): ([PciAddress; 2], _, _)| {
        let [upper, lower] = ends.map(|end| LinkFile::MaxWidth.read(files, end));
        Some(PcieLink {
            ends,
            lanes,
            possible: upper?.min(lower?),
            is_at_lowest_speed: rules >= Rules::SECOND
                && LinkFile::Speed.read(files, ends[1]) == Some(LOWEST_SPEED),
            devices: Vec::from_iter(devices),
        })
    };
    narrow.into_iter().filter_map(link).collect()
}

/// If automatic NUMA balancing is on, the vendor's guide that advises against it for these GPUs.
fn balancing_against(files: &dyn Files, node: &Node, platform: Platform) -> Option<&'static str> {
    /// KFD's numbers for gfx940 to gfx95x: the MI300 and its successors.
    const MI300: Range<u64> = 90_400..100_000;
    let guide = |gpu: &Gpu| match &gpu.driver {
        Driver::Amd(Some(kfd)) if MI300.contains(&kfd.gfx_target_version) => {
            Some("AMD's system optimization guide")
        }
        _ if platform == Platform::NotX86 && gpu.own_numa(files).is_some() => {
            Some("NVIDIA's guide to Grace")
        }
        _ => None,
    };
    let is_on = || {
        files
            .text("proc/sys/kernel/numa_balancing")
            .is_ok_and(|it| it != "0")
    };
    let guide = guide(node.gpus.first()?)?;
    if is_on() { Some(guide) } else { None }
}

fn mode(files: &dyn Files, address: PciAddress) -> IommuMode {
    let group = format!("{}/iommu_group", address.sysfs());
    // Only the link tells a device without a group from an old kernel's group without a type.
    if (files.link(&group)).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return IommuMode::Absent;
    }
    match files.text(&format!("{group}/type")) {
        Ok(text) => IommuMode::parse(&text),
        Err(error) => IommuMode::Unknown(format!("iommu_group/type: {}", error.source.kind())),
    }
}

fn kernel_log(files: &dyn Files) -> Result<KernelLog, String> {
    let records = (files.read(KERNEL_LOG, limits::FILE_BYTES))
        .map_err(|error| format!("/{KERNEL_LOG}: {}", error.kind()))?;
    let mut log = KernelLog::parse(&String::from_utf8_lossy(&records));
    if !log.faults.is_empty() {
        log.resolve(&PciAddress::all(files));
    }
    Ok(log)
}

fn peer_memory(files: &dyn Files) -> PeerMemory {
    // The places that NCCL looks in.
    let modules = [
        "sys/module/nvidia_peermem/version",
        "sys/kernel/mm/memory_peers/nv_mem/version",
        "sys/kernel/mm/memory_peers/nv_mem_nc/version",
    ];
    if modules.iter().any(|path| files.text(path).is_ok()) {
        return PeerMemory::Module;
    }
    let text = |path| files.text(path).unwrap_or_default();
    let release = text("proc/sys/kernel/osrelease");
    let release = release
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    if text(NVIDIA_VERSION).contains("Open Kernel Module") && release.ge([5, 12]) {
        PeerMemory::DmaBuf
    } else {
        PeerMemory::Missing
    }
}

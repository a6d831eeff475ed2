//! The GPUs and NICs of an export.

use std::collections::HashMap;

use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::NicIndex;
use gpu_affinity_core::node::{
    Driver, Fabric, Gpu, Nic, NicSigns, Node, NumaId, Pci, RenderMinor, Vendor,
};
use gpu_affinity_core::sys::{limits, printable};

use super::object::{Function, Object, ObjectType, Topology};
use crate::input::xml;

/// The vendor and device ids of Cassini 1 and 2.
const SLINGSHOT: [(u16, u16); 2] = [(0x17db, 0x0501), (0x1590, 0x0371)];
const AMAZON: u16 = 0x1d0f;
const ETHERNET: u16 = 0x0200;

/// Every PCI function but the bridges.
pub(super) fn functions<'a>(
    topology: &'a Topology,
) -> impl Iterator<Item = (Object<'a>, Function)> {
    let objects = topology.of_kind(ObjectType::PciDevice);
    objects.filter_map(|object| Some((object, object.pci()?)))
}

/// Who made a function, if it is a GPU.
pub(super) fn gpu_vendor(ids: Function) -> Option<Vendor> {
    Vendor::of_gpu(ids.address, ids.vendor.into(), u32::from(ids.class) << 8)
}

/// Adds the devices to a machine that has its CPUs.
pub(super) fn read(topology: &Topology, node: &mut Node) -> Result<(), String> {
    let mut functions: Vec<_> = functions(topology).collect();
    functions.sort_by_key(|(_, ids)| ids.address);
    let mut pairs = functions.windows(2);
    if let Some(&[_, (object, ids)]) = pairs.find(|pair| pair[0].1.address == pair[1].1.address) {
        let why = format!("{} is listed twice", ids.address);
        return Err(xml::at(object.element(), why));
    }
    let (mut gpus, mut nics) = (Vec::new(), Vec::<Nic>::new());
    let mut signs = NicSigns::default();
    for (object, ids) in functions {
        let place = || locate(object, ids, near_nodes(topology, object, node));
        if let Some(vendor) = gpu_vendor(ids) {
            gpus.extend(gpu_parts(object, vendor, &place()).take(limits::GPUS + 1));
        } else if SLINGSHOT.contains(&(ids.vendor, ids.device)) {
            let earlier = nics.iter().filter(|nic| nic.fabric == Fabric::Slingshot);
            nics.push(slingshot(object, earlier.count(), place()));
        } else if (ids.vendor, ids.device) == NicSigns::DMA_FUNCTION {
            signs.dma_functions.push(place());
        } else if object.os_devices().any(Object::is_openfabrics) {
            (signs.subsystems).extend(ids.subsystem.map(|it| (ids.address, it)));
            nics.extend(rdma_ports(object, ids, &place()).take(limits::NICS + 1));
        }
        if gpus.len() > limits::GPUS || nics.len().max(signs.dma_functions.len()) > limits::NICS {
            return Err(format!(
                "it has over {} GPUs or {} ports",
                limits::GPUS,
                limits::NICS
            ));
        }
    }
    signs.apply(&mut nics);
    node.gpus = gpus;
    node.nics = nics;
    Ok(())
}

/// The InfiniBand subnet of each port, which its first GID names.
pub(super) fn network(topology: &Topology, node: &Node) -> Network {
    let devices = topology.of_kind(ObjectType::OsDevice);
    let devices = devices.filter(|device| device.is_openfabrics());
    let devices: HashMap<String, Object> = devices.map(|device| (device.name(), device)).collect();
    let mut network = Network::default();
    for (index, nic) in node.nics.iter().enumerate() {
        let gid = || {
            Object::info(
                *devices.get(&nic.device)?,
                &format!("Port{}GID0", nic.port?),
            )
        };
        if nic.fabric == Fabric::InfiniBand
            && let Some(gid) = gid()
        {
            network.note_gid(NicIndex(index), gid);
        }
    }
    network
}

fn locate(object: Object, ids: Function, numa: Vec<NumaId>) -> Pci {
    let mut pci = Pci {
        address: ids.address,
        numa,
        ..Pci::default()
    };
    for bridge in (object.ancestors()).filter(|above| above.kind() == ObjectType::Bridge) {
        match bridge.pci() {
            Some(ids) => pci.bridges.insert(0, ids.address),
            None => {
                pci.host_bridge = host_bridge(bridge).unwrap_or_default();
                break;
            }
        }
    }
    pci
}

/// sysfs names a host bridge after its first bus: `0000:[2b-3b]` is `pci0000:2b`.
fn host_bridge(bridge: Object) -> Option<String> {
    let (domain, buses) = bridge.element().attribute("bridge_pci")?.split_once(":[")?;
    let hex = |text: &str| u32::from_str_radix(text.trim(), 16).ok();
    let (domain, bus) = (hex(domain)?, hex(buses.split('-').next()?)?);
    Some(format!("pci{domain:04x}:{bus:02x}"))
}

/// The NUMA nodes next to a device, each whole, as sysfs would give them. On some boards hwloc attaches a device to
/// one L3 cache, from a table of its own that the plugin does not have.
fn near_nodes(topology: &Topology, object: Object, node: &Node) -> Vec<NumaId> {
    let near = node.numa_of(object.cpus());
    let with_cpus = node.numa.iter().filter(|numa| !numa.cpus.is_empty());
    // hwloc attaches a device of unknown locality to the whole machine. That still locates the device if the
    // machine has only one NUMA node with CPUs, but not if the export has left the other NUMA nodes out.
    let is_located =
        near.len() < with_cpus.count() || (near.len() == 1 && topology.lists_every_numa_node(node));
    if is_located { near } else { Vec::new() }
}

/// A GPU, or each of its partitions or tiles.
fn gpu_parts(object: Object, vendor: Vendor, pci: &Pci) -> impl Iterator<Item = Gpu> {
    let named = |prefix: &'static str| {
        (object.os_devices()).filter(move |child| child.name().starts_with(prefix))
    };
    let told = |key| (object.os_devices()).find_map(|child| child.info(key).map(printable));
    // An export has neither NVIDIA's device minors nor KFD's order.
    let (driver, parts) = match vendor {
        Vendor::Nvidia => (
            Driver::Nvidia {
                minor: None,
                uuid: told("NVIDIAUUID"),
                model: told("GPUModel"),
            },
            1,
        ),
        Vendor::Amd => (Driver::Amd(None), named("rsmi").count()),
        Vendor::Intel => {
            let render =
                named("renderD").find_map(|child| child.name()["renderD".len()..].parse().ok());
            // Level Zero lists the tiles inside the card, or beside each other in a flat hierarchy.
            let tiles = named("ze").map(|device| device.os_devices().count().max(1));
            (Driver::Intel(render.map(RenderMinor)), tiles.sum())
        }
    };
    (0..parts.max(1) as u32).map(move |part| Gpu {
        pci: pci.clone(),
        partition: (parts > 1).then_some(part),
        driver: driver.clone(),
        slice: None,
    })
}

/// A Slingshot adapter. An export names only its Ethernet interface, `hsn2` for `cxi2`, and not the state of its
/// link.
fn slingshot(object: Object, earlier: usize, pci: Pci) -> Nic {
    let number = |interface: Object| interface.name().strip_prefix("hs")?.get(1..)?.parse().ok();
    let number = object.os_devices().find_map(number).unwrap_or(earlier);
    Nic::new(format!("cxi{number}"), None, Fabric::Slingshot, true, pci)
}

fn rdma_ports(object: Object, ids: Function, pci: &Pci) -> impl Iterator<Item = Nic> {
    let devices = object.os_devices().filter(|child| child.is_openfabrics());
    devices.flat_map(move |device| {
        (1..).map_while(move |port| {
            let active = device.info(&format!("Port{port}State"))?.trim() == "4";
            // An export has no link layer. One function can have a port of each, and only on
            // InfiniBand does an active port have a LID.
            let lacks_lid = active && device.info(&format!("Port{port}LID")) == Some("0x0");
            let fabric = match ids.vendor {
                AMAZON => Fabric::Other,
                _ if ids.class == ETHERNET || lacks_lid => Fabric::Roce,
                _ => Fabric::InfiniBand,
            };
            Some(Nic::new(
                device.name(),
                Some(port),
                fabric,
                active,
                pci.clone(),
            ))
        })
    })
}

//! The GPUs and NICs of an export.

use gpu_affinity_core::limits;
use gpu_affinity_core::node::{
    Driver, Fabric, Gpu, Nic, Node, NumaId, Pci, PciAddress, RenderMinor, Vendor,
};
use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::{
    DownstreamAttributes, ObjectAttributes, PCIDeviceAttributes, UpstreamAttributes,
};
use hwlocality::object::types::{OSDeviceType, ObjectType};

use super::{cpus, info, name};

/// The vendor and device ids of Cassini 1 and 2.
const SLINGSHOT: [(u16, u16); 2] = [(0x17db, 0x0501), (0x1590, 0x0371)];
const AMAZON: u16 = 0x1d0f;
const ETHERNET: u16 = 0x0200;

/// Every PCI function but the bridges.
pub(super) fn functions(
    topology: &Topology,
) -> impl Iterator<Item = (&TopologyObject, &PCIDeviceAttributes)> {
    let objects = topology.objects_with_type(ObjectType::PCIDevice);
    objects.filter_map(|object| Some((object, ids(object)?)))
}

pub(super) fn ids(object: &TopologyObject) -> Option<&PCIDeviceAttributes> {
    match object.attributes()? {
        ObjectAttributes::PCIDevice(ids) => Some(ids),
        _ => None,
    }
}

pub(super) fn address(ids: &PCIDeviceAttributes) -> PciAddress {
    PciAddress {
        domain: ids.domain().into(),
        bus: ids.bus_id(),
        device: ids.bus_device(),
        function: ids.function(),
    }
}

/// Adds the devices to a machine that has its CPUs.
pub(super) fn read(topology: &Topology, node: &mut Node) -> Result<(), String> {
    let mut functions: Vec<_> = functions(topology).collect();
    functions.sort_by_key(|(_, ids)| address(ids));
    if let Some(pair) = functions
        .windows(2)
        .find(|pair| address(pair[0].1) == address(pair[1].1))
    {
        return Err(format!("{} is listed twice", address(pair[0].1)));
    }
    for (object, ids) in functions {
        let pci = locate(object, address(ids), near_nodes(topology, object, node));
        match Vendor::of_gpu(
            pci.address,
            ids.vendor_id().into(),
            u32::from(ids.class_id()) << 8,
        ) {
            Some(vendor) => node.gpus.extend(gpus(object, vendor, &pci)),
            None if SLINGSHOT.contains(&(ids.vendor_id(), ids.device_id())) => {
                let earlier = node
                    .nics
                    .iter()
                    .filter(|nic| nic.fabric == Fabric::Slingshot)
                    .count();
                node.nics.push(slingshot(object, earlier, pci));
            }
            None => node.nics.extend(rdma_ports(object, ids, &pci)),
        }
        if node.gpus.len() > limits::GPUS || node.nics.len() > limits::NICS {
            return Err(format!(
                "it has over {} GPUs or {} ports",
                limits::GPUS,
                limits::NICS
            ));
        }
    }
    Nic::classify(&mut node.nics);
    Ok(())
}

fn locate(object: &TopologyObject, own: PciAddress, numa: Vec<NumaId>) -> Pci {
    let mut pci = Pci {
        address: own,
        numa,
        ..Pci::default()
    };
    for above in object.ancestors() {
        let Some(ObjectAttributes::Bridge(bridge)) = above.attributes() else {
            continue;
        };
        if let Some(UpstreamAttributes::PCI(ids)) = bridge.upstream_attributes() {
            pci.bridges.insert(0, address(ids));
        } else if let Some(DownstreamAttributes::PCI(bus)) = bridge.downstream_attributes() {
            pci.host_bridge = format!("pci{:04x}:{:02x}", bus.domain(), bus.secondary_bus());
            break;
        }
    }
    pci
}

/// Whole NUMA nodes, as sysfs would say. On some boards hwloc hangs a device off one L3 cache, from
/// a table of its own that the plugin does not have.
fn near_nodes(topology: &Topology, object: &TopologyObject, node: &Node) -> Vec<NumaId> {
    let all = node.cpus();
    let near = object
        .first_non_io_ancestor()
        .map(|above| cpus::within(above, &all));
    let near = node.numa_of(&near.unwrap_or_default());
    // An export made inside a job lacks the nodes that the job did not hold.
    let whole = topology.complete_nodeset().weight() == Some(node.numa.len());
    // hwloc hangs a device of unknown locality off the whole machine.
    let telling = near.len() < node.numa_of(&all).len() || (near.len() == 1 && whole);
    if telling { near } else { Vec::new() }
}

fn gpus(object: &TopologyObject, vendor: Vendor, pci: &Pci) -> Vec<Gpu> {
    let named = |prefix: &'static str| {
        object
            .io_children()
            .filter(move |child| name(child).starts_with(prefix))
    };
    let told = |key| {
        object
            .io_children()
            .find_map(|child| info(child, key))
            .map(str::to_owned)
    };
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
                named("renderD").find_map(|child| name(child)["renderD".len()..].parse().ok());
            // Level Zero lists the tiles inside the card, or beside each other in a flat hierarchy.
            let tiles = named("ze").map(|device| device.io_arity().max(1)).sum();
            (Driver::Intel(render.map(RenderMinor)), tiles)
        }
    };
    let gpu = |part| Gpu {
        pci: pci.clone(),
        partition: (parts > 1).then_some(part),
        driver: driver.clone(),
        slice: None,
    };
    (0..parts.max(1) as u32).map(gpu).collect()
}

/// An export names only the Ethernet interface, `hsn2` for `cxi2`, and not the state of its link.
fn slingshot(object: &TopologyObject, earlier: usize, pci: Pci) -> Nic {
    let number = |interface| name(interface).strip_prefix("hs")?.get(1..)?.parse().ok();
    let number = object.io_children().find_map(number).unwrap_or(earlier);
    Nic {
        device: format!("cxi{number}"),
        port: None,
        fabric: Fabric::Slingshot,
        active: true,
        pci,
    }
}

fn rdma_ports(object: &TopologyObject, ids: &PCIDeviceAttributes, pci: &Pci) -> Vec<Nic> {
    let fabric = match (ids.vendor_id(), ids.class_id()) {
        (AMAZON, _) => Fabric::Other,
        (_, ETHERNET) => Fabric::Roce,
        _ => Fabric::InfiniBand,
    };
    let is_rdma = |child: &&TopologyObject| matches!(child.attributes(), Some(ObjectAttributes::OSDevice(device)) if device.device_type() == OSDeviceType::OpenFabrics);
    let mut nics = Vec::new();
    for device in object.io_children().filter(is_rdma) {
        let states =
            (1..).map_while(|port| Some((port, info(device, &format!("Port{port}State"))?)));
        nics.extend(states.map(|(port, state)| Nic {
            device: name(device).to_owned(),
            port: Some(port),
            fabric,
            active: state == "4",
            pci: pci.clone(),
        }));
    }
    nics
}

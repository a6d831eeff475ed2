//! The NVLink and xGMI pairs of an export, which hwloc records if it was built with NVML or RSMI.

use std::collections::{BTreeSet, HashMap};

use gpu_affinity_core::node::{Node, PciAddress};

use super::devices;
use super::matrix::Matrix;
use super::object::{Object, ObjectType, Topology};
use crate::input::links::{Link, Links, nvidia_pairs};

pub(super) fn read(topology: &Topology, node: &Node) -> Result<Links, String> {
    let mut links = Links::default();
    links.nvswitch = topology.objects().any(is_nvswitch);
    nvlink(topology, node, &mut links)?;
    let gpus = devices::functions(topology).filter(|&(_, ids)| devices::gpu_vendor(ids).is_some());
    let hives: Vec<(PciAddress, u64)> = gpus
        .filter_map(|(gpu, ids)| Some((ids.address, hive(gpu)?)))
        .collect();
    for (position, &(a, first)) in hives.iter().enumerate() {
        for &(b, second) in &hives[..position] {
            links.insert(a, b, Link::of_hives(first, second));
        }
    }
    Ok(links)
}

/// The xGMI hive that AMD's library gave for a GPU, where 0 is none.
fn hive(gpu: Object) -> Option<u64> {
    let is_rsmi = |child: &Object| [child.info("Backend"), child.subtype()].contains(&Some("RSMI"));
    let hive = gpu.os_devices().find(is_rsmi)?.info("XGMIHiveID");
    u64::from_str_radix(hive.unwrap_or("0"), 16).ok()
}

fn is_nvswitch(object: Object) -> bool {
    (object.pci()).is_some_and(|ids| (ids.vendor, ids.class) == (0x10de, 0x0680))
}

/// The table's objects are NVML's device beneath each GPU, the switches, and on POWER the packages.
fn nvlink(topology: &Topology, node: &Node, links: &mut Links) -> Result<(), String> {
    let matrix = Matrix::named(topology, "NVLinkBandwidth")?;
    let objects: HashMap<u64, Object> = topology
        .objects()
        .filter_map(|object| Some((object.number("gp_index")?, object)))
        .collect();
    let gpu = |key: &u64| {
        let above = objects.get(key)?.parent()?;
        if above.kind() != ObjectType::PciDevice {
            return None;
        }
        Some(above.pci()?.address)
    };
    let mut listed = BTreeSet::new();
    let mut direct = BTreeSet::new();
    let mut switched = BTreeSet::new();
    for row in &matrix.keys {
        let Some(from) = gpu(row) else { continue };
        listed.insert(from);
        for to in (matrix.keys.iter()).filter(|&&to| matrix.between(*row, to) > Some(0)) {
            if objects.get(to).copied().is_some_and(is_nvswitch) {
                switched.insert(from);
            } else if let Some(to) = gpu(to) {
                direct.insert((from, to));
            }
        }
    }
    // Where hwloc could not see the switches, the matrix holds no link at all and proves nothing.
    if switched.is_empty() && direct.iter().all(|(from, to)| from == to) {
        return Ok(());
    }
    for (a, b) in nvidia_pairs(node) {
        if listed.contains(&a) && listed.contains(&b) {
            let joined =
                direct.contains(&(a, b)) || (switched.contains(&a) && switched.contains(&b));
            links.insert(a, b, if joined { Link::Nv(None) } else { Link::Absent });
        }
    }
    Ok(())
}

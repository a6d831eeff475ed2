//! The NVLink and xGMI pairs of an export, which hwloc records if it was built with NVML or RSMI.

use std::collections::BTreeSet;

use gpu_affinity_core::node::{Node, PciAddress};
use hwlocality::Topology;
use hwlocality::object::TopologyObject;

use super::{devices, info};
use crate::links::{Link, Links, nvidia_pairs};

pub(super) fn read(topology: &Topology, node: &Node) -> Links {
    let mut links = Links::default();
    links.nvswitch = devices::functions(topology).any(|(object, _)| is_nvswitch(object));
    nvlink(topology, node, &mut links);
    let hives: Vec<(PciAddress, u64)> = devices::functions(topology)
        .filter_map(|(object, ids)| {
            let gpu = object
                .io_children()
                .find(|child| info(child, "Backend") == Some("RSMI"))?;
            let hive = u64::from_str_radix(info(gpu, "XGMIHiveID").unwrap_or("0"), 16).ok()?;
            Some((devices::address(ids), hive))
        })
        .collect();
    for (position, &(a, first)) in hives.iter().enumerate() {
        for &(b, second) in &hives[..position] {
            links.insert(a, b, Link::of_hives(first, second));
        }
    }
    links
}

fn is_nvswitch(object: &TopologyObject) -> bool {
    devices::ids(object).is_some_and(|ids| (ids.vendor_id(), ids.class_id()) == (0x10de, 0x0680))
}

fn nvlink(topology: &Topology, node: &Node, links: &mut Links) {
    let matrices = topology
        .distances_with_name("NVLinkBandwidth")
        .unwrap_or_default();
    let Some(matrix) = matrices.first() else {
        return;
    };
    let gpu =
        |object: Option<&TopologyObject>| devices::ids(object?.parent()?).map(devices::address);
    let (mut direct, mut switched) = (BTreeSet::new(), BTreeSet::new());
    for ((from, to), bandwidth) in matrix.object_distances() {
        match gpu(from).filter(|_| bandwidth > 0) {
            Some(from) if to.is_some_and(is_nvswitch) => switched.extend([from]),
            Some(from) => direct.extend(gpu(to).map(|to| (from, to))),
            None => {}
        }
    }
    let listed: BTreeSet<PciAddress> = matrix.objects().filter_map(gpu).collect();
    // Where hwloc could not see the switches, the matrix holds no link at all and proves nothing.
    let telling = !switched.is_empty() || direct.iter().any(|(from, to)| from != to);
    for (a, b) in nvidia_pairs(node) {
        if telling && listed.contains(&a) && listed.contains(&b) {
            let joined =
                direct.contains(&(a, b)) || (switched.contains(&a) && switched.contains(&b));
            links.insert(a, b, if joined { Link::Nv(None) } else { Link::Absent });
        }
    }
}

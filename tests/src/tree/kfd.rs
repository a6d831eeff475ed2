//! KFD's topology: a node for each NUMA node, then one for each AMD GPU partition.

use super::Tree;
use crate::{Amd, Device, Kind, Machine};

const KFD: &str = "sys/devices/virtual/kfd/kfd";
const PCIE: (u64, u64) = (2, 20);
const XGMI: (u64, u64) = (11, 15);

pub fn write(machine: &Machine, tree: &Tree) {
    let gpus: Vec<(&Device, &Amd)> = (machine.devices.iter())
        .filter_map(|device| match (&device.kind, device.driver.as_deref()) {
            (Kind::Amd(amd), Some("amdgpu")) => Some((device, amd)),
            _ => None,
        })
        .collect();
    if gpus.is_empty() {
        return;
    }
    tree.link("sys/class/kfd", "kfd", KFD);
    tree.text(&format!("{KFD}/topology"), "generation_id", gpus.len());
    let first_gpu = gpus.iter().map(|(_, amd)| amd.kfd_node).min().unwrap_or(0);
    for (node, numa) in (0..first_gpu).zip(&machine.numa) {
        let cpus = machine.cpus_where(|cpu| cpu.numa == numa.id).len() as u64;
        let zero = [
            "simd_count",
            "vendor_id",
            "location_id",
            "domain",
            "drm_render_minor",
        ];
        let all = [&[("cpu_cores_count", cpus)][..], &zero.map(|key| (key, 0))].concat();
        write_node(tree, node, 0, &all);
    }
    for (device, amd) in &gpus {
        // Without a NUMA node, the kernel links the GPU to node 0.
        let host = machine
            .numa
            .iter()
            .position(|node| Some(node.id) == device.numa)
            .unwrap_or(0);
        let peers = (gpus.iter())
            .filter(|(_, peer)| amd.hive != 0 && peer.hive == amd.hive)
            .flat_map(|(_, peer)| peer.kfd_node..peer.kfd_node + peer.partitions);
        for partition in 0..amd.partitions {
            let node = amd.kfd_node + partition;
            let peers = peers
                .clone()
                .filter(|peer| *peer != node)
                .map(|peer| (peer, XGMI));
            let links: Vec<_> = [(host as u32, PCIE)].into_iter().chain(peers).collect();
            write_node(
                tree,
                node,
                10_000 + node,
                &gpu(device, amd, partition, links.len()),
            );
            write_links(tree, node, &links);
        }
    }
}

fn gpu(device: &Device, amd: &Amd, partition: u32, links: usize) -> [(&'static str, u64); 17] {
    let address = device.address;
    let function = u64::from(address.function) | u64::from(partition);
    [
        ("cpu_cores_count", 0),
        ("simd_count", 416),
        ("mem_banks_count", 1),
        ("io_links_count", links as u64),
        ("array_count", 8),
        ("simd_arrays_per_engine", 1),
        ("cu_per_simd_array", 14),
        ("simd_per_cu", 4),
        ("gfx_target_version", amd.gfx.into()),
        ("vendor_id", device.vendor.into()),
        ("device_id", device.model.into()),
        (
            "location_id",
            u64::from(address.bus) << 8 | u64::from(address.device) << 3 | function,
        ),
        ("domain", address.domain.into()),
        ("drm_render_minor", (amd.render_minor + partition).into()),
        ("hive_id", amd.hive),
        ("unique_id", amd.unique_id),
        ("num_xcc", 1),
    ]
}

fn write_node(tree: &Tree, node: u32, gpu_id: u32, all: &[(&str, u64)]) {
    let dir = format!("{KFD}/topology/nodes/{node}");
    tree.text(&dir, "gpu_id", gpu_id);
    tree.text(&dir, "name", if gpu_id == 0 { "" } else { "ip discovery" });
    tree.dir(&format!("{dir}/io_links"));
    properties(tree, &dir, all);
}

fn write_links(tree: &Tree, node: u32, links: &[(u32, (u64, u64))]) {
    for (index, &(to, (kind, weight))) in links.iter().enumerate() {
        let dir = format!("{KFD}/topology/nodes/{node}/io_links/{index}");
        let ends = [("node_from", node.into()), ("node_to", to.into())];
        properties(
            tree,
            &dir,
            &[("type", kind), ends[0], ends[1], ("weight", weight)],
        );
    }
}

fn properties(tree: &Tree, dir: &str, all: &[(&str, u64)]) {
    let lines: Vec<_> = all
        .iter()
        .map(|(key, value)| format!("{key} {value}"))
        .collect();
    tree.text(dir, "properties", lines.join("\n"));
}

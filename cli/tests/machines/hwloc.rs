//! Discovery against hwloc's reading of the same tree, and one plan from a tree, its capture and
//! its lstopo export.

use std::collections::BTreeMap;
use std::path::Path;

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::node::{Core, Directory, Node, Pci};
use gpu_affinity_testkit::{Kind, Machine, machines};
use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::{ObjectAttributes, PCIDeviceAttributes, UpstreamAttributes};
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::TypeFilter;
use serde_json::Value;

use crate::fleet;
use crate::run::{self, json};

fn cpus(object: &TopologyObject) -> CpuSet {
    object
        .cpuset()
        .unwrap()
        .iter_set()
        .map(|cpu| usize::from(cpu) as u32)
        .collect()
}

fn address(ids: &PCIDeviceAttributes) -> String {
    format!(
        "{:04x}:{:02x}:{:02x}.{}",
        ids.domain(),
        ids.bus_id(),
        ids.bus_device(),
        ids.function()
    )
}

fn assert_same_cpus(node: &Node, hwloc: &Topology) {
    let ours = |key: &dyn Fn(&Core) -> Option<u32>| {
        let mut groups: BTreeMap<_, CpuSet> = BTreeMap::new();
        node.cores.iter().for_each(|core| {
            groups
                .entry(key(core))
                .or_default()
                .extend(core.threads.clone())
        });
        groups.into_values().collect::<Vec<_>>()
    };
    let theirs = |kind| hwloc.objects_with_type(kind).map(cpus).collect::<Vec<_>>();
    assert_eq!(
        ours(&|core| Some(core.threads[0])),
        theirs(ObjectType::Core)
    );
    assert_eq!(ours(&|core| core.l3), theirs(ObjectType::L3Cache));
    assert_eq!(ours(&|core| Some(core.socket)), theirs(ObjectType::Package));

    let objects: BTreeMap<_, _> = hwloc
        .objects_with_type(ObjectType::NUMANode)
        .map(|numa| (numa.os_index().unwrap() as u32, numa))
        .collect();
    assert!(objects.keys().eq(node.numa.iter().map(|numa| &numa.id.0)));
    let latency = hwloc.distances_with_name("NUMALatency").unwrap();
    for (numa, &object) in node.numa.iter().zip(objects.values()) {
        assert_eq!(numa.has_memory, object.total_memory() > 0);
        // hwloc gives a node without CPUs those that are nearest to it.
        assert!(
            numa.cpus.is_empty() || numa.cpus == cpus(object),
            "NUMA node {}",
            numa.id
        );
        let row = objects
            .values()
            .map(|to| latency[0].object_pair_distance((object, to)).unwrap().0 as u32);
        assert_eq!(numa.distances, row.collect::<Vec<_>>());
    }
}

fn assert_same_place(node: &Node, pci: &Pci, hwloc: &Topology) {
    let wanted = pci.address.to_string();
    let is_it = |object: &&TopologyObject| matches!(object.attributes(), Some(ObjectAttributes::PCIDevice(ids)) if address(ids) == wanted);
    let device = hwloc
        .objects_with_type(ObjectType::PCIDevice)
        .find(is_it)
        .unwrap();
    let near = if pci.numa.is_empty() {
        node.cpus()
    } else {
        node.cpus_of(&pci.numa)
    };
    assert_eq!(
        near,
        cpus(device.first_non_io_ancestor().unwrap()),
        "{wanted}"
    );
    let bridges = device
        .ancestors()
        .filter_map(|above| match above.attributes()? {
            ObjectAttributes::Bridge(bridge) => match bridge.upstream_attributes()? {
                UpstreamAttributes::PCI(ids) => Some(address(ids)),
            },
            _ => None,
        });
    assert!(
        bridges.eq(pci.bridges.iter().rev().map(ToString::to_string)),
        "{wanted}"
    );
}

fn plans(node: &Path) -> [Value; 2] {
    ["plan", "plan -n3 --gpu-affinity auto,visible=own,mem=bind"].map(|words| json(node, words))
}

/// An export lacks KFD's order, so it gives no ROCR numbers.
fn without_numbering(mut plans: [Value; 2]) -> [Value; 2] {
    for plan in &mut plans {
        plan["notes"].take();
        plan["tasks"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|task| drop(task["env"].take()));
    }
    plans
}

fn check(machine: Machine) {
    let tree = machine.tree();
    let node = Node::discover(&Directory(tree.path().into())).unwrap();
    let xml = run::lstopo(tree.path());
    let builder = Topology::builder()
        .with_io_type_filter(TypeFilter::KeepAll)
        .unwrap();
    let hwloc = builder.from_xml(&xml).unwrap().build().unwrap();
    assert_same_cpus(&node, &hwloc);
    let devices = || {
        node.gpus
            .iter()
            .map(|gpu| &gpu.pci)
            .chain(node.nics.iter().map(|nic| &nic.pci))
    };
    // hwloc 2 leaves out wider domains.
    devices()
        .filter(|pci| pci.address.domain <= 0xffff)
        .for_each(|pci| assert_same_place(&node, pci, &hwloc));

    let expected = plans(tree.path());
    let capture = run::capture(tree.path());
    assert_eq!(plans(capture.path()), expected);

    // Without the vendors' libraries hwloc sees no partitions or tiles.
    if node.gpus.iter().any(|gpu| gpu.partition.is_some())
        || devices().any(|pci| pci.address.domain > 0xffff)
    {
        return;
    }
    let export = run::file(xml.as_bytes());
    match machine
        .devices
        .iter()
        .any(|device| matches!(device.kind, Kind::Amd(_)))
    {
        true => assert_eq!(
            without_numbering(plans(export.path())),
            without_numbering(expected)
        ),
        false => assert_eq!(plans(export.path()), expected),
    }
    assert_eq!(
        json(export.path(), "topo")["nics"],
        json(tree.path(), "topo")["nics"]
    );
}

macro_rules! agree {
    ($($name:ident: $machine:expr,)*) => {$(
        #[test]
        fn $name() {
            check($machine);
        }
    )*};
}

agree! {
    dgx_a100: machines::dgx_a100(),
    hgx_h100: machines::hgx_h100(),
    mi250: machines::mi250(),
    frontier: machines::frontier(),
    lab_sparse_nvidia: machines::lab_sparse_nvidia(),
    lab_sparse_amd: machines::lab_sparse_amd(),
    lab_paired: machines::lab_paired(),
    grace_hopper: fleet::grace_hopper(),
    gb200: fleet::gb200(),
    memoryless: fleet::memoryless(),
    power9: fleet::power9(),
    mi300a: fleet::mi300a(1),
    mi300a_partitioned: fleet::mi300a(6),
    aurora: fleet::aurora(),
    mixed: fleet::mixed(),
    aws: fleet::aws(),
    roce_with_a_port_down: fleet::roce_with_a_port_down(),
    b200_management: fleet::b200_management(),
    wide_domain: fleet::wide_domain(),
    offline: fleet::offline(),
    azure: fleet::azure(),
}

//! The cores and NUMA nodes of an export.

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::limits;
use gpu_affinity_core::node::{Core, Node, NumaId, NumaNode};
use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::types::ObjectType;

/// The machine, without devices.
pub(super) fn read(topology: &Topology) -> Result<Node, String> {
    let threads = numbered(topology, ObjectType::PU, limits::CPUS)?;
    let online: CpuSet = threads.iter().map(|&(cpu, _)| cpu).collect();
    let numa = numa_nodes(topology, &online)?;
    let (mut seen, mut caches, mut sockets) = (CpuSet::default(), Vec::new(), Vec::new());
    let mut cores = Vec::new();
    for (cpu, thread) in threads {
        if seen.contains(cpu) {
            continue;
        }
        let above = |kind| thread.first_ancestor_with_type(kind);
        let siblings = within(above(ObjectType::Core).unwrap_or(thread), &online);
        let whole = siblings.contains(cpu) && !siblings.intersects(&seen);
        let node = numa
            .iter()
            .find(|node| whole && siblings.is_subset(&node.cpus));
        let node = node.ok_or_else(|| format!("the core of CPU {cpu} is not in one NUMA node"))?;
        seen |= &siblings;
        cores.push(Core {
            threads: siblings.iter().collect(),
            numa: node.id,
            l3: above(ObjectType::L3Cache).map(|cache| count(&mut caches, cache)),
            socket: count(
                &mut sockets,
                above(ObjectType::Package).unwrap_or(topology.root_object()),
            ),
        });
    }
    Ok(Node {
        cores,
        numa,
        gpus: Vec::new(),
        nics: Vec::new(),
    })
}

/// Those of `cpus` that an object covers.
pub(super) fn within(object: &TopologyObject, cpus: &CpuSet) -> CpuSet {
    let Some(set) = object.cpuset() else {
        return CpuSet::default();
    };
    // hwloc's sets can be infinite.
    let listed = set
        .iter_set()
        .map(usize::from)
        .take_while(|&cpu| cpu < limits::CPUS as usize);
    listed
        .map(|cpu| cpu as u32)
        .filter(|&cpu| cpus.contains(cpu))
        .collect()
}

/// The objects of one type, by the kernel's number.
fn numbered(
    topology: &Topology,
    kind: ObjectType,
    limit: u32,
) -> Result<Vec<(u32, &TopologyObject)>, String> {
    let number = |object: &TopologyObject| {
        u32::try_from(object.os_index()?)
            .ok()
            .filter(|&number| number < limit)
    };
    let objects: Option<Vec<_>> = topology
        .objects_with_type(kind)
        .map(|object| Some((number(object)?, object)))
        .collect();
    let mut objects = objects.ok_or_else(|| format!("a {kind} has no os_index below {limit}"))?;
    objects.sort_by_key(|&(number, _)| number);
    match objects.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(format!("{kind} {} is listed twice", pair[0].0)),
        None => Ok(objects),
    }
}

/// An object's position among those of its type, in the order that they are met.
fn count(met: &mut Vec<u64>, object: &TopologyObject) -> u32 {
    let id = object.global_persistent_index();
    let position = met
        .iter()
        .rposition(|&other| other == id)
        .unwrap_or_else(|| {
            met.push(id);
            met.len() - 1
        });
    position as u32
}

fn numa_nodes(topology: &Topology, online: &CpuSet) -> Result<Vec<NumaNode>, String> {
    let objects = numbered(topology, ObjectType::NUMANode, limits::NUMA_NODES)?;
    let sizes_known = objects.iter().any(|(_, object)| object.total_memory() > 0);
    let matrices = topology
        .distances_with_type(None, ObjectType::NUMANode)
        .unwrap_or_default();
    let latency = matrices
        .iter()
        .find(|matrix| matrix.name().is_none_or(|name| name == c"NUMALatency"));
    let distance = |from: &TopologyObject, to: &TopologyObject| {
        let listed = latency.and_then(|matrix| matrix.object_pair_distance((from, to)));
        // Without a table, these are the kernel's own defaults.
        let default = if std::ptr::eq(from, to) { 10 } else { 20 };
        listed
            .and_then(|(there, _)| u32::try_from(there).ok())
            .unwrap_or(default)
    };
    let node = |&(id, object): &(u32, &TopologyObject)| NumaNode {
        id: NumaId(id),
        cpus: within(object, online),
        has_memory: !sizes_known || object.total_memory() > 0,
        distances: objects.iter().map(|(_, to)| distance(object, to)).collect(),
    };
    let mut nodes: Vec<NumaNode> = objects.iter().map(node).collect();
    // hwloc gives HBM and GPU memory the CPUs next to them. The kernel puts each CPU in one node:
    // ordinary memory before special, and a small set of CPUs before a larger.
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|&n| {
        (
            objects[n].1.subtype().is_some_and(|kind| kind != c"DRAM"),
            nodes[n].cpus.len(),
        )
    });
    let mut taken = CpuSet::default();
    for n in order {
        nodes[n].cpus = &nodes[n].cpus - &taken;
        taken |= &nodes[n].cpus;
    }
    Ok(nodes)
}

//! The cores and NUMA nodes of an export.

use std::collections::HashMap;

use gpu_affinity_core::node::{Core, Node, NumaId, NumaNode};
use gpu_affinity_core::sys::{CpuSet, limits};

use super::matrix::Matrix;
use super::object::{self, Object, ObjectType, Topology};
use super::remedy;
use crate::input::xml;

/// The machine, without devices.
pub(super) fn read(topology: &Topology) -> Result<Node, String> {
    let mut threads = numbered(topology, ObjectType::Pu, "CPU", limits::CPUS)?;
    threads.retain(|(_, thread)| !thread.cpus().is_empty());
    if threads.is_empty() {
        return Err(concat!("it lists no cores, so no task can be placed; ", remedy!()).into());
    }
    let online: CpuSet = threads.iter().map(|&(cpu, _)| cpu).collect();
    let numa = numa_nodes(topology, &online)?;
    let mut seen = CpuSet::default();
    let mut caches = HashMap::new();
    let mut sockets = HashMap::new();
    let mut cores = Vec::new();
    for (cpu, thread) in threads {
        if seen.contains(cpu) {
            continue;
        }
        let siblings = thread.above(ObjectType::Core).unwrap_or(thread).cpus() & &online;
        let node = numa.iter().find(|node| node.cpus.contains(cpu));
        // A cgroup never allows a NUMA node without memory, so lstopo leaves that out by default.
        let node =
            node.ok_or_else(|| format!("it leaves out the NUMA node of CPU {cpu}; {}", remedy!()))?;
        if !siblings.contains(cpu) || siblings.intersects(&seen) || !siblings.is_subset(&node.cpus)
        {
            let why = format!("the core of CPU {cpu} is not in one NUMA node");
            return Err(xml::at(thread.element(), why));
        }
        seen |= &siblings;
        let socket = thread.above(ObjectType::Package).unwrap_or(topology.root());
        cores.push(Core {
            threads: siblings.iter().collect(),
            numa: node.id,
            l3: (thread.above(ObjectType::L3Cache)).map(|cache| ordinal(&mut caches, cache)),
            socket: ordinal(&mut sockets, socket),
        });
    }
    Ok(Node {
        cores,
        numa,
        gpus: Vec::new(),
        nics: Vec::new(),
    })
}

/// The objects of one kind, by the kernel's number.
fn numbered<'a>(
    topology: &'a Topology,
    kind: ObjectType,
    noun: &str,
    limit: u32,
) -> Result<Vec<(u32, Object<'a>)>, String> {
    let with_number = |object: Object<'a>| match object.number("os_index") {
        Some(number) if number < limit.into() => Ok((number as u32, object)),
        _ => Err(xml::at(
            object.element(),
            format!("this {noun} has no os_index below {limit}"),
        )),
    };
    let objects = topology.of_kind(kind).map(with_number);
    let mut objects = objects.collect::<Result<Vec<_>, _>>()?;
    objects.sort_by_key(|&(number, _)| number);
    match objects.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(&[_, (number, object)]) => Err(xml::at(
            object.element(),
            format!("{noun} {number} is listed twice"),
        )),
        _ => Ok(objects),
    }
}

/// An object's position among those of its kind, in the order that they are met.
fn ordinal(met: &mut HashMap<usize, u32>, object: Object) -> u32 {
    let next = met.len() as u32;
    *met.entry(object.position).or_insert(next)
}

fn numa_nodes(topology: &Topology, online: &CpuSet) -> Result<Vec<NumaNode>, String> {
    let mut objects = numbered(
        topology,
        ObjectType::NumaNode,
        "NUMA node",
        limits::NUMA_NODES,
    )?;
    // Version 1 lists no NUMA node on a machine that has just one.
    if objects.is_empty() && topology.version < 2 {
        objects.push((0, topology.root()));
    }
    // hwloc gives HBM and GPU memory the CPUs next to them, but the kernel puts each CPU in one NUMA node only. So
    // ordinary memory takes its CPUs before special memory, and a small set of CPUs before a larger one.
    objects.sort_by_cached_key(|(_, object)| {
        let special = object.subtype().is_some_and(|kind| kind != "DRAM");
        (special, (object.cpus() & online).len())
    });
    let has_size = |object: Object| object.number("local_memory").is_some_and(|bytes| bytes > 0);
    let sizes_known = objects.iter().any(|&(_, object)| has_size(object));
    let mut free = online.clone();
    let mut nodes = Vec::new();
    for (id, object) in objects {
        let cpus = object.cpus() & &free;
        free = &free - &cpus;
        // Version 1 keeps a NUMA node that the cgroup denies, but takes it out of its own nodeset.
        let denied = object::set(object.element(), "nodeset")?.is_some_and(|set| set.is_empty());
        if !denied || !cpus.is_empty() {
            nodes.push(NumaNode {
                id: NumaId(id),
                cpus,
                has_memory: !sizes_known || has_size(object),
                distances: Vec::new(),
            });
        }
    }
    nodes.sort_by_key(|node| node.id);

    let table = Matrix::numa_distances(topology)?;
    let distance = |from: NumaId, to: NumaId| {
        let listed = table.between(from.0.into(), to.0.into());
        // Without a table, these are the kernel's own defaults.
        let default = if from == to { 10 } else { 20 };
        listed.map_or(default, |value| value.try_into().unwrap_or(default))
    };
    let ids: Vec<NumaId> = nodes.iter().map(|node| node.id).collect();
    for node in &mut nodes {
        node.distances = ids.iter().map(|&to| distance(node.id, to)).collect();
    }
    Ok(nodes)
}

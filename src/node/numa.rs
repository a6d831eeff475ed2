//! NUMA nodes and their distances.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::sys::{CpuSet, FileError, Files, files, limits};

const ROOT: &str = "sys/devices/system/node";

/// The kernel's number for a NUMA node. The numbers may have gaps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NumaId(pub u32);

impl fmt::Display for NumaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A NUMA node. It may lack CPUs (GPU memory, HBM, CXL) or memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NumaNode {
    /// The kernel's number.
    pub id: NumaId,
    /// Its online CPUs.
    pub cpus: CpuSet,
    /// Whether pages can be allocated on it.
    pub has_memory: bool,
    /// The distance to each NUMA node, in the order of [`super::Node::numa`].
    pub distances: Vec<u32>,
}

/// The numbers of the NUMA nodes that the kernel lists.
pub(super) fn listed(files: &dyn Files) -> Result<Vec<u32>, FileError> {
    Ok(files::numbered(
        &files::list_if_present(files, ROOT)?,
        "node",
    ))
}

/// Whether a NUMA node has CPUs, online or not. An offline CPU keeps its link in the NUMA node's directory.
pub(super) fn has_any_cpu(files: &dyn Files, id: NumaId) -> bool {
    let names = files.list(&format!("{ROOT}/node{id}")).unwrap_or_default();
    !files::numbered(&names, "cpu").is_empty()
}

pub(super) fn discover(
    files: &dyn Files,
    ids: &[u32],
    online: &CpuSet,
) -> Result<Vec<NumaNode>, FileError> {
    if ids.last().is_some_and(|&id| id >= limits::NUMA_NODES) {
        return Err(FileError::bad(
            ROOT,
            format!("NUMA node numbers reach {}", limits::NUMA_NODES),
        ));
    }
    // A kernel built without NUMA lists no NUMA node.
    if ids.len() <= 1 {
        let id = NumaId(ids.first().copied().unwrap_or(0));
        return Ok(vec![NumaNode {
            id,
            cpus: online.clone(),
            has_memory: true,
            distances: vec![10],
        }]);
    }
    let with_memory = files::value::<CpuSet>(files, &format!("{ROOT}/has_memory")).ok();
    let with_memory = with_memory.filter(|nodes| !nodes.is_empty());
    let mut seen = CpuSet::default();
    let mut nodes = Vec::new();
    for &id in ids {
        let path = format!("{ROOT}/node{id}/cpulist");
        let cpus = &files::value::<CpuSet>(files, &path)? & online;
        if cpus.intersects(&seen) {
            return Err(FileError::bad(
                &path,
                format!("CPUs {} are in two NUMA nodes", &cpus & &seen),
            ));
        }
        seen |= &cpus;
        let has_memory = with_memory
            .as_ref()
            .map_or(!cpus.is_empty(), |nodes| nodes.contains(id));
        nodes.push(NumaNode {
            id: NumaId(id),
            cpus,
            has_memory,
            distances: distances(files, id, ids.len())?,
        });
    }
    if seen != *online {
        return Err(FileError::bad(
            ROOT,
            format!("no NUMA node holds CPUs {}", online - &seen),
        ));
    }
    Ok(nodes)
}

fn distances(files: &dyn Files, id: u32, count: usize) -> Result<Vec<u32>, FileError> {
    let path = format!("{ROOT}/node{id}/distance");
    let text = files.text(&path)?;
    let row: Option<Vec<u32>> = text.split_whitespace().map(|it| it.parse().ok()).collect();
    row.filter(|row| row.len() == count)
        .ok_or_else(|| FileError::bad(&path, format!("expected {count} distances")))
}

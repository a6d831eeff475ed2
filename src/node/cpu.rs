//! Cores, their threads, L3 groups and sockets. Each group is read once, through its first CPU.

use serde::{Deserialize, Serialize};

use super::{NumaId, NumaNode};
use crate::sys::{CpuSet, FileError, Files, files};

const ROOT: &str = "sys/devices/system/cpu";
pub(super) const ONLINE: &str = "sys/devices/system/cpu/online";
const THREADS: &str = "topology/thread_siblings_list";
const SOCKET: &str = "topology/core_siblings_list";

/// A core with at least one online thread.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Core {
    /// Its online CPUs, ascending.
    pub threads: Vec<u32>,
    /// Its NUMA node.
    pub numa: NumaId,
    /// Its L3 group, counted from 0 in CPU order. `None` without an L3 cache.
    pub l3: Option<u32>,
    /// Its socket, counted from 0 in CPU order.
    pub socket: u32,
}

impl Core {
    /// All its CPUs.
    pub fn cpus(&self) -> CpuSet {
        self.threads.iter().copied().collect()
    }

    /// Those of its threads that are among these CPUs.
    pub fn threads_in(&self, cpus: &CpuSet) -> impl Iterator<Item = u32> {
        self.threads.iter().copied().filter(|&it| cpus.contains(it))
    }
}

pub(super) fn online(files: &dyn Files) -> Result<CpuSet, FileError> {
    let online: CpuSet = files::value(files, ONLINE)?;
    if online.is_empty() {
        return Err(FileError::bad(ONLINE, "no CPU is online"));
    }
    Ok(online)
}

/// Whether this file describes one CPU, and so changes only when CPUs go online or offline.
pub(super) fn is_topology(path: &str) -> bool {
    path.strip_prefix(ROOT)
        .is_some_and(|rest| rest.starts_with("/cpu"))
}

/// The online cores, ordered by their first CPU.
pub(super) fn cores(
    files: &dyn Files,
    online: &CpuSet,
    numa: &[NumaNode],
) -> Result<Vec<Core>, FileError> {
    let l3_file = online.iter().next().and_then(|cpu| l3_file(files, cpu));
    let mut sockets = Groups::default();
    let mut caches = Groups::default();
    let mut cores = Vec::new();
    let mut seen = CpuSet::default();
    for cpu in online.iter() {
        if seen.contains(cpu) {
            continue;
        }
        let socket = sockets.find(files, cpu, SOCKET)?;
        let threads = &group(files, cpu, THREADS)? & online;
        let holds_it = |node: &&NumaNode| threads.is_subset(&node.cpus);
        let node = match numa.iter().find(holds_it) {
            Some(node) if !threads.intersects(&seen) => node,
            _ => {
                let path = format!("{ROOT}/cpu{cpu}/{THREADS}");
                return Err(FileError::bad(
                    &path,
                    "the core crosses another core or NUMA node",
                ));
            }
        };
        seen |= &threads;
        cores.push(Core {
            threads: threads.iter().collect(),
            numa: node.id,
            l3: (l3_file.as_ref()).and_then(|file| caches.find(files, cpu, file).ok()),
            socket,
        });
    }
    Ok(cores)
}

/// The file that lists a CPU's L3 group. Unified L1 or absent caches shift its index.
fn l3_file(files: &dyn Files, cpu: u32) -> Option<String> {
    let is_l3 = |index: &u32| {
        files
            .text(&format!("{ROOT}/cpu{cpu}/cache/index{index}/level"))
            .is_ok_and(|level| level == "3")
    };
    let index = [3, 2, 4, 1, 0].into_iter().find(is_l3)?;
    Some(format!("cache/index{index}/shared_cpu_list"))
}

fn group(files: &dyn Files, cpu: u32, file: &str) -> Result<CpuSet, FileError> {
    let path = format!("{ROOT}/cpu{cpu}/{file}");
    let members: CpuSet = files::value(files, &path)?;
    if !members.contains(cpu) {
        return Err(FileError::bad(
            &path,
            format!("CPU {cpu} is missing from its own group"),
        ));
    }
    Ok(members)
}

/// The sockets or L3 groups that have been read so far. A group's number is its position.
#[derive(Debug, Default)]
struct Groups(Vec<CpuSet>);

impl Groups {
    fn find(&mut self, files: &dyn Files, cpu: u32, file: &str) -> Result<u32, FileError> {
        if let Some(known) = self.0.iter().rposition(|members| members.contains(cpu)) {
            return Ok(known as u32);
        }
        self.0.push(group(files, cpu, file)?);
        Ok(self.0.len() as u32 - 1)
    }
}

//! Cores, their threads, L3 groups and sockets. Each group is read once, through its first CPU.

use super::files::{self, FileError, Files};
use super::{NumaId, NumaNode};
use crate::cpuset::CpuSet;

const ROOT: &str = "sys/devices/system/cpu";

/// A core with at least one online thread.
#[derive(Debug, Clone, PartialEq, Eq)]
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

pub(super) fn online(files: &dyn Files) -> Result<CpuSet, FileError> {
    let path = format!("{ROOT}/online");
    let online: CpuSet = files::value(files, &path)?;
    match online.is_empty() {
        true => Err(FileError::bad(&path, "no CPU is online")),
        false => Ok(online),
    }
}

pub(super) fn cores(
    files: &dyn Files,
    online: &CpuSet,
    numa: &[NumaNode],
) -> Result<Vec<Core>, FileError> {
    let cache = online.iter().next().and_then(|cpu| l3_file(files, cpu));
    let (mut sockets, mut caches) = (Groups::default(), Groups::default());
    let mut seen = CpuSet::default();
    let mut cores = Vec::new();
    for cpu in online.iter() {
        if seen.contains(cpu) {
            continue;
        }
        const SIBLINGS: &str = "topology/thread_siblings_list";
        let threads = &group(files, cpu, SIBLINGS)? & online;
        let node = numa.iter().find(|node| node.cpus.contains(cpu));
        let Some(node) =
            node.filter(|node| threads.is_subset(&node.cpus) && !threads.intersects(&seen))
        else {
            let path = format!("{ROOT}/cpu{cpu}/{SIBLINGS}");
            return Err(FileError::bad(
                &path,
                "the core crosses another core or NUMA node",
            ));
        };
        seen |= &threads;
        cores.push(Core {
            threads: threads.iter().collect(),
            numa: node.id,
            l3: cache
                .as_ref()
                .and_then(|file| caches.find(files, cpu, file).ok()),
            socket: sockets.find(files, cpu, "topology/core_siblings_list")?,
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
    let path = [ROOT, "/cpu", &cpu.to_string(), "/", file].concat();
    let members: CpuSet = files::value(files, &path)?;
    match members.contains(cpu) {
        true => Ok(members),
        false => Err(FileError::bad(
            &path,
            format!("CPU {cpu} is missing from its own group"),
        )),
    }
}

#[derive(Default)]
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

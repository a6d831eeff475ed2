//! The child that loads the runtime and makes the copies. It answers with an [`Event`] at each step.

use gpu_affinity_core::node::NumaNode;
use gpu_affinity_core::sys::child::answer;
use gpu_affinity_core::sys::{Changes, CpuSet, bind, list};
use serde::{Deserialize, Serialize};

use crate::commands::bench::pages::Pages;
use crate::commands::bench::runtime::{Api, Direction, Result, Runtime, rate};

/// How often each GPU is measured from each NUMA node.
pub const ROUNDS: usize = 7;
/// Several copies are timed together, up to this many bytes in all. That takes about 20 ms over PCIe 4.
const TIMED_BYTES: usize = 512 << 20;
const FORBIDDEN: &str = "memory cannot be put on a NUMA node, since set_mempolicy or move_pages is \
    forbidden here, as by Docker's default seccomp filter; run this outside the container";

/// What the child is to measure.
pub struct Request<'a> {
    pub api: Api,
    /// The changes to the environment under which the runtime starts.
    pub changes: &'a Changes,
    /// The size of a copy.
    pub bytes: usize,
    /// The NUMA nodes to copy from.
    pub numa: Vec<&'a NumaNode>,
    /// Whether the machine has only one NUMA node, counting those that are not copied from.
    pub has_one_numa_node: bool,
}

/// One round of one GPU from one NUMA node, in GB/s.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub numa: u32,
    pub to_gpu: f64,
    pub from_gpu: f64,
}

/// A message from the child to its parent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The runtime is missing, does not start, or has no device.
    NoRuntime(String),
    /// The PCI address of each device, by device number.
    Devices(Vec<String>),
    /// Why a NUMA node is left out.
    Note(String),
    /// A device number, and how many samples of that device have been taken so far.
    Progress(usize, usize),
    /// A device number, and all the samples of that device.
    Measured(usize, Vec<Sample>),
    /// Why a device, or all of them, could not be measured.
    Error(String),
    Done,
}

/// A NUMA node to copy from.
struct Origin {
    pages: Pages,
    /// The NUMA node's CPUs that this process may use. If there are none, all the CPUs that it may use.
    cpus: CpuSet,
}

pub fn run(request: &Request) -> Result<()> {
    let allowed = bind::cpus_of(0).map_err(|why| why.to_string())?;
    let runtime = Runtime::start(request.api, request.changes)?;
    let devices = runtime.devices()?;
    answer(&Event::Devices(devices.clone()));
    let origins = origins(request, &allowed);
    if origins.is_empty() {
        return Ok(());
    }
    for device in 0..devices.len() {
        answer(&Event::Progress(device, 0));
        answer(&match measure(&runtime, device, request.bytes, &origins) {
            Ok(samples) => Event::Measured(device, samples),
            Err(why) => Event::Error(format!("device {device}: {why}")),
        });
    }
    Ok(())
}

fn origins(request: &Request, allowed: &CpuSet) -> Vec<Origin> {
    if !request.has_one_numa_node && !request.numa.is_empty() && Pages::placing_is_forbidden() {
        answer(&Event::Error(FORBIDDEN.into()));
        return Vec::new();
    }
    let mut origins = Vec::new();
    let mut out_of_reach = Vec::new();
    for &found in &request.numa {
        let numa = found.id.0;
        let mut cpus = &found.cpus & allowed;
        if cpus.is_empty() {
            out_of_reach.push(numa);
            cpus = allowed.clone();
        }
        let pages = if request.has_one_numa_node {
            Pages::on_only(numa, request.bytes)
        } else {
            Pages::on(numa, request.bytes)
        };
        match pages {
            Ok(pages) => origins.push(Origin { pages, cpus }),
            Err(why) => answer(&Event::Note(format!(
                "NUMA node {numa} is left out, since no memory could be had there: {why}"
            ))),
        }
    }
    if !out_of_reach.is_empty() {
        answer(&Event::Note(format!(
            "this command may use no CPU of NUMA node {}, so the copies of that memory were started from CPUs {allowed}",
            list(out_of_reach)
        )));
    }
    if origins.is_empty() && !request.numa.is_empty() {
        answer(&Event::Error("no NUMA node could be measured".into()));
    }
    origins
}

/// Measures one device. The NUMA nodes take turns in each round, so that a brief load on the machine affects them
/// all.
fn measure(
    runtime: &Runtime,
    number: usize,
    bytes: usize,
    origins: &[Origin],
) -> Result<Vec<Sample>> {
    let mut device = runtime.open(number, bytes)?;
    let mut samples = Vec::new();
    let copies = (TIMED_BYTES / bytes).clamp(1, 8);
    for Origin { pages, .. } in origins {
        device.pin(pages)?;
        // These copies only warm up: an idle link runs slowly, and the first copy maps the pages.
        device.time(pages, Direction::ToGpu, copies)?;
        device.time(pages, Direction::FromGpu, 1)?;
        // Pinning may move a page.
        (pages.verify()).map_err(|why| format!("NUMA node {}: {why}", pages.numa))?;
    }
    for _ in 0..ROUNDS {
        for Origin { pages, cpus } in origins {
            bind::set_cpus(0, cpus).map_err(|why| why.to_string())?;
            let rate = |direction| rate(bytes * copies, device.time(pages, direction, copies)?);
            samples.push(Sample {
                numa: pages.numa,
                to_gpu: rate(Direction::ToGpu)?,
                from_gpu: rate(Direction::FromGpu)?,
            });
            answer(&Event::Progress(number, samples.len()));
        }
    }
    Ok(samples)
}

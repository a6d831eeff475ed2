//! A machine from an lstopo XML export, in version 1, 2 or 3 of hwloc's format.

mod cpus;
mod devices;
mod links;
mod matrix;
mod object;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::Node;

use crate::input::links::Links;
use crate::input::xml;
use object::Topology;

/// How to make an export that leaves nothing out.
macro_rules! remedy {
    () => {
        "export the whole machine with `lstopo --whole-io --whole-system FILE.xml`"
    };
}
use remedy;

/// What to tell the user of an export that is [`Export::partial`].
pub const PARTIAL: &str = concat!(
    "the export holds only part of the machine, as one made inside a job does; ",
    remedy!()
);

/// What an export tells.
#[derive(Debug, Clone)]
pub struct Export {
    /// The machine.
    pub node: Node,
    /// Its NVLink and xGMI pairs.
    pub links: Links,
    /// Its InfiniBand subnets.
    pub network: Network,
    /// Whether it lacks the CPUs next to a GPU, or those outside the job that it was made in.
    pub partial: bool,
}

/// Whether text is meant as an export, though it may be damaged.
pub fn is_export(text: &str) -> bool {
    text.contains("<topology")
}

/// Reads the text of an export.
pub fn read(text: &str) -> Result<Export, String> {
    let text = xml::without_surroundings(text, "topology");
    let document = xml::parse(&text, "topology")?;
    let topology = Topology::read(document.root_element())?;
    let mut node = cpus::read(&topology)?;
    devices::read(&topology, &mut node)?;
    Ok(Export {
        links: links::read(&topology, &node)?,
        network: devices::network(&topology, &node),
        partial: lacks_a_gpus_cpus(&topology, &node) || is_cut_to_a_job(&topology),
        node,
    })
}

/// lstopo keeps every device, also where it leaves out the CPUs next to one.
fn lacks_a_gpus_cpus(topology: &Topology, node: &Node) -> bool {
    let unplaced = node.gpus.iter().filter(|gpu| gpu.pci.numa.is_empty());
    let unplaced: BTreeSet<_> = unplaced.map(|gpu| gpu.pci.address).collect();
    devices::functions(topology)
        .filter(|(_, ids)| unplaced.contains(&ids.address))
        .any(|(gpu, _)| gpu.cpus().is_empty() || !topology.lists_every_numa_node(node))
}

/// Missing CPUs alone prove nothing, since hwloc counts the offline ones among them.
fn is_cut_to_a_job(topology: &Topology) -> bool {
    let cgroup = topology.root().info("LinuxCgroup");
    cgroup.is_some_and(|path| path.contains("slurm")) && !topology.lists_every_cpu()
}

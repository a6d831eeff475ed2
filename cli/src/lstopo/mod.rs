//! A machine from an lstopo XML export, read through hwloc.

mod cpus;
mod devices;
mod library;
mod links;
mod prepare;
pub mod trial;

use gpu_affinity_core::node::Node;
use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::topology::builder::{BuildFlags, TypeFilter};

use crate::links::Links;

/// What an export tells.
#[derive(Debug, Clone)]
pub struct Export {
    /// The machine.
    pub node: Node,
    /// Its NVLink and xGMI pairs.
    pub links: Links,
}

/// Reads the text of an export.
pub fn read(text: &str) -> Result<Export, String> {
    library::load()?;
    let xml = prepare::for_hwloc(text)?;
    trial::run(&xml)?;
    load(&xml)
}

fn load(xml: &str) -> Result<Export, String> {
    // Its errors say only "invalid argument". The reason goes to stderr, which the trial run reads.
    fn refused<E>(_: E) -> String {
        "hwloc cannot read it".into()
    }
    // The CPUs that lstopo's own cgroup denied are still the machine's.
    let builder = Topology::builder()
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)
        .map_err(refused)?;
    let builder = builder
        .with_io_type_filter(TypeFilter::KeepAll)
        .map_err(refused)?;
    let topology = builder
        .from_xml(xml)
        .map_err(refused)?
        .build()
        .map_err(refused)?;
    let mut node = cpus::read(&topology)?;
    devices::read(&topology, &mut node)?;
    Ok(Export {
        links: links::read(&topology, &node),
        node,
    })
}

fn info<'a>(object: &'a TopologyObject, key: &str) -> Option<&'a str> {
    object.info(key)?.to_str().ok()
}

fn name(object: &TopologyObject) -> &str {
    object
        .name()
        .and_then(|name| name.to_str().ok())
        .unwrap_or("")
}

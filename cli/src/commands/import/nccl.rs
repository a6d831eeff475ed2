//! NCCL's topology file: `<system>`, then a `<cpu>` for each NUMA node, then nested `<pci>`.

use std::collections::BTreeMap;

use gpu_affinity_core::node::{NumaId, PciAddress};
use gpu_affinity_core::sys::{limits, quoted};
use roxmltree::Node;

use crate::input::xml::{self, attribute};

/// What the file says of one GPU or NIC.
#[derive(Debug, PartialEq, Eq)]
pub struct DeviceLocation {
    /// Its NUMA node, unless the file says -1.
    pub numa: Option<NumaId>,
    /// The outermost switch above it. Clouds make these addresses up.
    pub switch: Option<PciAddress>,
}

/// The devices of a file, by address.
pub fn read(text: &str) -> Result<BTreeMap<PciAddress, DeviceLocation>, String> {
    let text = xml::without_surroundings(text, "system");
    let document = xml::parse(&text, "system")?;
    let mut devices = BTreeMap::new();
    for device in document
        .descendants()
        .filter(|&element| is_pci(element) && !is_switch(element))
    {
        let cpu = device.ancestors().find(|above| above.has_tag_name("cpu"));
        let cpu = cpu.ok_or_else(|| xml::at(device, "this <pci> is in no <cpu>"))?;
        let switch = device.ancestors().skip(1).filter(|&it| is_pci(it)).last();
        let location = DeviceLocation {
            numa: numa(cpu)?,
            switch: switch.map(address).transpose()?,
        };
        let address = address(device)?;
        if devices.insert(address, location).is_some() {
            return Err(xml::at(device, format!("{address} is listed twice")));
        }
    }
    devices.retain(|_, location| location.numa.is_some() || location.switch.is_some());
    if devices.is_empty() {
        Err("it gives no device a NUMA node or a switch".into())
    } else {
        Ok(devices)
    }
}

fn is_pci(element: Node) -> bool {
    element.has_tag_name("pci")
}

fn is_switch(pci: Node) -> bool {
    let class = pci.attribute("class").unwrap_or("").trim();
    class.starts_with("0x0604") || pci.children().any(is_pci)
}

fn address(pci: Node) -> Result<PciAddress, String> {
    attribute(pci, "busid")?
        .parse()
        .map_err(|why| xml::at(pci, why))
}

fn numa(cpu: Node) -> Result<Option<NumaId>, String> {
    let text = attribute(cpu, "numaid")?;
    match text.parse() {
        Ok(id) if id < limits::NUMA_NODES => Ok(Some(NumaId(id))),
        _ if text == "-1" => Ok(None),
        _ => Err(xml::at(
            cpu,
            format!("numaid {} is not a NUMA node's number", quoted(text)),
        )),
    }
}

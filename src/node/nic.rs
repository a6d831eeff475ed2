//! RDMA and Slingshot ports.

use std::fmt;

use super::files::{FileError, Files};
use super::{NumaNode, Pci, pci};
use crate::limits;

const RDMA: &str = "sys/class/infiniband";
const SLINGSHOT: &str = "sys/class/cxi";

/// The kind of network behind a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fabric {
    /// InfiniBand.
    InfiniBand,
    /// RDMA over Ethernet.
    Roce,
    /// An RDMA device of neither link layer, such as AWS's EFA.
    Other,
    /// HPE Slingshot.
    Slingshot,
    /// The ports through which a fabric manager runs the node's NVSwitches. They look like
    /// InfiniBand but reach no other node.
    NvSwitchManagement,
}

/// One port of an adapter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Nic {
    /// The kernel's name for the device: `mlx5_0`, `cxi0`.
    pub device: String,
    /// The RDMA port's number, from 1. Slingshot devices have none.
    pub port: Option<u32>,
    /// Its network.
    pub fabric: Fabric,
    /// Whether the link is up.
    pub active: bool,
    /// Its PCI function.
    pub pci: Pci,
}

/// `mlx5_0:1`, or `cxi0`.
impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(f, "{}:{port}", self.device),
            None => f.write_str(&self.device),
        }
    }
}

impl Nic {
    /// Sorts ports into PCI order, and marks NVSwitch management ports.
    ///
    /// Their certain mark is in the adapter's VPD, which only root can read, slowly, through PCI
    /// config space. Their shape serves instead: four InfiniBand functions on one device, where a
    /// network adapter has one or two.
    pub fn classify(nics: &mut [Self]) {
        nics.sort_by_key(|nic| (nic.pci.address, nic.port));
        let same_device =
            |a: &Self, b: &Self| a.pci.address.first_function() == b.pci.address.first_function();
        for adapter in nics.chunk_by_mut(same_device) {
            let functions = adapter
                .iter()
                .map(|nic| (nic.pci.address.function, nic.fabric));
            if functions.eq((0..4).map(|function| (function, Fabric::InfiniBand))) {
                adapter
                    .iter_mut()
                    .for_each(|nic| nic.fabric = Fabric::NvSwitchManagement);
            }
        }
    }
}

pub(super) fn discover(files: &dyn Files, numa: &[NumaNode]) -> Result<Vec<Nic>, FileError> {
    let mut nics = Vec::new();
    for class in [RDMA, SLINGSHOT] {
        // A NIC never stops a step: a port that cannot be read is left out. So is a software
        // device (rxe, siw), which has no PCI function.
        let devices = files.list(class).unwrap_or_default().into_iter();
        let devices: Vec<_> = devices
            .filter_map(|name| Some((pci::linked(files, &format!("{class}/{name}/device"))?, name)))
            .collect();
        if devices.len() > limits::NICS {
            return Err(FileError::bad(
                class,
                format!("over {} devices", limits::NICS),
            ));
        }
        for (address, device) in &devices {
            // A virtual function beside its own adapter is the same link, set aside for guests.
            let parent = pci::linked(files, &format!("{}/physfn", address.sysfs()));
            if devices.iter().any(|(other, _)| Some(*other) == parent) {
                continue;
            }
            let pci = Pci::read(files, *address, numa);
            let ports = if class == RDMA {
                rdma_ports(files, device)
            } else {
                vec![slingshot_port(files, &pci)]
            };
            let nic = |(port, fabric, active)| Nic {
                device: device.clone(),
                port,
                fabric,
                active,
                pci: pci.clone(),
            };
            nics.extend(ports.into_iter().map(nic));
        }
    }
    Nic::classify(&mut nics);
    Ok(nics)
}

type Port = (Option<u32>, Fabric, bool);

/// An adapter's ports count up from 1, so asking for the next is quicker than listing them.
fn rdma_ports(files: &dyn Files, device: &str) -> Vec<Port> {
    let read = |port: u32| {
        let text = |name| {
            files
                .text(&format!("{RDMA}/{device}/ports/{port}/{name}"))
                .ok()
        };
        let active = text("state")?.starts_with("4:");
        let fabric = match text("link_layer").as_deref() {
            Some("InfiniBand") => Fabric::InfiniBand,
            Some("Ethernet") => Fabric::Roce,
            _ => Fabric::Other,
        };
        Some((Some(port), fabric, active))
    };
    (1..=u8::MAX.into()).map_while(read).collect()
}

/// The link's state is that of the device's Ethernet interface, where it has one.
fn slingshot_port(files: &dyn Files, pci: &Pci) -> Port {
    let net = format!("{}/net", pci.address.sysfs());
    let is_down = |name: &String| {
        files
            .text(&format!("{net}/{name}/operstate"))
            .is_ok_and(|state| state.ends_with("down"))
    };
    (
        None,
        Fabric::Slingshot,
        !files.list(&net).unwrap_or_default().iter().any(is_down),
    )
}

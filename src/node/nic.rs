//! RDMA and Slingshot ports.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{LinkFile, NumaNode, Pci, PciAddress, pci};
use crate::sys::{FileError, Files, limits};

const RDMA: &str = "sys/class/infiniband";
const SLINGSHOT: &str = "sys/class/cxi";
/// What a step reads of an adapter with one port.
const USUAL_FILES: [&str; 5] = [
    "node_type",
    "ports/1/state",
    "ports/1/link_layer",
    "ports/1/rate",
    "ports/2/state",
];

/// A port's position in [`Node::nics`](super::Node::nics).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NicIndex(pub usize);

/// The kind of network behind a port. Ports of two kinds cannot reach each other, and where rates do
/// not decide between kinds, jobs get the kind that is listed first here.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
pub enum Fabric {
    /// InfiniBand.
    InfiniBand,
    /// HPE Slingshot.
    Slingshot,
    /// An RDMA device of neither link layer, such as AWS's EFA.
    #[strum(to_string = "RDMA")]
    Other,
    /// RDMA over Converged Ethernet.
    #[strum(to_string = "RoCE")]
    Roce,
    /// RDMA over TCP.
    #[strum(to_string = "iWARP")]
    Iwarp,
    /// The ports through which a fabric manager runs the node's NVSwitches. They look like
    /// InfiniBand but reach no other node.
    #[strum(to_string = "NVSwitch management")]
    NvSwitchManagement,
}

/// One port of an adapter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The PCI function through which the port reaches GPU memory, if that is not the port's own function.
    #[serde(skip)]
    pub dma: Vec<Pci>,
    /// Whether the port's DMA function could not be identified, so that `dma` holds every candidate.
    #[serde(skip)]
    pub dma_is_a_guess: bool,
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
    /// A port that reaches GPU memory through its own function.
    pub fn new(device: String, port: Option<u32>, fabric: Fabric, active: bool, pci: Pci) -> Self {
        Self {
            device,
            port,
            fabric,
            active,
            pci,
            dma: Vec::new(),
            dma_is_a_guess: false,
        }
    }

    /// The functions from which its distance to a GPU counts. There is at least one.
    pub fn data_paths(&self) -> &[Pci] {
        if self.dma.is_empty() {
            std::slice::from_ref(&self.pci)
        } else {
            &self.dma
        }
    }

    /// Whether its data stays within one PCIe switch on the way to this device.
    pub fn shares_switch(&self, device: &Pci) -> bool {
        self.data_paths().iter().any(|it| it.shares_switch(device))
    }

    /// The address of the card's first function, which is the same for all ports of one card.
    pub fn card(&self) -> PciAddress {
        self.pci.address.first_function()
    }

    /// The path of one of an RDMA device's attributes.
    pub(crate) fn device_attribute(&self, name: &str) -> String {
        format!("{RDMA}/{}/{name}", self.device)
    }

    /// The path of one of an RDMA port's attributes.
    pub(crate) fn port_attribute(&self, name: &str) -> Option<String> {
        Some(format!(
            "{RDMA}/{}/ports/{}/{name}",
            self.device, self.port?
        ))
    }

    /// The RDMA virtual functions that discovery passed over, since their own adapter is among
    /// `nics`. Each comes with a port of that adapter, and is still to be read: see [`Nic::ports`].
    pub(crate) fn virtual_functions<'a>(
        files: &dyn Files,
        nics: &'a [Self],
    ) -> Vec<(Self, &'a Self)> {
        let function = |device: String| {
            let address = pci::linked(files, &format!("{RDMA}/{device}/device"))?;
            let parent = address.physical_function(files)?;
            let adapter = nics.iter().find(|nic| nic.pci.address == parent)?;
            let pci = Pci {
                address,
                ..adapter.pci.clone()
            };
            Some((
                Self {
                    device,
                    pci,
                    ..adapter.clone()
                },
                adapter,
            ))
        };
        let mut devices = files.list(RDMA).unwrap_or_default();
        devices.retain(|device| !nics.iter().any(|nic| nic.device == *device));
        let devices = devices.into_iter().take(limits::NICS);
        devices.filter_map(function).collect()
    }

    /// Reads all the ports of the RDMA device that this port is on.
    pub(crate) fn ports(&self, files: &dyn Files) -> Vec<Self> {
        let nic = |(port, fabric, active)| Self {
            port,
            fabric,
            active,
            ..self.clone()
        };
        rdma_ports(files, &self.device)
            .into_iter()
            .map(nic)
            .collect()
    }
}

/// Each adapter's sysfs class, place in the PCI tree and name. The files of their ports have been passed
/// to `ask_ahead`, but not yet read.
pub(super) struct Adapters(Vec<(&'static str, Pci, String)>);

impl Adapters {
    pub fn find(files: &dyn Files) -> Result<Self, FileError> {
        let mut adapters = Vec::new();
        for class in [RDMA, SLINGSHOT] {
            // A NIC never stops a step: a port that cannot be read is left out. So is a software
            // device (rxe, siw), which has no PCI function.
            let devices = files.list(class).unwrap_or_default().into_iter();
            let devices: Vec<_> = devices
                .filter_map(|name| Some((function_of(files, class, &name)?, name)))
                .collect();
            if devices.len() > limits::NICS {
                return Err(FileError::bad(
                    class,
                    format!("over {} devices", limits::NICS),
                ));
            }
            let physical = without_virtual_functions(files, devices).into_iter();
            adapters.extend(physical.map(|(pci, name)| (class, pci, name)));
        }
        let rdma = adapters.iter().filter(|(class, ..)| *class == RDMA);
        let paths = |(_, pci, name): &(_, Pci, String)| {
            let link = [LinkFile::Width, LinkFile::Speed].map(|file| file.path(pci.address));
            let own = USUAL_FILES.map(|file| format!("{RDMA}/{name}/{file}"));
            own.into_iter().chain(link)
        };
        files.ask_ahead(&rdma.flat_map(paths).collect::<Vec<_>>());
        Ok(Self(adapters))
    }

    pub fn ports(self, files: &dyn Files, numa: &[NumaNode]) -> Vec<Nic> {
        let mut nics = Vec::new();
        for (class, pci, device) in self.0 {
            let pci = pci.with_numa(files, numa);
            let ports = if class == RDMA {
                rdma_ports(files, &device)
            } else {
                vec![slingshot_port(files, &pci)]
            };
            let nic = |(port, fabric, active)| {
                Nic::new(device.clone(), port, fabric, active, pci.clone())
            };
            nics.extend(ports.into_iter().map(nic));
        }
        nics
    }
}

/// The kernel links a class's entry to `<the PCI function's directory>/<class>/<name>`. In a copy of
/// sysfs the entry may be a directory, and then its `device` link names the function.
fn function_of(files: &dyn Files, class: &str, name: &str) -> Option<Pci> {
    let entry = format!("{class}/{name}");
    let link = files.link(&entry).unwrap_or_default();
    let parent = link.rsplitn(3, '/').nth(2).unwrap_or_default();
    if let Some(address) = parent.rsplit('/').next().and_then(PciAddress::read) {
        return Some(Pci::along(parent, address));
    }
    let address = pci::linked(files, &(entry + "/device"))?;
    Some(Pci::in_tree(files, address))
}

/// A virtual function beside its own adapter is the same link, set aside for guests.
fn without_virtual_functions(files: &dyn Files, all: Vec<(Pci, String)>) -> Vec<(Pci, String)> {
    let is_virtual = |pci: &Pci| {
        // The kernel lists a virtual function under the same bridge as its adapter, so a function that
        // is alone under its bridge is not virtual.
        let is_beside = |other: &&Pci| other.address != pci.address && other.bridges == pci.bridges;
        let mut beside = all.iter().map(|it| &it.0).filter(is_beside).peekable();
        if beside.peek().is_none() {
            return false;
        }
        let parent = pci.address.physical_function(files);
        beside.any(|other| Some(other.address) == parent)
    };
    let functions: Vec<bool> = all.iter().map(|(pci, _)| is_virtual(pci)).collect();
    let physical = all
        .into_iter()
        .zip(functions)
        .filter(|(_, is_virtual)| !is_virtual);
    physical.map(|(adapter, _)| adapter).collect()
}

/// A port's number, its fabric, and whether its link is up.
type Port = (Option<u32>, Fabric, bool);

/// An adapter's ports count up from 1, so asking for the next is quicker than listing them.
fn rdma_ports(files: &dyn Files, device: &str) -> Vec<Port> {
    let kind = || files.text(&format!("{RDMA}/{device}/node_type"));
    let is_rnic = || kind().is_ok_and(|kind| kind.ends_with("RNIC"));
    let read = |port: u32| {
        let directory = format!("{RDMA}/{device}/ports/{port}");
        let text = |name| files.text(&format!("{directory}/{name}")).ok();
        let active = text("state")?.starts_with("4:");
        let fabric = match text("link_layer").as_deref() {
            Some("InfiniBand") => Fabric::InfiniBand,
            Some("Ethernet") if is_rnic() => Fabric::Iwarp,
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
    let is_up = !files.list(&net).unwrap_or_default().iter().any(is_down);
    (None, Fabric::Slingshot, is_up)
}

//! The path between two devices, in the terms of `nvidia-smi topo -m`.

use std::borrow::Cow;

use gpu_affinity_core::node::{Nic, Pci};
use serde::{Serialize, Serializer};

use crate::input::links::Link;

/// One cell of the matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Path {
    /// The device itself.
    Same,
    /// NVLink, with the number of links if known.
    Nv(Option<u32>),
    /// xGMI.
    Xgmi,
    /// One PCIe switch.
    Pix,
    /// Several PCIe switches.
    Pxb,
    /// One host bridge.
    Phb,
    /// Two host bridges of one NUMA node.
    Node,
    /// Between NUMA nodes.
    Sys,
    /// The machine hides where a device is.
    Unknown,
}

impl Path {
    /// The path over PCIe alone.
    pub fn over_pcie(a: &Pci, b: &Pci) -> Self {
        let depth = a.common_depth(b);
        let located = !a.numa.is_empty() && !b.numa.is_empty();
        // A hypervisor puts devices from anywhere straight on one bus.
        let real_tree = !a.bridges.is_empty() && !b.bridges.is_empty();
        if depth > 0 && real_tree && a.bridges == b.bridges {
            // Functions of one card.
            Self::Pix
        } else if a.shares_switch(b) {
            // The depth counts the host bridge, so this leaves one downstream port for each.
            let one_switch =
                a.named_switch.is_some() || a.bridges.len().max(b.bridges.len()) <= depth;
            if one_switch { Self::Pix } else { Self::Pxb }
        } else if located && !a.numa.iter().any(|id| b.numa.contains(id)) {
            Self::Sys
        } else if depth > 0 && (located || real_tree) {
            Self::Phb
        } else if located {
            Self::Node
        } else {
            Self::Unknown
        }
    }

    /// The path of a GPU's data to a port.
    pub fn to_port(gpu: &Pci, nic: &Nic) -> Self {
        if nic.dma_is_a_guess && nic.shares_switch(gpu) {
            Self::Unknown
        } else {
            Self::over_pcie(gpu, &nic.data_paths()[0])
        }
    }

    /// The path between two GPUs, given what is known of a link between them.
    pub fn between(a: &Pci, b: &Pci, link: Option<Link>) -> Self {
        match link {
            Some(Link::Nv(count)) => Self::Nv(count),
            Some(Link::Xgmi) => Self::Xgmi,
            Some(Link::Absent) | None => Self::over_pcie(a, b),
        }
    }

    /// The text of the path's cell in the matrix.
    pub fn label(self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Nv(Some(count)) => return format!("NV{count}").into(),
            Self::Nv(None) => "NV",
            Self::Same => "X",
            Self::Xgmi => "XGMI",
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Node => "NODE",
            Self::Sys => "SYS",
            Self::Unknown => "?",
        })
    }

    /// What the legend says.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Same => "the device itself",
            Self::Nv(_) => "NVLink; a number counts the links",
            Self::Xgmi => "xGMI, in one hive",
            Self::Pix => "one PCIe switch",
            Self::Pxb => "several PCIe switches, without the host",
            Self::Phb => "the host: one host bridge",
            Self::Node => "the host: two host bridges of one NUMA node",
            Self::Sys => "the host: between NUMA nodes",
            Self::Unknown => "unknown: the machine hides where a device is",
        }
    }
}

impl Serialize for Path {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.label())
    }
}

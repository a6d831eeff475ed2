//! What the checks are told about a node.

use std::collections::BTreeMap;
use std::fmt;

use super::{Distribution, Platform};
use crate::node::{Acs, KernelLog, Pci, PciAddress, PeersAnswer, Vpd};

/// Everything that a verdict rests on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Evidence {
    /// What the kernel runs on.
    pub platform: Platform,
    /// The physical GPUs on a host driver, in PCI order.
    pub gpus: Vec<Card>,
    /// The RDMA adapters with a link up, in PCI order.
    pub nics: Vec<Adapter>,
    /// Whether there is an NVSwitch. Looked for only where an NVIDIA GPU is translated.
    pub nvswitch: bool,
    /// NVML's answer, if it was asked.
    pub nvidia_peers: Option<PeersAnswer>,
    /// The state of each PCIe port that traffic between devices passes, on bare-metal x86.
    pub acs: BTreeMap<PciAddress, Acs>,
    /// Every PCI function, on a machine that has a DMA function of Data Direct. Empty on any other.
    pub data_direct: Vec<Function>,
    /// The ports that are down, and nearer to a GPU than the ports that it is given.
    pub down_ports: Vec<DownPort>,
    /// This boot's log, or why it cannot be read. Read only on bare-metal x86 with GPUs.
    pub kernel_log: Option<Result<KernelLog, String>>,
    /// How a NIC gets at NVIDIA GPUs' memory. Looked for only where there are both.
    pub peer_memory: Option<PeerMemory>,
    /// The links above GPUs and rails that have fewer than 16 lanes in use. None are read in a guest.
    pub links: Vec<PcieLink>,
    /// If automatic NUMA balancing is on, the guide that advises against it for these GPUs.
    pub balancing_against: Option<&'static str>,
    /// The Linux distribution, which decides the commands in a remedy.
    pub distribution: Option<Distribution>,
    /// Whether the command line asks for pass-through. It chooses the remedy, never the verdict.
    pub passthrough_asked: bool,
}

impl Evidence {
    /// The addresses of the NVIDIA GPUs.
    pub fn nvidia_gpus(&self) -> Vec<PciAddress> {
        let gpus = self.gpus.iter().filter(|gpu| gpu.family == Family::Nvidia);
        gpus.map(|gpu| gpu.pci.address).collect()
    }
}

/// One physical GPU, however it is partitioned.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Card {
    /// Its place in the PCI tree.
    pub pci: Pci,
    /// Which GPUs can be its peers.
    pub family: Family,
    /// Its xGMI hive, or 0.
    pub hive: u64,
    /// What the IOMMU does with its DMA.
    pub mode: IommuMode,
}

/// One PCIe link.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PcieLink {
    /// The port above it, and the function below.
    pub ends: [PciAddress; 2],
    /// The lanes in use.
    pub lanes: u32,
    /// The lanes that both ends have.
    pub possible: u32,
    /// Whether it runs at PCIe's lowest speed, as it does to save power.
    pub is_at_lowest_speed: bool,
    /// The GPUs and adapters whose data crosses it.
    pub devices: Vec<PciAddress>,
}

/// A network port that a GPU would use if it were up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DownPort {
    /// `mlx5_0:1`, `cxi0`.
    pub name: String,
    /// Its adapter.
    pub adapter: PciAddress,
    /// The GPU.
    pub gpu: PciAddress,
}

/// One PCI function of a machine with Data Direct.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Function {
    /// Its place in the PCI tree.
    pub pci: Pci,
    /// The kind of device that it is.
    pub role: PciRole,
    /// A port's ACS. Other functions count as having none.
    pub acs: Acs,
    /// The number of its IOMMU group. Read only for GPUs and DMA functions.
    pub iommu_group: Option<String>,
    /// The VPD of an adapter or a DMA function, if this process can read it.
    pub vpd: Option<Vpd>,
}

/// What a PCI function is, as far as Data Direct cares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PciRole {
    /// A root port of NVIDIA's Grace CPU.
    GraceRootPort,
    /// A root port of NVIDIA's Vera CPU.
    VeraRootPort,
    /// A port of the PCIe switch inside a ConnectX adapter.
    ConnectXPort,
    /// A port of the PCIe switch inside a BlueField adapter.
    BlueFieldPort,
    /// The network function of a ConnectX adapter.
    Adapter,
    /// The function through which such an adapter reaches a GPU's memory.
    Dma,
    /// An NVIDIA GPU, on any driver.
    Gpu,
    /// Anything else.
    Other,
}

/// One RDMA adapter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Adapter {
    /// `mlx5_0`, `cxi0`.
    pub name: String,
    /// Its place in the PCI tree.
    pub pci: Pci,
    /// What the IOMMU does with its DMA.
    pub mode: IommuMode,
}

/// GPUs that one program can make peers. A CPU's built-in Radeon is no peer of the cards beside it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    /// Any NVIDIA GPU.
    Nvidia,
    /// AMD, before gfx10 or in an xGMI hive.
    Instinct,
    /// Any other AMD GPU.
    Radeon,
    /// An AMD GPU that KFD does not show, as from inside a job's device cgroup.
    HiddenAmd,
    /// Any discrete Intel GPU.
    Intel,
}

/// The state in force for one device, from its `iommu_group/type`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum IommuMode {
    /// It has no group: there is no IOMMU, or it is off.
    Absent,
    /// Pass-through.
    Identity,
    /// Translated, with the group's type: `DMA` or `DMA-FQ`.
    Translated(&'static str),
    /// The type is not known. This holds the text that was read, or the error.
    Unknown(String),
}

impl IommuMode {
    /// Reads the text of a group's `type`.
    pub fn parse(text: &str) -> Self {
        match text {
            "identity" => Self::Identity,
            "DMA" => Self::Translated("DMA"),
            "DMA-FQ" => Self::Translated("DMA-FQ"),
            other => Self::Unknown(crate::sys::quoted(other)),
        }
    }

    /// Whether the IOMMU is known to translate.
    pub fn translates(&self) -> bool {
        matches!(self, Self::Translated(_))
    }
}

impl fmt::Display for IommuMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("no IOMMU"),
            Self::Identity => f.write_str("pass-through (identity)"),
            Self::Translated(kind) => write!(f, "translated ({kind})"),
            Self::Unknown(why) => write!(f, "unknown ({why})"),
        }
    }
}

/// How a NIC can be given NVIDIA GPU memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PeerMemory {
    /// A peer-memory module is loaded.
    Module,
    /// No module, but the open driver on a kernel whose RDMA stack takes DMA-BUFs.
    DmaBuf,
    /// Neither.
    Missing,
}

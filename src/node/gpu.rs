//! GPUs of any vendor, and a type for each way of numbering them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{NumaId, Pci, PciAddress};
use crate::sys::{CpuSet, Files};

/// Where Intel CPUs have their on-die graphics.
pub(super) const INTEGRATED: PciAddress = PciAddress {
    domain: 0,
    bus: 0,
    device: 2,
    function: 0,
};

/// A GPU's position in PCI order over the whole machine, counting partitions and tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuIndex(pub usize);

/// The N of `/dev/nvidiaN`. The driver hands these out in probe order, not PCI order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceMinor(pub u32);

/// The N of `/dev/dri/renderDN`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RenderMinor(pub u32);

/// Who made a GPU, and so which runtime numbers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Vendor {
    /// CUDA.
    #[strum(to_string = "NVIDIA")]
    Nvidia,
    /// ROCm.
    #[strum(to_string = "AMD")]
    Amd,
    /// Level Zero.
    Intel,
}

impl Vendor {
    /// Every vendor.
    pub const ALL: [Self; 3] = [Self::Nvidia, Self::Amd, Self::Intel];

    /// The vendor of a PCI function, if its vendor id and 24-bit class make it a GPU. That leaves
    /// out a BMC's VGA chip, an NVSwitch (a bridge by class) and Intel's on-die graphics.
    pub fn of_gpu(address: PciAddress, vendor_id: u32, class: u32) -> Option<Self> {
        match (vendor_id, class >> 16) {
            (0x10de, 0x03) => Some(Self::Nvidia),
            (0x1002, 0x03 | 0x12) => Some(Self::Amd),
            (0x8086, 0x03) if address != INTEGRATED => Some(Self::Intel),
            _ => None,
        }
    }

    pub(super) fn drivers(self) -> &'static [&'static str] {
        match self {
            Self::Nvidia => &["nvidia"],
            Self::Amd => &["amdgpu"],
            Self::Intel => &["i915", "xe"],
        }
    }
}

/// A GPU or partition in KFD's topology.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kfd {
    /// Its KFD node number. ROCm counts GPUs in this order, which need not be PCI order.
    pub node: u32,
    /// Its device file.
    pub render: Option<RenderMinor>,
    /// What ROCm's `GPU-<hex>` spells. 0 if it has none; partitions may share one.
    pub unique_id: u64,
    /// Equal and not 0 for GPUs joined by xGMI.
    pub hive_id: u64,
    /// 90010 for gfx90a, 110000 for gfx1100.
    pub gfx_target_version: u64,
}

/// What a GPU's driver says of it. A field is `None` where the driver does not tell.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Driver {
    /// From `/proc/driver/nvidia`.
    Nvidia {
        /// Its device file.
        minor: Option<DeviceMinor>,
        /// `GPU-` and 36 characters.
        uuid: Option<String>,
        /// The product name.
        model: Option<String>,
    },
    /// From KFD, which hides a GPU that the reader's device cgroup denies.
    Amd(Option<Kfd>),
    /// From DRM. A card's tiles share one render node.
    Intel(Option<RenderMinor>),
}

/// One GPU, partition or tile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// Its PCI function.
    pub pci: Pci,
    /// Its partition or tile, if the function has several.
    pub partition: Option<u32>,
    /// What its driver says.
    pub driver: Driver,
    /// The cores that the site gave it, in place of an equal slice of its NUMA node.
    pub slice: Option<CpuSet>,
}

impl Gpu {
    /// Who made it.
    pub fn vendor(&self) -> Vendor {
        match self.driver {
            Driver::Nvidia { .. } => Vendor::Nvidia,
            Driver::Amd(_) => Vendor::Amd,
            Driver::Intel(_) => Vendor::Intel,
        }
    }

    /// Its UUID as its runtime spells it.
    pub fn uuid(&self) -> Option<String> {
        match &self.driver {
            Driver::Nvidia { uuid, .. } => uuid.clone(),
            Driver::Amd(Some(kfd)) if kfd.unique_id != 0 => {
                Some(format!("GPU-{:016x}", kfd.unique_id))
            }
            _ => None,
        }
    }

    /// The NUMA node of the GPU's own memory, where the kernel shows that memory as one, as on Grace.
    pub fn own_numa(&self, files: &dyn Files) -> Option<NumaId> {
        if self.vendor() != Vendor::Nvidia {
            return None;
        }
        let path = format!("proc/driver/nvidia/gpus/{}/numa_status", self.pci.address);
        let status = files.text(&path).ok()?;
        let number = status.lines().find_map(|line| line.strip_prefix("Node:"))?;
        number.trim().parse().ok().map(NumaId)
    }

    /// The file that a task must be able to open to use it.
    pub fn device_file(&self) -> Option<String> {
        let render = |minor: &RenderMinor| format!("/dev/dri/renderD{}", minor.0);
        match &self.driver {
            Driver::Nvidia { minor, .. } => minor.map(|minor| format!("/dev/nvidia{}", minor.0)),
            Driver::Amd(kfd) => kfd.as_ref()?.render.as_ref().map(render),
            Driver::Intel(minor) => minor.as_ref().map(render),
        }
    }
}

/// The GPU's identity: `0000:07:00.0`, or `0000:05:00.0/3` for a partition.
impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.partition {
            Some(partition) => write!(f, "{}/{partition}", self.pci.address),
            None => write!(f, "{}", self.pci.address),
        }
    }
}

/// One process's hold on one GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUsage {
    /// The GPU.
    pub gpu: GpuIndex,
    /// The memory that it has there. `None` if the driver lists the process but gives no figure.
    pub bytes: Option<u64>,
}

/// What a vendor's module finds: a function, its partition, and its driver's facts.
pub(super) type Found = (PciAddress, Option<u32>, Driver);

//! GPUs of any vendor, and a type for each way of numbering them.

use std::collections::BTreeSet;
use std::fmt;

use super::files::{self, FileError, Files};
use super::{Kfd, Pci, PciAddress, amd, intel, nvidia, pci};
use crate::cpuset::CpuSet;
use crate::limits;

/// A GPU's position in PCI order over the whole machine, counting partitions and tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuIndex(pub usize);

/// The N of `/dev/nvidiaN`. The driver hands these out in probe order, not PCI order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceMinor(pub u32);

/// The N of `/dev/dri/renderDN`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RenderMinor(pub u32);

/// Who made a GPU, and so which runtime numbers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vendor {
    /// CUDA.
    Nvidia,
    /// ROCm.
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
            (0x8086, 0x03) if address != intel::INTEGRATED => Some(Self::Intel),
            _ => None,
        }
    }

    fn drivers(self) -> &'static [&'static str] {
        match self {
            Self::Nvidia => &["nvidia"],
            Self::Amd => &["amdgpu"],
            Self::Intel => &["i915", "xe"],
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
            Self::Intel => "Intel",
        })
    }
}

/// What a GPU's driver says of it. A field is `None` where the driver does not tell.
#[derive(Debug, Clone, PartialEq, Eq)]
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
#[derive(Debug, Clone, PartialEq, Eq)]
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

/// What a vendor's module finds: a function, its partition, and its driver's facts.
pub(super) type Found = (PciAddress, Option<u32>, Driver);

/// `locate` says where a PCI function sits.
pub(super) fn discover(
    files: &dyn Files,
    locate: &dyn Fn(PciAddress) -> Pci,
) -> Result<Vec<Gpu>, FileError> {
    let [nvidia, amd, intel] = match files.list("sys/bus/pci/drivers") {
        Ok(loaded) => by_driver(files, &loaded)?,
        Err(_) => by_class(files)?,
    };
    let mut found = nvidia::discover(files, nvidia)?;
    found.extend(amd::discover(files, amd)?);
    found.extend(intel::discover(files, intel)?);
    if found.len() > limits::GPUS {
        return Err(FileError::bad(
            "sys/bus/pci",
            format!("over {} GPUs", limits::GPUS),
        ));
    }
    found.sort_by_key(|&(address, partition, _)| (address, partition));
    let mut gpus: Vec<Gpu> = Vec::new();
    for (address, partition, driver) in found {
        let pci = match gpus.last() {
            Some(sibling) if sibling.pci.address == address => sibling.pci.clone(),
            _ => locate(address),
        };
        gpus.push(Gpu {
            pci,
            partition,
            driver,
            slice: None,
        });
    }
    Ok(gpus)
}

/// The functions bound to each vendor's GPU driver. This spares reading every device's class, and
/// leaves out GPUs that are handed to virtual machines.
fn by_driver(files: &dyn Files, loaded: &[String]) -> Result<[BTreeSet<PciAddress>; 3], FileError> {
    let mut bound = <[BTreeSet<PciAddress>; 3]>::default();
    for (vendor, bound) in Vendor::ALL.into_iter().zip(&mut bound) {
        for driver in loaded
            .iter()
            .filter(|name| vendor.drivers().contains(&name.as_str()))
        {
            let names = files::list_if_present(files, &format!("sys/bus/pci/drivers/{driver}"))?;
            bound.extend(pci::addresses(&names));
        }
    }
    Ok(bound)
}

/// The same for a copy of sysfs that lacks the drivers' directories.
fn by_class(files: &dyn Files) -> Result<[BTreeSet<PciAddress>; 3], FileError> {
    let mut bound = <[BTreeSet<PciAddress>; 3]>::default();
    for address in pci::addresses(&files::list_if_present(files, "sys/bus/pci/devices")?) {
        let hex = |name: &str| {
            let text = files.text(&format!("{}/{name}", address.sysfs())).ok()?;
            u32::from_str_radix(text.strip_prefix("0x")?, 16).ok()
        };
        let Some(vendor) = hex("vendor").and_then(|id| Vendor::of_gpu(address, id, hex("class")?))
        else {
            continue;
        };
        let driver = files.link(&format!("{}/driver", address.sysfs())).ok();
        if driver.is_none_or(|link| {
            vendor
                .drivers()
                .contains(&link.rsplit('/').next().unwrap_or(""))
        }) {
            bound[vendor as usize].insert(address);
        }
    }
    Ok(bound)
}

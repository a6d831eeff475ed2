//! NVLinks, which only NVML can list.

use std::collections::BTreeMap;

use crate::node::PciAddress;

/// Where an active NVLink leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FarEnd {
    /// An NVSwitch, through which every GPU on it reaches every other.
    Switch,
    /// A GPU, or a POWER CPU's link unit.
    Device(PciAddress),
}

/// The active links of each GPU that NVML lists.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NvLinks(pub BTreeMap<PciAddress, Vec<FarEnd>>);

impl NvLinks {
    /// The links between two GPUs, direct or through NVSwitches. `None` if NVML did not list one
    /// of them, as it does not list a GPU that the device cgroup denies.
    pub fn count(&self, a: PciAddress, b: PciAddress) -> Option<u32> {
        let links = |gpu, to| Some(self.0.get(&gpu)?.iter().filter(|&&end| end == to).count());
        let switched = links(a, FarEnd::Switch)?.min(links(b, FarEnd::Switch)?);
        Some((links(a, FarEnd::Device(b))? + switched) as u32)
    }
}

/// Why NVML gave no links.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NvmlError {
    /// It is absent or does not work, so no link is known.
    #[error("NVML is unavailable: {0}")]
    Unavailable(String),
    /// It hung, crashed or was denied, and might have answered otherwise.
    #[error("NVML did not answer: {0}")]
    Silent(String),
}

//! How NVIDIA GPUs reach each other, as NVML tells it.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::PciAddress;

/// What came of asking NVML.
pub type PeersAnswer = Result<NvidiaPeers, PeersError>;

/// Why NVML told nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeersError {
    /// The library is not installed, so there is no driver to ask.
    #[error("NVML is not installed")]
    NoLibrary,
    /// It is installed, and failed, hung or crashed. It may answer another time.
    #[error("NVML did not answer: {0}")]
    Failed(String),
}

/// Where an active NVLink leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FarEnd {
    /// An NVSwitch, through which every GPU on it reaches every other.
    Switch,
    /// A GPU, or a POWER CPU's link unit.
    Device(PciAddress),
}

/// The GPUs that NVML lists. It leaves out those that the caller's device cgroup denies.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvidiaPeers {
    /// The active NVLinks of each GPU.
    pub links: BTreeMap<PciAddress, Vec<FarEnd>>,
    /// Each pair for which the driver said whether it allows peer access. `None` if it was not
    /// asked, as in a capture of an earlier release.
    pub access: Option<Vec<(PciAddress, PciAddress, bool)>>,
}

impl NvidiaPeers {
    /// How many of a GPU's active links lead to `end`.
    pub fn links_to(&self, gpu: PciAddress, end: FarEnd) -> Option<u32> {
        let ends = self.links.get(&gpu)?.iter();
        Some(ends.filter(|&&it| it == end).count() as u32)
    }

    /// The links between two GPUs, direct or through NVSwitches. `None` unless NVML listed both.
    pub fn links_between(&self, a: PciAddress, b: PciAddress) -> Option<u32> {
        let switched = |gpu| self.links_to(gpu, FarEnd::Switch);
        Some(self.links_to(a, FarEnd::Device(b))? + switched(a)?.min(switched(b)?))
    }

    /// Whether the driver lets one of two GPUs reach the other's memory, if it said.
    pub fn has_access(&self, a: PciAddress, b: PciAddress) -> Option<bool> {
        let mut pairs = self.access.as_ref()?.iter();
        let pair = pairs.find(|it| (it.0, it.1) == (a, b) || (it.0, it.1) == (b, a))?;
        Some(pair.2)
    }

    /// Whether both the links and peer access are known for each pair of these GPUs.
    pub fn covers(&self, gpus: &[PciAddress]) -> bool {
        let mut pairs = gpus.iter().tuple_combinations();
        pairs.all(|(&a, &b)| self.links_between(a, b).is_some() && self.has_access(a, b).is_some())
    }
}

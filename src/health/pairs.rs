//! How the data of each pair of GPUs travels, as far as a translating IOMMU is concerned.

use std::fmt;

use itertools::Itertools;

use super::{Card, Evidence, Family};
use crate::node::{NvidiaPeers, PciAddress, PeersError};

/// The way that data takes between two GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// Over NVLink, NVSwitch or xGMI.
    Joined,
    /// Straight from GPU to GPU over PCIe. That is assumed where there is no driver to ask.
    Pcie,
    /// The driver denies them peer access, or neither is translated.
    NotAtRisk,
    /// The driver withheld its answer. That is a failure of the prolog, not of the node, and must not drain a node.
    Unknown,
}

pub(super) struct Pair {
    gpus: [PciAddress; 2],
    pub route: Route,
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}", self.gpus[0], self.gpus[1])
    }
}

/// Each pair of these GPUs, which are of one family.
pub(super) fn of(evidence: &Evidence, gpus: &[&Card]) -> Vec<Pair> {
    let pair = |(a, b): (&&Card, &&Card)| Pair {
        gpus: [a.pci.address, b.pci.address],
        route: route(evidence, a, b),
    };
    gpus.iter().tuple_combinations().map(pair).collect()
}

fn route(evidence: &Evidence, a: &Card, b: &Card) -> Route {
    match (a.family, &evidence.nvidia_peers) {
        (Family::Nvidia, _) if evidence.nvswitch => Route::Joined,
        (Family::Nvidia, Some(Ok(peers))) => route_by_nvml(peers, a, b),
        (Family::Nvidia, Some(Err(PeersError::Failed(_)))) => Route::Unknown,
        _ if a.hive != 0 && a.hive == b.hive => Route::Joined,
        _ => Route::Pcie,
    }
}

fn route_by_nvml(peers: &NvidiaPeers, a: &Card, b: &Card) -> Route {
    let is_translated = a.mode.translates() || b.mode.translates();
    let (a, b) = (a.pci.address, b.pci.address);
    match peers.has_access(a, b) {
        Some(has_access) if !has_access || !is_translated => return Route::NotAtRisk,
        None if peers.access.is_some() => return Route::Unknown,
        _ => {}
    }
    match peers.links_between(a, b) {
        Some(0) => Route::Pcie,
        Some(_) => Route::Joined,
        None => Route::Unknown,
    }
}

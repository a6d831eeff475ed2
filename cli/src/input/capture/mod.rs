//! A capture: the files that the commands read on one machine, kept as one file.

pub mod archive;
mod record;
pub mod redact;
mod snapshot;
#[cfg(test)]
mod tests;

use gpu_affinity_core::config::Site;
use gpu_affinity_core::health::{Rules, gather};
use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::{Node, PeersAnswer};
use gpu_affinity_core::sys::{FileError, Files};

use crate::input::links::{NvLinkCounts, peers_from_counts};
use snapshot::Snapshot;

/// A machine, as the commands saw it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Capture {
    /// The files that the commands read.
    pub files: Snapshot,
    /// The NVLinks that NVML counted.
    pub nvlinks: NvLinkCounts,
    /// All that NVML said of peers, or why it said nothing. Earlier releases kept only `nvlinks`.
    pub nvidia_peers: Option<PeersAnswer>,
    /// The version of the health checks whose evidence the capture holds.
    pub rules: Rules,
}

impl Capture {
    /// NVML's answer as far as it was kept, if NVML was asked.
    pub fn peers_answer(&self) -> Option<PeersAnswer> {
        match &self.nvidia_peers {
            None if !self.nvlinks.is_empty() => Some(Ok(peers_from_counts(&self.nvlinks))),
            kept => kept.clone(),
        }
    }
}

/// Runs every reader of the machine, and keeps what they touch.
pub fn record(machine: &dyn Files) -> (Snapshot, Result<Node, FileError>) {
    let recorder = record::Recorder::new(machine);
    let found = Node::discover(&recorder);
    if let Ok(node) = &found {
        node.has_nvswitch(&recorder);
        Network::discover(&recorder, node);
        // In format 1, an adapter is also found through its `device` link and its PCI function's.
        for nic in &node.nics {
            let class = if nic.port.is_some() {
                "infiniband"
            } else {
                "cxi"
            };
            let _ = recorder.link(&format!("sys/class/{class}/{}/device", nic.device));
            let _ = recorder.link(&nic.pci.address.sysfs());
        }
    }
    // Only the reads matter here: `check` meets the same error in the capture.
    let _ = gather(&recorder, &Site::default(), Rules::CURRENT);
    (recorder.finish(), found)
}

//! All that `topo` says of a machine, before it is laid out.

use std::ops::Range;

use gpu_affinity_core::config::NicSettings;
use gpu_affinity_core::node::{Driver, Fabric, Gpu, GpuIndex, Nic, Node, Vendor};
use gpu_affinity_core::plan::Pairing;

use super::paths::Path;
use crate::links::{Link, Links};

/// A machine, its links and the site's choice of ports.
pub struct Survey<'a> {
    /// The machine.
    pub node: &'a Node,
    /// Its GPUs as PCI functions: the positions of each one's partitions or tiles.
    pub cards: Vec<Range<usize>>,
    links: &'a Links,
    settings: &'a NicSettings,
    pairing: Pairing,
}

/// Cards that NVLink or xGMI connects.
pub struct Island {
    /// `NVLink` or `xGMI`.
    pub link: &'static str,
    /// Positions in [`Survey::cards`].
    pub cards: Vec<usize>,
    /// Whether every pair is joined directly. In a DGX-1 some are not.
    pub complete: bool,
}

/// Whether traffic between two cards passes through a CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Crossing {
    /// It does.
    Certain,
    /// It does unless a link or switch that cannot be seen joins them.
    Possible,
}

impl<'a> Survey<'a> {
    /// Surveys a machine.
    pub fn new(node: &'a Node, links: &'a Links, settings: &'a NicSettings) -> Self {
        let mut cards: Vec<Range<usize>> = Vec::new();
        for card in node.gpus.chunk_by(|a, b| a.pci.address == b.pci.address) {
            let start = cards.last().map_or(0, |last| last.end);
            cards.push(start..start + card.len());
        }
        Self {
            node,
            cards,
            links,
            settings,
            pairing: Pairing::new(node, settings),
        }
    }

    /// A card's first partition, which stands for all.
    pub fn card(&self, card: usize) -> &Gpu {
        &self.node.gpus[self.cards[card].start]
    }

    /// The positions in PCI order of these cards' GPUs.
    pub fn gpus_of(&self, cards: &[usize]) -> Vec<u32> {
        cards
            .iter()
            .flat_map(|&card| self.cards[card].clone())
            .map(|gpu| gpu as u32)
            .collect()
    }

    /// A GPU's position in PCI order among those of its vendor.
    pub fn vendor_index(&self, gpu: usize) -> usize {
        let same = |other: &&Gpu| other.vendor() == self.node.gpus[gpu].vendor();
        self.node.gpus[..gpu].iter().filter(same).count()
    }

    /// What selects a GPU in its runtime's variable, for a process that sees the GPUs seen here.
    pub fn runtime_index(&self, gpu: usize) -> Option<usize> {
        let Driver::Amd(own) = &self.node.gpus[gpu].driver else {
            return Some(self.vendor_index(gpu));
        };
        let own = own.as_ref()?.node;
        let earlier =
            |other: &&Gpu| matches!(&other.driver, Driver::Amd(Some(kfd)) if kfd.node < own);
        Some(self.node.gpus.iter().filter(earlier).count())
    }

    /// The ports that a task on this GPU gets.
    pub fn ports_of(&self, gpu: usize) -> Vec<String> {
        let ports = self.pairing.of(&[GpuIndex(gpu)]).into_iter();
        ports
            .map(|port| self.node.nics[port.0].to_string())
            .collect()
    }

    /// Why a port serves no job, or `active`.
    pub fn state(&self, nic: &Nic) -> &'static str {
        match (nic.active, self.settings.permits(nic)) {
            (false, _) => "down",
            (true, false) => "denied",
            (true, true) => "active",
        }
    }

    /// The best known path between two cards.
    pub fn path(&self, a: usize, b: usize) -> Path {
        let linked = self.link(a, b).and_then(Path::over);
        match a == b {
            true => Path::Same,
            false => {
                linked.unwrap_or_else(|| Path::over_pcie(&self.card(a).pci, &self.card(b).pci))
            }
        }
    }

    /// Whether two cards' traffic crosses the host.
    pub fn crossing(&self, a: usize, b: usize) -> Option<Crossing> {
        match (self.path(a, b), self.link(a, b)) {
            (Path::Phb | Path::Node | Path::Sys, Some(_)) => Some(Crossing::Certain),
            (Path::Phb | Path::Node | Path::Sys | Path::Unknown, _) => Some(Crossing::Possible),
            _ => None,
        }
    }

    /// The islands of two cards or more.
    pub fn islands(&self) -> Vec<Island> {
        let joined = |a, b| matches!(self.path(a, b), Path::Same | Path::Nv(_) | Path::Xgmi);
        let mut rest: Vec<usize> = (0..self.cards.len()).rev().collect();
        let mut islands = Vec::new();
        while let Some(first) = rest.pop() {
            let mut cards = vec![first];
            let mut visited = 0;
            while let Some(&card) = cards.get(visited) {
                cards.extend(rest.extract_if(.., |&mut other| joined(card, other)));
                visited += 1;
            }
            cards.sort_unstable();
            let complete = cards.iter().all(|&a| cards.iter().all(|&b| joined(a, b)));
            let link = if self.card(first).vendor() == Vendor::Amd {
                "xGMI"
            } else {
                "NVLink"
            };
            islands.push(Island {
                link,
                cards,
                complete,
            });
        }
        islands.retain(|island| island.cards.len() > 1);
        islands
    }

    /// What could not be found out, and what was inferred.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.node.gpus.is_empty() {
            notes.push("No NVIDIA, AMD or Intel GPU is bound to its driver.".to_owned());
        }
        if self.node.gpus.iter().any(|gpu| gpu.pci.numa.is_empty()) {
            notes.push("Some GPUs have no known NUMA node. Set it under [devices] in the TOML; `gpu-affinity import` prints that from a cloud's NCCL topology file.".into());
        }
        if self
            .node
            .gpus
            .iter()
            .any(|gpu| gpu.driver == Driver::Amd(None))
        {
            notes.push("Some AMD GPUs have no ROCR number here: KFD hides those of other jobs, and an lstopo export lacks KFD's order.".into());
        }
        let pairs = || (0..self.cards.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        for (vendor, link) in Vendor::ALL.into_iter().zip(["NVLink", "xGMI", "Xe Link"]) {
            if pairs().any(|(a, b)| self.card(a).vendor() == vendor && self.link(a, b).is_none()) {
                notes.push(format!("Whether {link} joins the {vendor} GPUs is unknown; the matrix shows their PCIe paths."));
            }
        }
        if self.links.nvswitch && pairs().any(|(a, b)| self.link(a, b) == Some(Link::Nv(None))) {
            notes.push(
                "NV is inferred from the presence of NVSwitches; no link was counted.".into(),
            );
        }
        notes.extend(self.links.trouble.clone());
        notes
    }

    fn link(&self, a: usize, b: usize) -> Option<Link> {
        self.links.between(self.card(a), self.card(b))
    }
}

/// What selects a GPU by identity in its runtime's variable.
pub fn uuid(gpu: &Gpu) -> Option<String> {
    match &gpu.driver {
        Driver::Nvidia { uuid, .. } => uuid.clone(),
        Driver::Amd(Some(kfd)) if kfd.unique_id != 0 => Some(format!("GPU-{:016x}", kfd.unique_id)),
        _ => None,
    }
}

/// The product's name, or AMD's name for its instruction set.
pub fn model(gpu: &Gpu) -> Option<String> {
    match &gpu.driver {
        Driver::Nvidia { model, .. } => model.clone(),
        Driver::Amd(Some(kfd)) if kfd.gfx_target_version != 0 => {
            let version = kfd.gfx_target_version;
            Some(format!(
                "gfx{}{:x}{:x}",
                version / 10_000,
                version / 100 % 100,
                version % 100
            ))
        }
        _ => None,
    }
}

/// An AMD GPU's node in KFD's topology, which ROCm's fault messages name.
pub fn kfd_node(gpu: &Gpu) -> Option<u32> {
    match &gpu.driver {
        Driver::Amd(kfd) => kfd.as_ref().map(|kfd| kfd.node),
        _ => None,
    }
}

/// A network's name.
pub fn fabric(nic: &Nic) -> &'static str {
    match nic.fabric {
        Fabric::InfiniBand => "InfiniBand",
        Fabric::Roce => "RoCE",
        Fabric::Other => "RDMA",
        Fabric::Slingshot => "Slingshot",
        Fabric::NvSwitchManagement => "NVSwitch management",
    }
}

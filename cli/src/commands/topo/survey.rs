//! All that `topo` says of a machine, before it is laid out.

use std::ops::Range;

use gpu_affinity_core::config::NicSettings;
use gpu_affinity_core::network::Pairing;
use gpu_affinity_core::network::{LeftOut, Network};
use gpu_affinity_core::node::{Driver, Gpu, GpuIndex, Nic, Node, Vendor};

use super::paths::Path;
use crate::input::links::Links;

/// A machine, its links and the site's choice of ports.
pub struct Survey<'a> {
    /// The machine.
    pub node: &'a Node,
    /// The cards: for each PCI function, the positions in `node.gpus` of its partitions or tiles.
    pub cards: Vec<Range<usize>>,
    /// Each card's PCI address.
    pub addresses: Vec<String>,
    /// Why the machine looks smaller than it is, if it does.
    pub partial: Option<&'a str>,
    network: &'a Network,
    links: &'a Links,
    settings: &'a NicSettings,
    pairing: Pairing,
    /// For each card, its connection to each earlier card. They are computed once, since every section needs all of
    /// them.
    connections: Vec<Vec<Connection>>,
}

/// What joins two cards.
#[derive(Clone, Copy)]
struct Connection {
    path: Path,
    /// Whether it is known if NVLink or xGMI joins the two.
    link_is_known: bool,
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
    /// The traffic passes through a CPU.
    Certain,
    /// The traffic passes through a CPU, unless a link or switch that cannot be seen joins the cards.
    Possible,
}

impl<'a> Survey<'a> {
    /// Surveys a machine.
    pub fn new(
        node: &'a Node,
        network: &'a Network,
        links: &'a Links,
        settings: &'a NicSettings,
    ) -> Self {
        let mut cards: Vec<Range<usize>> = Vec::new();
        for card in node.gpus.chunk_by(|a, b| a.pci.address == b.pci.address) {
            let start = cards.last().map_or(0, |last| last.end);
            cards.push(start..start + card.len());
        }
        let connection = |a: &Range<usize>, b: &Range<usize>| {
            let (a, b) = (&node.gpus[a.start], &node.gpus[b.start]);
            let link = links.between(a, b);
            Connection {
                path: Path::between(&a.pci, &b.pci, link),
                link_is_known: link.is_some(),
            }
        };
        let row =
            |card: usize| Vec::from_iter((0..card).map(|it| connection(&cards[card], &cards[it])));
        Self {
            node,
            connections: (0..cards.len()).map(row).collect(),
            addresses: cards
                .iter()
                .map(|card| node.gpus[card.start].pci.address.to_string())
                .collect(),
            cards,
            partial: None,
            network,
            links,
            settings,
            pairing: Pairing::new(node, network, settings),
        }
    }

    /// A card's first partition, which represents the whole card.
    pub fn card(&self, card: usize) -> &Gpu {
        &self.node.gpus[self.cards[card].start]
    }

    /// The positions in PCI order of these cards' GPUs.
    pub fn gpus_of(&self, cards: &[usize]) -> Vec<u32> {
        let gpus = cards.iter().flat_map(|&card| self.cards[card].clone());
        gpus.map(|gpu| gpu as u32).collect()
    }

    /// A GPU's position in PCI order among those of its vendor.
    pub fn vendor_index(&self, gpu: usize) -> usize {
        let same = |other: &&Gpu| other.vendor() == self.node.gpus[gpu].vendor();
        self.node.gpus[..gpu].iter().filter(same).count()
    }

    /// The number that selects a GPU in its runtime's GPU mask, for a process that sees the same GPUs as this
    /// command.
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

    /// The ports that serve no job, and why.
    pub fn left_out(&self) -> Vec<LeftOut> {
        self.network.left_out(self.node, self.settings)
    }

    /// Whether a port's link is up, and whether the site's settings rule it out.
    pub fn state(&self, nic: &Nic) -> &'static str {
        match (nic.active, self.settings.permits(nic)) {
            (false, _) => "down",
            (true, false) => "denied",
            (true, true) => "active",
        }
    }

    /// The best known path between two cards.
    pub fn path(&self, a: usize, b: usize) -> Path {
        self.connection(a, b)
            .map_or(Path::Same, |connection| connection.path)
    }

    /// Whether two cards' traffic crosses the host.
    pub fn crossing(&self, a: usize, b: usize) -> Option<Crossing> {
        let Connection {
            path,
            link_is_known,
        } = self.connection(a, b)?;
        match path {
            Path::Phb | Path::Node | Path::Sys if link_is_known => Some(Crossing::Certain),
            Path::Phb | Path::Node | Path::Sys | Path::Unknown => Some(Crossing::Possible),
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
        if let Some(why) = self.partial {
            notes.push(format!("This is not the whole picture: {why}."));
        } else if self.node.gpus.iter().any(|gpu| gpu.pci.numa.is_empty()) {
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
        let any_connection =
            |card: usize, test: fn(&Connection) -> bool| self.connections[card].iter().any(test);
        let cards = || 0..self.cards.len();
        for (vendor, link) in Vendor::ALL.into_iter().zip(["NVLink", "xGMI", "Xe Link"]) {
            if cards().any(|card| {
                self.card(card).vendor() == vendor
                    && any_connection(card, |connection| !connection.link_is_known)
            }) {
                notes.push(format!("Whether {link} joins the {vendor} GPUs is unknown; the matrix shows their PCIe paths."));
            }
        }
        if self.links.nvswitch
            && cards()
                .any(|card| any_connection(card, |connection| connection.path == Path::Nv(None)))
        {
            notes.push(
                "NV is inferred from the presence of NVSwitches; no link was counted.".into(),
            );
        }
        notes.extend(self.links.trouble.clone());
        notes.extend(self.network.advice(self.node, self.settings));
        notes.extend(self.network.tie(self.node, self.settings));
        notes
    }

    /// `None` for a card and itself.
    fn connection(&self, a: usize, b: usize) -> Option<Connection> {
        self.connections[a.max(b)].get(a.min(b)).copied()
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

//! The links that join GPUs apart from PCIe.

use std::collections::BTreeMap;

use gpu_affinity_core::node::{Driver, FarEnd, Gpu, Node, NvidiaPeers, PciAddress, Vendor};

/// Pairs of GPUs, and how many NVLinks NVML counts between them.
pub type NvLinkCounts = Vec<(PciAddress, PciAddress, u32)>;

/// What joins two GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    /// NVLink, with the number of links where NVML told it.
    Nv(Option<u32>),
    /// One xGMI hive.
    Xgmi,
    /// Only PCIe.
    Absent,
}

impl Link {
    /// From NVML's count.
    pub fn counted(links: u32) -> Self {
        if links == 0 {
            Self::Absent
        } else {
            Self::Nv(Some(links))
        }
    }

    /// From the ids of two xGMI hives, where 0 is none.
    pub fn of_hives(a: u64, b: u64) -> Self {
        if a != 0 && a == b {
            Self::Xgmi
        } else {
            Self::Absent
        }
    }
}

/// What is known of a machine's links, beyond what its [`Node`] holds.
#[derive(Debug, Clone, Default)]
pub struct Links {
    pairs: BTreeMap<(PciAddress, PciAddress), Link>,
    /// Whether the machine has an NVSwitch, which joins all its NVIDIA GPUs.
    pub nvswitch: bool,
    /// Why NVML gave no answer, if it was asked.
    pub trouble: Option<String>,
}

impl Links {
    /// From NVML's counts, or the reason that there are none.
    pub fn new(nvswitch: bool, counts: Result<NvLinkCounts, String>) -> Self {
        let mut links = Self {
            nvswitch,
            ..Self::default()
        };
        match counts {
            Ok(counts) => {
                for (a, b, count) in counts {
                    links.insert(a, b, Link::counted(count));
                }
            }
            Err(why) => links.trouble = Some(why),
        }
        links
    }

    /// Records a pair.
    pub fn insert(&mut self, a: PciAddress, b: PciAddress, link: Link) {
        self.pairs.insert((a.min(b), a.max(b)), link);
    }

    /// What joins two GPUs, if that is known.
    pub fn between(&self, a: &Gpu, b: &Gpu) -> Option<Link> {
        let (first, second) = (a.pci.address, b.pci.address);
        let recorded = self.pairs.get(&(first.min(second), first.max(second)));
        recorded.copied().or(match (&a.driver, &b.driver) {
            _ if a.vendor() != b.vendor() => Some(Link::Absent),
            (Driver::Amd(Some(a)), Driver::Amd(Some(b))) => {
                Some(Link::of_hives(a.hive_id, b.hive_id))
            }
            (Driver::Nvidia { .. }, _) if self.nvswitch => Some(Link::Nv(None)),
            _ => None,
        })
    }
}

/// Each pair of a machine's NVIDIA GPUs, once.
pub fn nvidia_pairs(node: &Node) -> Vec<(PciAddress, PciAddress)> {
    let gpus = node
        .gpus
        .iter()
        .filter(|gpu| gpu.vendor() == Vendor::Nvidia);
    let addresses: Vec<_> = gpus.map(|gpu| gpu.pci.address).collect();
    let pairs = addresses
        .iter()
        .flat_map(|&a| addresses.iter().map(move |&b| (a, b)));
    pairs.filter(|(a, b)| a < b).collect()
}

/// The NVLinks of each pair of a machine's GPUs that NVML listed.
pub fn counts(node: &Node, peers: &NvidiaPeers) -> NvLinkCounts {
    let pairs = nvidia_pairs(node).into_iter();
    pairs
        .filter_map(|(a, b)| Some((a, b, peers.links_between(a, b)?)))
        .collect()
}

/// Rebuilds NVML's answer from the counts in an earlier release's capture. A verdict asks only whether two GPUs
/// have a link, so each pair gets at most one.
pub fn peers_from_counts(counts: &NvLinkCounts) -> NvidiaPeers {
    let mut ends: BTreeMap<PciAddress, Vec<FarEnd>> = BTreeMap::new();
    for &(a, b, count) in counts {
        for (from, to) in [(a, b), (b, a)] {
            let far_ends = ends.entry(from).or_default();
            if count > 0 {
                far_ends.push(FarEnd::Device(to));
            }
        }
    }
    NvidiaPeers {
        links: ends,
        access: None,
    }
}

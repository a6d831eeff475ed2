//! Which ports each GPU uses. It is settled over the whole machine, so that jobs sharing a node agree.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::fabric::beside_gpu;
use super::{Network, PortVerdicts};
use crate::config::NicSettings;
use crate::node::{GpuIndex, Nic, NicIndex, Node, Pci, PciAddress};

/// The ports that serve jobs, and which of them each GPU uses.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pairing {
    /// Every port that may serve a job, in PCI order.
    pub usable: Vec<NicIndex>,
    /// The ports that would serve jobs if they were not down.
    down: Vec<NicIndex>,
    by_gpu: Vec<Vec<NicIndex>>,
}

/// How far a port is from a GPU. Nearer sorts first: by the depth of the common PCI ancestor, then by NUMA
/// distance.
type Gap = (Reverse<usize>, u32);

impl Pairing {
    /// Pairs a machine's GPUs with its ports.
    pub fn new(node: &Node, network: &Network, settings: &NicSettings) -> Self {
        let verdicts = PortVerdicts::new(node, network, settings);
        let usable = verdicts.serving();
        let down = verdicts.wanted_but_down();
        // The partitions of a card share its link, and so its ports.
        let cards: Vec<&[crate::node::Gpu]> = node
            .gpus
            .chunk_by(|a, b| a.pci.address == b.pci.address)
            .collect();
        let card = |index: usize| &cards[index][0].pci;
        let nic = |port: usize| &node.nics[usable[port].0];
        let ports = 0..usable.len();
        let gaps = |index| Vec::from_iter(ports.clone().map(|it| gap(node, card(index), nic(it))));
        let gaps: Vec<Vec<Option<Gap>>> = (0..cards.len()).map(gaps).collect();
        let mut chosen = nearest_ports(
            &gaps,
            &Vec::from_iter(ports.clone().map(|it| nic(it).card())),
        );
        let is_spare = |chosen: &[Vec<usize>], port| !chosen.iter().any(|own| own.contains(&port));
        let on_switches = ports.clone().any(|port| beside_gpu(node, nic(port)));
        for port in ports.clone() {
            let takers = (0..cards.len()).filter_map(|index| Some((gaps[index][port]?, index)));
            // If it is not known which GPU the port serves, every GPU on its switch gets it. A port that no GPU
            // has yet goes to the nearest GPU that gains by it.
            if nic(port).dma_is_a_guess {
                for (_, index) in takers.filter(|it| nic(port).shares_switch(card(it.1))) {
                    chosen[index].push(port);
                }
            } else if is_spare(&chosen, port) {
                let completes = |&(gap, index): &(Gap, usize)| {
                    let is_partner = |&own: &usize| {
                        gaps[index][own].is_some_and(|it| gap.1 <= it.1)
                            && network.adds_to(node, usable[port], usable[own])
                    };
                    on_switches || chosen[index].iter().any(is_partner)
                };
                let takers = takers.filter(completes);
                if let Some((_, index)) = takers.min_by_key(|it| (it.0, chosen[it.1].len())) {
                    chosen[index].push(port);
                }
            }
        }
        let chosen = chosen.into_iter().map(|mut own| {
            own.sort_unstable();
            own.dedup();
            Vec::from_iter(own.into_iter().map(|port| usable[port]))
        });
        let for_each_partition = |(partitions, nics): (&&[_], _)| vec![nics; partitions.len()];
        let by_gpu = cards
            .iter()
            .zip(chosen)
            .flat_map(for_each_partition)
            .collect();
        Self {
            usable,
            down,
            by_gpu,
        }
    }

    /// The ports of these GPUs, in PCI order.
    pub fn of(&self, gpus: &[GpuIndex]) -> Vec<NicIndex> {
        let of_each = gpus.iter().filter_map(|gpu| self.by_gpu.get(gpu.0));
        let mut nics: Vec<NicIndex> = of_each.flatten().copied().collect();
        nics.sort_unstable();
        nics.dedup();
        nics
    }

    /// The ports that are down, and are nearer to one of a task's GPUs than any port that the task has. `tasks`
    /// has the set of GPUs of each task.
    pub fn missed<'a>(&self, node: &'a Node, tasks: BTreeSet<&[GpuIndex]>) -> Vec<&'a Nic> {
        if self.down.is_empty() {
            return Vec::new();
        }
        let mut held_gaps: Vec<(&Pci, Gap)> = Vec::new();
        for gpus in tasks {
            let held = self.of(gpus);
            held_gaps.extend(gpus.iter().filter_map(|&gpu| {
                let gpu = &node.gpu(gpu).pci;
                let gaps = held
                    .iter()
                    .filter_map(|nic| gap(node, gpu, &node.nics[nic.0]));
                Some((gpu, gaps.min()?))
            }));
        }
        let is_nearer = |nic: &&Nic| {
            let beats =
                |&(gpu, held): &(&Pci, Gap)| gap(node, gpu, nic).is_some_and(|gap| gap < held);
            held_gaps.iter().any(beats)
        };
        let down = self.down.iter().map(|port| &node.nics[port.0]);
        down.filter(is_nearer).collect()
    }
}

/// Gives each GPU its nearest port. The GPUs with the nearest ports choose first. Among equally near ports, a
/// GPU takes the one that the fewest GPUs use, and then the one whose card the fewest use, since a card's ports
/// share its PCIe link.
fn nearest_ports(gaps: &[Vec<Option<Gap>>], card_of_port: &[PciAddress]) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..gaps.len()).collect();
    order.sort_by_cached_key(|&gpu| gaps[gpu].iter().flatten().min().copied());
    let mut load = vec![0; card_of_port.len()];
    let mut card_load = BTreeMap::new();
    let mut chosen = vec![Vec::new(); gaps.len()];
    for gpu in order {
        let rank = |(port, card): (usize, &PciAddress)| {
            let on_card = card_load.get(card).copied().unwrap_or(0);
            Some((gaps[gpu][port]?, load[port], on_card, port))
        };
        let ranked = card_of_port.iter().enumerate().filter_map(rank);
        if let Some((.., port)) = ranked.min() {
            load[port] += 1;
            *card_load.entry(card_of_port[port]).or_default() += 1;
            chosen[gpu].push(port);
        }
    }
    chosen
}

impl Network {
    /// Whether a GPU that has the port `own` gains by having `port` too. It does if they are halves
    /// of one link, or equal ports of a card whose PCIe link can carry both.
    fn adds_to(&self, node: &Node, port: NicIndex, own: NicIndex) -> bool {
        let connector = self.connectors.get(&port);
        let carries_both = || {
            let rate = self.rates.get(&port)?;
            let pcie = self.pcie_rates.get(&port)?;
            Some(self.rates.get(&own)? == rate && 2 * rate.0 <= pcie.0)
        };
        if node.nics[port.0].card() == node.nics[own.0].card() {
            carries_both() == Some(true)
        } else {
            connector.is_some() && connector == self.connectors.get(&own)
        }
    }
}

/// How far a port is from a GPU. `None` if the machine does not say.
pub(super) fn gap(node: &Node, gpu: &Pci, nic: &Nic) -> Option<Gap> {
    let from_function = |function: &Pci| {
        let to = |&from| (function.numa.iter()).filter_map(move |&to| node.distance(from, to));
        let nearest = gpu.numa.iter().flat_map(to).min();
        let distance = match nearest {
            Some(distance) => distance,
            None if gpu.shares_switch(function) => u32::MAX,
            None => return None,
        };
        Some((Reverse(gpu.common_depth(function)), distance))
    };
    nic.data_paths().iter().filter_map(from_function).min()
}

//! Chooses one fabric, so that the tasks of a node get ports that can reach each other at much the same speed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Network;
use super::facts::Rate;
use crate::node::{Fabric, Nic, NicIndex, Node, Pci};

/// The fabric that a node's jobs use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct JobFabric {
    pub fabric: Fabric,
    /// The rate of its fastest port.
    pub best: Option<Rate>,
    /// False if some fabric had no known rate, so that the order of [`Fabric`] decided.
    pub by_rate: bool,
}

impl JobFabric {
    /// Chooses the fabric that has the fastest port. If some fabric has no known rate, or there is a tie, the
    /// order of [`Fabric`] decides.
    pub fn among(ports: impl IntoIterator<Item = (Fabric, Option<Rate>)>) -> Option<Self> {
        let mut fastest: BTreeMap<Fabric, Option<Rate>> = BTreeMap::new();
        for (fabric, rate) in ports {
            let best = fastest.entry(fabric).or_default();
            *best = rate.max(*best);
        }
        let by_rate = fastest.values().all(Option::is_some);
        let (fabric, best) = if by_rate {
            fastest
                .into_iter()
                .min_by_key(|&(fabric, best)| (Reverse(best), fabric))?
        } else {
            fastest.pop_first()?
        };
        Some(Self {
            fabric,
            best,
            by_rate,
        })
    }
}

/// Whether the port shares a PCIe switch with some GPU.
pub(super) fn beside_gpu(node: &Node, nic: &Nic) -> bool {
    node.gpus.iter().any(|gpu| nic.shares_switch(&gpu.pci))
}

impl Network {
    /// The `ports` that are slower than another on their PCIe switch, each with its own rate and the fastest
    /// port's. Such a port is taken to lead to the site's front-end network. The exception is a switch that
    /// would be left with fewer ports than it has GPUs, and fewer than any other switch has. Its slow ports are
    /// rails that run slowly, and are not returned.
    pub(super) fn slower_on_switch(
        &self,
        node: &Node,
        ports: &[NicIndex],
    ) -> Vec<(NicIndex, Rate, Rate)> {
        let nic = |port: &NicIndex| &node.nics[port.0];
        let mut cards = Vec::from_iter(node.gpus.iter().map(|gpu| &gpu.pci));
        cards.dedup_by_key(|card| card.address);
        let on_switch =
            |gpu: &&Pci| Vec::from_iter(ports.iter().filter(|it| nic(it).shares_switch(gpu)));
        let switches: Vec<Vec<&NicIndex>> = cards.iter().map(on_switch).collect();
        let fewest = switches.iter().map(Vec::len).filter(|&it| it > 0).min();
        let mut slower = Vec::new();
        for (card, ports) in cards.iter().zip(&switches) {
            let rates = Vec::from_iter(
                ports
                    .iter()
                    .filter_map(|it| Some((*it, self.rates.get(it)?))),
            );
            let Some(best) = rates.iter().map(|it| *it.1).max() else {
                continue;
            };
            let gpus = cards.iter().filter(|it| it.shares_switch(card)).count();
            let (fast, slow): (Vec<_>, Vec<_>) = rates.into_iter().partition(|it| *it.1 == best);
            if fast.len() >= gpus.min(fewest.unwrap_or(1)) {
                slower.extend(slow.into_iter().map(|(&port, &rate)| (port, rate, best)));
            }
        }
        slower
    }
}

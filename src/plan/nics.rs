//! Which ports each GPU uses. It is settled over the whole machine, so that jobs sharing a node agree.

use std::cmp::Reverse;

use super::Placement;
use crate::config::NicSettings;
use crate::node::{GpuIndex, Nic, Node, Pci};

/// A port's position in [`Node::nics`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NicIndex(pub usize);

/// The ports that serve jobs, and each GPU's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pairing {
    /// Every port that may serve a job, in PCI order.
    pub candidates: Vec<NicIndex>,
    by_gpu: Vec<Vec<NicIndex>>,
}

/// Sorts nearer first: by the depth of the common PCI ancestor, then by NUMA distance.
type Gap = (Reverse<usize>, u32);

impl Pairing {
    /// Pairs a machine's GPUs with its ports.
    pub fn new(node: &Node, settings: &NicSettings) -> Self {
        // The partitions of a card share its link, and so its ports.
        let cards: Vec<&[crate::node::Gpu]> = node
            .gpus
            .chunk_by(|a, b| a.pci.address == b.pci.address)
            .collect();
        let card = |index: usize| &cards[index][0].pci;
        let beside_gpu = |nic: &usize| {
            (0..cards.len()).any(|index| card(index).shares_switch(&node.nics[*nic].pci))
        };
        let mut ports: Vec<usize> = (0..node.nics.len())
            .filter(|&nic| node.nics[nic].active && settings.permits(&node.nics[nic]))
            .collect();
        let on_switches = ports.iter().any(beside_gpu);
        if on_switches {
            ports.retain(beside_gpu);
        }

        let gaps = |index| {
            ports
                .iter()
                .map(|&nic| gap(node, card(index), &node.nics[nic].pci))
                .collect()
        };
        let gaps: Vec<Vec<Option<Gap>>> = (0..cards.len()).map(gaps).collect();
        let mut order: Vec<usize> = (0..cards.len()).collect();
        order.sort_by_cached_key(|&index| gaps[index].iter().flatten().min().copied());
        let mut load = vec![0; ports.len()];
        let mut chosen = vec![Vec::new(); cards.len()];
        for index in order {
            if let Some((_, _, port)) = (0..ports.len())
                .filter_map(|port| Some((gaps[index][port]?, load[port], port)))
                .min()
            {
                load[port] += 1;
                chosen[index].push(NicIndex(ports[port]));
            }
        }
        for port in (0..ports.len()).filter(|&port| on_switches && load[port] == 0) {
            let takers = (0..cards.len())
                .filter_map(|index| Some((gaps[index][port]?, chosen[index].len(), index)));
            if let Some((_, _, index)) = takers.min() {
                chosen[index].push(NicIndex(ports[port]));
            }
        }
        let by_gpu = cards
            .iter()
            .zip(chosen)
            .flat_map(|(partitions, nics)| vec![nics; partitions.len()])
            .collect();
        Self {
            candidates: ports.into_iter().map(NicIndex).collect(),
            by_gpu,
        }
    }

    /// The ports of these GPUs, in PCI order.
    pub fn of(&self, gpus: &[GpuIndex]) -> Vec<NicIndex> {
        let mut nics: Vec<NicIndex> = gpus
            .iter()
            .filter_map(|gpu| self.by_gpu.get(gpu.0))
            .flatten()
            .copied()
            .collect();
        nics.sort_unstable();
        nics.dedup();
        nics
    }
}

/// The ports that are down, and nearer to a task's GPU than any port that the task has.
pub(super) fn missed(node: &Node, settings: &NicSettings, tasks: &[Placement]) -> Vec<String> {
    let is_missed = |nic: &&Nic| {
        let beats = |task: &Placement, gpu: &Pci| {
            let held = task.nics.iter().map(|held| &node.nics[held.0].pci);
            let best = held.filter_map(|held| gap(node, gpu, held)).min();
            gap(node, gpu, &nic.pci).is_some_and(|gap| best.is_some_and(|best| gap < best))
        };
        tasks
            .iter()
            .any(|task| task.gpus.iter().any(|&gpu| beats(task, &node.gpu(gpu).pci)))
    };
    let down = |nic: &&Nic| !nic.active && settings.permits(nic);
    let missed = node.nics.iter().filter(down).filter(is_missed);
    missed.map(Nic::to_string).collect()
}

/// `None` if nothing says how near the two are.
fn gap(node: &Node, gpu: &Pci, nic: &Pci) -> Option<Gap> {
    let pairs = gpu.numa.iter().flat_map(|&from| {
        nic.numa
            .iter()
            .filter_map(move |&to| node.distance(from, to))
    });
    let distance = pairs.min().or(gpu.shares_switch(nic).then_some(u32::MAX))?;
    Some((Reverse(gpu.common_depth(nic)), distance))
}

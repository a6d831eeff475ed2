//! Which ports each GPU uses. It is settled over the whole machine, so that jobs sharing a node agree.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{Note, Placement};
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
        let ports: Vec<usize> = Self::candidates(node, settings)
            .iter()
            .map(|port| port.0)
            .collect();
        let on_switches = ports.iter().any(|&nic| beside_gpu(node, &node.nics[nic]));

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

    /// The active ports that the settings permit. If some share a PCIe switch with a GPU, only
    /// those, since the others then serve storage and management.
    pub(crate) fn candidates(node: &Node, settings: &NicSettings) -> Vec<NicIndex> {
        let (beside, others): (Vec<_>, Vec<_>) = (0..node.nics.len())
            .filter(|&nic| node.nics[nic].active && settings.permits(&node.nics[nic]))
            .map(NicIndex)
            .partition(|nic| beside_gpu(node, &node.nics[nic.0]));
        if beside.is_empty() { others } else { beside }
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

fn beside_gpu(node: &Node, nic: &Nic) -> bool {
    node.gpus.iter().any(|gpu| gpu.pci.shares_switch(&nic.pci))
}

/// A note of the ports that are down, and nearer to a task's GPU than any port that the task has.
pub(crate) fn ports_down(node: &Node, settings: &NicSettings, tasks: &[Placement]) -> Option<Note> {
    let is_down = |nic: &&Nic| !nic.active && settings.permits(nic);
    let down: Vec<&Nic> = node.nics.iter().filter(is_down).collect();
    if down.is_empty() {
        return None;
    }
    // Many tasks may have one GPU, and then they have the same ports.
    let holdings: BTreeSet<_> = tasks.iter().map(|task| (&task.gpus, &task.nics)).collect();
    let mut held_gaps: Vec<(&Pci, Gap)> = Vec::new();
    for (gpus, nics) in holdings {
        held_gaps.extend(gpus.iter().filter_map(|&gpu| {
            let gpu = &node.gpu(gpu).pci;
            let held = nics.iter().map(|nic| &node.nics[nic.0].pci);
            Some((gpu, held.filter_map(|nic| gap(node, gpu, nic)).min()?))
        }));
    }
    let is_nearer = |nic: &&Nic| {
        let beats =
            |&(gpu, held): &(&Pci, Gap)| gap(node, gpu, &nic.pci).is_some_and(|gap| gap < held);
        held_gaps.iter().any(beats)
    };
    let missed = down.into_iter().filter(is_nearer);
    let names: Vec<String> = missed.map(Nic::to_string).collect();
    (!names.is_empty()).then_some(Note::PortsDown(names))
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

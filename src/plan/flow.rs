//! Whether a set of demands can all be met from local CPUs: a maximum flow from classes of tasks
//! to NUMA nodes.
//!
//! Tasks with one GPU each never compete for a NUMA node with tasks that have another choice, so for them the
//! flow is a mere subtraction. Tasks with several GPUs do compete, and serving them in order would refuse steps
//! that fit.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// CPUs wanted from any mix of some NUMA nodes.
#[derive(Debug, Clone, Copy)]
pub(super) struct FlowDemand<'a> {
    pub nodes: &'a [usize],
    pub cpus: usize,
}

/// For each demand, how many CPUs it takes from each of its NUMA nodes. The error lists demands that together
/// want more CPUs than their NUMA nodes have.
pub(super) fn route(
    demands: &[FlowDemand],
    supply: &[usize],
) -> Result<Vec<Vec<usize>>, Vec<usize>> {
    let nothing = |demand: &FlowDemand| vec![0; demand.nodes.len()];
    let mut flow = Flow {
        demands,
        taken: demands.iter().map(nothing).collect(),
        nodes: BTreeMap::new(),
    };
    for (index, demand) in demands.iter().enumerate() {
        for (slot, &node) in demand.nodes.iter().enumerate() {
            let (_, edges) = flow.nodes.entry(node).or_insert((supply[node], Vec::new()));
            edges.push((index, slot));
        }
    }
    for (index, demand) in demands.iter().enumerate() {
        let mut missing = demand.cpus;
        while missing > 0 {
            missing -= flow.augment(index, missing)?;
        }
    }
    Ok(flow.taken)
}

/// A demand, and the position of a NUMA node in its list.
type Edge = (usize, usize);

struct Flow<'a> {
    demands: &'a [FlowDemand<'a>],
    /// For each demand, the CPUs that it has from each of its NUMA nodes.
    taken: Vec<Vec<usize>>,
    /// Each NUMA node's free CPUs, and the edges that end in it.
    nodes: BTreeMap<usize, (usize, Vec<Edge>)>,
}

impl Flow<'_> {
    /// Finds up to `wanted` more CPUs for the demand `start`, moving other demands to other NUMA nodes if it
    /// must. Returns how many it found.
    fn augment(&mut self, start: usize, wanted: usize) -> Result<usize, Vec<usize>> {
        // For each demand reached: the edge that it would give up, and the edge that takes over.
        let mut reached: BTreeMap<usize, Option<(Edge, Edge)>> = BTreeMap::from([(start, None)]);
        let mut seen = BTreeSet::new();
        let mut queue = VecDeque::from([start]);
        while let Some(demand) = queue.pop_front() {
            for (slot, &node) in self.demands[demand].nodes.iter().enumerate() {
                if !seen.insert(node) {
                    continue;
                }
                let (free, edges) = &self.nodes[&node];
                if *free > 0 {
                    let path: Vec<(Edge, Edge)> =
                        std::iter::successors(reached[&demand], |(_, taker)| reached[&taker.0])
                            .collect();
                    let held = path.iter().map(|(giver, _)| self.taken[giver.0][giver.1]);
                    let amount = held.fold(wanted.min(*free), usize::min);
                    self.nodes
                        .entry(node)
                        .and_modify(|(free, _)| *free -= amount);
                    self.taken[demand][slot] += amount;
                    for (giver, taker) in path {
                        self.taken[giver.0][giver.1] -= amount;
                        self.taken[taker.0][taker.1] += amount;
                    }
                    return Ok(amount);
                }
                for &holder in edges.iter().filter(|edge| self.taken[edge.0][edge.1] > 0) {
                    reached.entry(holder.0).or_insert_with(|| {
                        queue.push_back(holder.0);
                        Some((holder, (demand, slot)))
                    });
                }
            }
        }
        Err(reached.into_keys().collect())
    }
}

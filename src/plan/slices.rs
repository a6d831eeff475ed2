//! Each GPU's slice of its NUMA node's cores.
//!
//! Slices are cut over the whole machine, so that jobs sharing a node agree. Firmware does not tie
//! a GPU to an L3 group; dealing the groups out in PCI order gives the vendors' published tables.

use crate::node::Node;

/// For each GPU, the positions in `Node::cores` of its slice. `by_numa` has the positions of each NUMA node's
/// cores.
pub(super) fn of_gpus(node: &Node, by_numa: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let gpus = &node.gpus;
    let mut slices = vec![Vec::new(); gpus.len()];
    let mut gpus_on_numa = vec![Vec::new(); by_numa.len()];
    for (index, gpu) in gpus.iter().enumerate() {
        if let Some(home) = gpu.pci.numa.first().and_then(|&id| node.numa_position(id)) {
            gpus_on_numa[home].push(index);
        }
    }
    for (cores, gpus_on_numa) in by_numa.iter().zip(&gpus_on_numa) {
        // Cores are divided among cards first, and then among a card's partitions, because the driver hides the
        // partitions that other jobs hold.
        let cards: Vec<&[usize]> = gpus_on_numa
            .chunk_by(|&a, &b| gpus[a].pci.address == gpus[b].pci.address)
            .collect();
        for (partitions, mut share) in cards.iter().zip(cut(node, cores, cards.len())) {
            if let Some(given) = &gpus[partitions[0]].slice {
                let is_given = |core: &usize| given.contains(node.cores[*core].threads[0]);
                share = cores.iter().copied().filter(is_given).collect();
            }
            for (&gpu, slice) in partitions.iter().zip(cut(node, &share, partitions.len())) {
                slices[gpu] = slice;
            }
        }
    }
    slices
}

/// Cuts cores into equal parts, on L3 boundaries where those divide evenly.
fn cut(node: &Node, cores: &[usize], parts: usize) -> Vec<Vec<usize>> {
    let mut units: Vec<&[usize]> = cores
        .chunk_by(|&a, &b| node.cores[a].l3 == node.cores[b].l3)
        .collect();
    if parts == 0 || !units.len().is_multiple_of(parts) {
        units = cores.chunks(1).collect();
    }
    (0..parts)
        .map(|part| units[part * units.len() / parts..(part + 1) * units.len() / parts].concat())
        .collect()
}

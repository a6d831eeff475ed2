//! `topo --json`.

use gpu_affinity_core::node::{NumaNode, Pci};
use serde_json::{Value, json};

use super::paths::Path;
use super::survey::{self, Crossing, Survey};

pub(super) fn document(survey: &Survey) -> Value {
    let node = survey.node;
    let numa = |pci: &Pci| pci.numa.iter().map(|id| id.0).collect::<Vec<_>>();
    let gpus = node.gpus.iter().enumerate().map(|(index, gpu)| {
        json!({
            "index": index,
            "id": gpu.to_string(),
            "vendor": gpu.vendor().to_string(),
            "vendor_index": survey.vendor_index(index),
            "runtime_index": survey.runtime_index(index),
            "kfd_node": survey::kfd_node(gpu),
            "device_file": gpu.device_file(),
            "uuid": survey::uuid(gpu),
            "model": survey::model(gpu),
            "numa": numa(&gpu.pci),
            "nics": survey.ports_of(index),
            "cpus": (!gpu.pci.numa.is_empty()).then(|| node.cpus_of(&gpu.pci.numa).to_string()),
        })
    });
    let nics = node.nics.iter().map(|nic| {
        json!({
            "name": nic.to_string(),
            "address": nic.pci.address.to_string(),
            "fabric": survey::fabric(nic),
            "state": survey.state(nic),
            "numa": numa(&nic.pci),
        })
    });
    let numa_node = |numa: &NumaNode| {
        let cores = || node.cores.iter().filter(|core| core.numa == numa.id);
        json!({
            "id": numa.id.0,
            "socket": cores().next().map(|core| core.socket),
            "cores": cores().count(),
            "cpus": numa.cpus.to_string(),
            "memory": numa.has_memory,
            "distances": numa.distances,
        })
    };
    let address = |card: usize| survey.card(card).pci.address.to_string();
    let islands = survey.islands().into_iter().map(|island| {
        let gpus: Vec<_> = island.cards.into_iter().map(address).collect();
        json!({"link": island.link, "gpus": gpus, "complete": island.complete})
    });
    let pairs = |wanted: Crossing| {
        let count = survey.cards.len();
        let all = (0..count).flat_map(|a| (a + 1..count).map(move |b| (a, b)));
        let chosen = all.filter(|&(a, b)| survey.crossing(a, b) == Some(wanted));
        chosen
            .map(|(a, b)| [address(a), address(b)])
            .collect::<Vec<_>>()
    };
    json!({
        "format": 1,
        "notes": survey.notes(),
        "gpus": gpus.collect::<Vec<_>>(),
        "nics": nics.collect::<Vec<_>>(),
        "numa": node.numa.iter().map(numa_node).collect::<Vec<_>>(),
        "matrix": matrix(survey),
        "islands": islands.collect::<Vec<_>>(),
        "cross_host": pairs(Crossing::Certain),
        "may_cross_host": pairs(Crossing::Possible),
    })
}

/// The cards, then the ports, against each other.
fn matrix(survey: &Survey) -> Value {
    let cards = (0..survey.cards.len()).map(|card| &survey.card(card).pci);
    let cards = cards.map(|pci| (pci.address.to_string(), pci));
    let devices: Vec<_> = cards
        .chain(
            survey
                .node
                .nics
                .iter()
                .map(|nic| (nic.to_string(), &nic.pci)),
        )
        .collect();
    let cell = |a: usize, b: usize| match a.max(b) < survey.cards.len() {
        true => survey.path(a, b),
        false if a == b => Path::Same,
        false => Path::over_pcie(devices[a].1, devices[b].1),
    };
    let row = |a| {
        (0..devices.len())
            .map(|b| cell(a, b).to_string())
            .collect::<Vec<_>>()
    };
    json!({
        "devices": devices.iter().map(|(name, _)| name).collect::<Vec<_>>(),
        "paths": (0..devices.len()).map(row).collect::<Vec<_>>(),
    })
}

//! `topo --json`.

use gpu_affinity_core::node::{NumaNode, Pci};
use serde::Serialize;
use serde_json::{Value, json};

use super::paths::Path;
use super::stream::LazyList;
use super::survey::{self, Crossing, Survey};

/// The whole output. The lists that grow with the square of the number of devices are built as they are printed.
#[derive(Serialize)]
struct Document<Numa, Matrix, Pairs> {
    format: u32,
    notes: Vec<String>,
    gpus: Vec<Value>,
    nics: Vec<Value>,
    left_out: Vec<Value>,
    numa: Numa,
    matrix: Matrix,
    islands: Vec<Value>,
    cross_host: Pairs,
    may_cross_host: Pairs,
}

#[derive(Serialize)]
struct Matrix<Rows> {
    devices: Vec<String>,
    paths: Rows,
}

pub(super) fn document<'a>(survey: &'a Survey) -> impl Serialize + 'a {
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
            "uuid": gpu.uuid(),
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
            "fabric": nic.fabric.to_string(),
            "state": survey.state(nic),
            "numa": numa(&nic.pci),
        })
    });
    let left_out = survey.left_out().into_iter().map(
        |group| json!({"ports": group.ports, "reason": group.reason.to_string(), "why": group.why}),
    );
    let numa_node = move |numa: &NumaNode| {
        let cores = || node.cores_on(numa.id);
        json!({
            "id": numa.id.0,
            "socket": cores().next().map(|core| core.socket),
            "cores": cores().count(),
            "cpus": numa.cpus.to_string(),
            "memory": numa.has_memory,
            "distances": numa.distances,
        })
    };
    let islands = survey.islands().into_iter().map(|island| {
        let gpus = Vec::from_iter(island.cards.iter().map(|&it| &survey.addresses[it]));
        json!({"link": island.link, "gpus": gpus, "complete": island.complete})
    });
    Document {
        format: 1,
        notes: survey.notes(),
        gpus: gpus.collect(),
        nics: nics.collect(),
        left_out: left_out.collect(),
        numa: LazyList(node.numa.iter().map(numa_node)),
        matrix: matrix(survey),
        islands: islands.collect(),
        cross_host: pairs(survey, Crossing::Certain),
        may_cross_host: pairs(survey, Crossing::Possible),
    }
}

fn pairs<'a>(survey: &'a Survey, wanted: Crossing) -> impl Serialize + 'a {
    let count = survey.cards.len();
    let all = (0..count).flat_map(move |a| (a + 1..count).map(move |b| (a, b)));
    let chosen = all.filter(move |&(a, b)| survey.crossing(a, b) == Some(wanted));
    LazyList(chosen.map(|(a, b)| [&survey.addresses[a], &survey.addresses[b]]))
}

/// The path between every two devices. The devices are the cards, followed by the ports.
fn matrix<'a>(survey: &'a Survey) -> impl Serialize + 'a {
    let cards = survey.cards.len();
    let nics = &survey.node.nics;
    let count = cards + nics.len();
    let pci = move |device: usize| {
        if device < cards {
            &survey.card(device).pci
        } else {
            &nics[device - cards].pci
        }
    };
    let cell = move |a: usize, b: usize| {
        let (low, high) = (a.min(b), a.max(b));
        if high < cards {
            survey.path(a, b)
        } else if a == b {
            Path::Same
        } else if low < cards {
            Path::to_port(pci(low), &nics[high - cards])
        } else {
            Path::over_pcie(pci(a), pci(b))
        }
    };
    let ports = nics.iter().map(ToString::to_string);
    Matrix {
        devices: survey.addresses.iter().cloned().chain(ports).collect(),
        paths: LazyList((0..count).map(move |a| LazyList((0..count).map(move |b| cell(a, b))))),
    }
}

//! `topo` for people.

use std::collections::{BTreeSet, HashSet};
use std::mem::discriminant;

use gpu_affinity_core::node::{Gpu, Pci, Vendor};
use gpu_affinity_core::sys::cpuset::ranges;

use super::page::{Cell, Page, Style, wrap};
use super::paths::Path;
use super::survey::{self, Crossing, Survey};

pub(super) fn write(survey: &Survey, page: &mut Page) {
    gpus(survey, page);
    nics(survey, page);
    numa_nodes(survey, page);
    if !survey.cards.is_empty() {
        matrix(survey, page);
    }
    if survey.cards.len() > 1 {
        page.gap();
        islands(survey, page);
        crossings(survey, page);
    }
    let notes = survey.notes();
    if !notes.is_empty() {
        page.gap();
    }
    for note in &notes {
        page.paragraph(&format!("Note: {note}"));
    }
}

fn plain(text: impl ToString) -> Cell<'static> {
    (text.to_string().into(), Style::PLAIN)
}

fn numa_list(pci: &Pci) -> String {
    if pci.numa.is_empty() {
        "unknown".into()
    } else {
        ranges(pci.numa.iter().map(|id| id.0))
    }
}

/// One row for each GPU, without the columns that none of them fills.
fn gpus(survey: &Survey, page: &mut Page) {
    type Column<'a> = (&'a str, &'a dyn Fn(usize, &Gpu) -> Option<String>);
    let number = |index| {
        survey
            .runtime_index(index)
            .map_or("?".into(), |n| n.to_string())
    };
    let runtime = |vendor| move |index, gpu: &Gpu| (gpu.vendor() == vendor).then(|| number(index));
    let numbers: [Column; 10] = [
        ("GPU", &|index, _| Some(index.to_string())),
        ("PCI address", &|_, gpu| Some(gpu.to_string())),
        ("SMI", &|index, _| {
            Some(survey.vendor_index(index).to_string())
        }),
        ("CUDA", &runtime(Vendor::Nvidia)),
        ("ROCR", &runtime(Vendor::Amd)),
        ("ZE", &runtime(Vendor::Intel)),
        ("KFD", &|_, gpu| {
            survey::kfd_node(gpu).map(|node| node.to_string())
        }),
        ("Device file", &|_, gpu| gpu.device_file()),
        ("NUMA", &|_, gpu| Some(numa_list(&gpu.pci))),
        ("NIC", &|index, _| {
            Some(survey.ports_of(index).join(",")).filter(|ports| !ports.is_empty())
        }),
    ];
    let names: [Column; 2] = [
        ("Model", &|_, gpu| survey::model(gpu)),
        ("UUID", &|_, gpu| gpu.uuid()),
    ];
    let gpus = || survey.node.gpus.iter().enumerate();
    let filled = |(_, value): &&Column| gpus().any(|(index, gpu)| value(index, gpu).is_some());
    for columns in [&numbers[1..], &names[..]] {
        let columns: Vec<&Column> = numbers[..1].iter().chain(columns).filter(filled).collect();
        let row = |(index, gpu)| {
            let cell = |it: &&Column| plain(it.1(index, gpu).unwrap_or("-".into()));
            columns.iter().map(cell).collect()
        };
        let head: Vec<String> = columns.iter().map(|(title, _)| title.to_string()).collect();
        page.table(&head, &gpus().map(row).collect::<Vec<_>>());
    }
}

fn nics(survey: &Survey, page: &mut Page) {
    let rows = survey.node.nics.iter().map(|nic| {
        let state = survey.state(nic);
        let style = if state == "active" {
            Style::PLAIN
        } else {
            Style::YELLOW
        };
        vec![
            plain(nic),
            plain(nic.pci.address),
            plain(nic.fabric),
            (state.into(), style),
            plain(numa_list(&nic.pci)),
        ]
    });
    page.table(
        &["NIC", "PCI address", "Network", "State", "NUMA"].map(String::from),
        &rows.collect::<Vec<_>>(),
    );
    for (number, ports) in survey.left_out().iter().enumerate() {
        if number == 0 {
            page.gap();
        }
        page.paragraph(&format!("Left out: {ports}"));
    }
}

fn numa_nodes(survey: &Survey, page: &mut Page) {
    const OTHER_COLUMNS: usize = "NUMA  Socket  Cores  Memory  ".len();
    let node = survey.node;
    let mut rows = Vec::new();
    for numa in node.numa.iter().filter(|numa| !numa.cpus.is_empty()) {
        let cores = Vec::from_iter(node.cores_on(numa.id));
        let sockets: BTreeSet<u32> = cores.iter().map(|core| core.socket).collect();
        let memory = if numa.has_memory { "yes" } else { "none" };
        let mut start = vec![
            plain(numa.id),
            plain(ranges(sockets)),
            plain(cores.len()),
            plain(memory),
        ];
        // Firmware that alternates the sockets makes a list several lines long.
        for line in wrap(&numa.cpus.to_string(), page.width - OTHER_COLUMNS) {
            start.push(plain(line));
            rows.push(std::mem::replace(&mut start, vec![plain(""); 4]));
        }
    }
    page.table(
        &["NUMA", "Socket", "Cores", "Memory", "CPUs"].map(String::from),
        &rows,
    );
    let without = node.numa.iter().filter(|numa| numa.cpus.is_empty());
    let without = ranges(without.map(|numa| numa.id.0));
    if !without.is_empty() {
        page.paragraph(&format!("NUMA nodes without CPUs: {without}"));
    }
}

/// A column for each card; a row for each card, then for each port.
fn matrix(survey: &Survey, page: &mut Page) {
    let cards = survey.cards.len();
    let nics = &survey.node.nics;
    let labels = (0..cards).map(|card| format!("GPU{}", ranges(survey.gpus_of(&[card]))));
    let head: Vec<String> = [String::new()].into_iter().chain(labels).collect();
    let ports: Vec<String> = nics.iter().map(ToString::to_string).collect();
    let path = |row: usize, card| {
        if row < cards {
            survey.path(row, card)
        } else {
            Path::to_port(&survey.card(card).pci, &nics[row - cards])
        }
    };
    let row = |row| (0..cards).map(|card| path(row, card)).collect();
    let paths: Vec<Vec<Path>> = (0..cards + nics.len()).map(row).collect();
    let names: Vec<&String> = head[1..].iter().chain(&ports).collect();
    page.grid(&head, names.len(), |row, column| {
        if column == 0 {
            return (names[row].into(), Style::BOLD);
        }
        let path = paths[row][column - 1];
        (path.label(), style(path))
    });

    let kinds = HashSet::<_>::from_iter(paths.iter().flatten().map(discriminant));
    let used = move |kind: &Path| kinds.contains(&discriminant(kind));
    let kinds = [
        Path::Nv(None),
        Path::Xgmi,
        Path::Pix,
        Path::Pxb,
        Path::Phb,
        Path::Node,
        Path::Sys,
        Path::Unknown,
    ];
    for (number, kind) in kinds.into_iter().filter(used).enumerate() {
        if number == 0 {
            page.gap();
        }
        page.paragraph(&format!("{:4}  {}", kind.label(), kind.meaning()));
    }
}

fn style(path: Path) -> Style {
    match path {
        Path::Nv(_) | Path::Xgmi => Style::CYAN,
        Path::Pix | Path::Pxb => Style::GREEN,
        Path::Phb | Path::Node => Style::YELLOW,
        Path::Same | Path::Sys => Style::FAINT,
        Path::Unknown => Style::PLAIN,
    }
}

fn named(survey: &Survey, cards: &[usize]) -> String {
    let gpus = survey.gpus_of(cards);
    format!(
        "GPU{} {}",
        if gpus.len() == 1 { "" } else { "s" },
        ranges(gpus)
    )
}

fn islands(survey: &Survey, page: &mut Page) {
    for island in survey.islands() {
        let partly = if island.complete {
            ""
        } else {
            " (not every pair directly)"
        };
        page.paragraph(&format!(
            "{} island: {}{partly}",
            island.link,
            named(survey, &island.cards)
        ));
    }
}

/// Lists the pairs whose traffic crosses the host. Cards that have the same higher-numbered partners are listed
/// together: `GPUs 0-3 with 4-7`.
fn crossings(survey: &Survey, page: &mut Page) {
    let count = survey.cards.len();
    let mut any = false;
    for (wanted, title) in [
        (Crossing::Certain, "Crosses the host"),
        (Crossing::Possible, "May cross the host"),
    ] {
        let mut groups: Vec<(Vec<usize>, Vec<usize>)> = Vec::new();
        for card in 0..count {
            let partners: Vec<usize> = (card + 1..count)
                .filter(|&other| survey.crossing(card, other) == Some(wanted))
                .collect();
            match groups.iter_mut().find(|(_, theirs)| *theirs == partners) {
                Some((cards, _)) => cards.push(card),
                None if partners.is_empty() => {}
                None => groups.push((vec![card], partners)),
            }
        }
        let pairs: usize = groups
            .iter()
            .map(|(cards, partners)| cards.len() * partners.len())
            .sum();
        let items = groups.iter().map(|(cards, partners)| {
            format!(
                "{} with {}",
                named(survey, cards),
                ranges(survey.gpus_of(partners))
            )
        });
        if pairs == 0 {
            continue;
        }
        if pairs == count * (count - 1) / 2 {
            page.paragraph(&format!("{title}: every pair of GPUs"));
        } else {
            let items: Vec<String> = items.collect();
            page.paragraph(&format!("{title}: {}", items.join("; ")));
        }
        any = true;
    }
    if !any {
        page.paragraph("Crosses the host: no pair of GPUs");
    }
}

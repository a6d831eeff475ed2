//! The pairs, for a person.

use std::collections::BTreeMap;

use gpu_affinity_core::place::report::table;
use gpu_affinity_core::sys::counted;

use super::child::Access;
use super::judge::{Pair, PairStatus};

pub fn report(pairs: &[Pair], mib: u16) -> String {
    if pairs.is_empty() {
        return "The runtime lists one GPU, so there is no pair to try.\n".into();
    }
    let mut text = format!(
        "GB/s of {mib} MiB copies from the row's GPU to the column's, beside the path that topo predicts\n"
    );
    for (access, title) in [
        (Access::Write, "Written by the row's GPU:\n"),
        (Access::Read, "Read by the column's GPU:\n"),
    ] {
        let runtimes = pairs.chunk_by(|a, b| a.runtime == b.runtime);
        text += title;
        text.extend(runtimes.map(|pairs| matrix(pairs, access)));
    }
    for pair in pairs.iter().filter(|pair| pair.finding != PairStatus::Ok) {
        let [a, b] = &pair.gpus;
        text += &format!("{}: {a} and {b}: {}.\n", pair.finding, pair.message);
    }
    let healthy = pairs
        .iter()
        .filter(|it| it.finding == PairStatus::Ok)
        .count();
    text + &format!(
        "{healthy} of {} copied intact both ways, at their usual speed.\n",
        counted(pairs.len(), "pair")
    )
}

fn matrix(pairs: &[Pair], access: Access) -> String {
    let mut names = BTreeMap::new();
    let mut cells = BTreeMap::new();
    for pair in pairs {
        for (way, copy) in pair.copied(access).iter().enumerate() {
            let (from, to) = (pair.devices[way], pair.devices[1 - way]);
            let result = match copy {
                Some(copy) if copy.wrong_bytes > 0 => PairStatus::Corrupt.to_string(),
                Some(copy) => format!("{:.1}", copy.gb_per_s),
                None if pair.peer_access.is_some_and(|it| it != [true; 2]) => "-".into(),
                None => pair.finding.to_string(),
            };
            names.insert(from, &pair.gpus[way]);
            cells.insert((from, to), format!("{result} {}", pair.path.label()));
        }
    }
    let row = |(&from, name): (&usize, &&String)| {
        let cell = |&to: &usize| cells.get(&(from, to)).cloned().unwrap_or("X".into());
        let start = [from.to_string(), name.to_string()];
        Vec::from_iter(start.into_iter().chain(names.keys().map(cell)))
    };
    let numbers: String = names.keys().map(|it| format!(" {it}")).collect();
    table(&format!("DEVICE GPU{numbers}"), names.iter().map(row)) + "\n"
}

//! `bench --peers`: copies between each pair of GPUs, each pair in a child of its own.

mod cards;
mod child;
mod judge;
mod mask;
mod text;

use std::time::{Duration, Instant};

use gpu_affinity_core::config::{Action, HealthCheck};
use gpu_affinity_core::health;
use gpu_affinity_core::node::PeersAnswer;
use gpu_affinity_core::sys::child::{Child, answer, answer_in_time};
use gpu_affinity_core::sys::printable;
use gpu_affinity_services::nvml;
use indicatif::ProgressBar;
use itertools::Itertools;
use serde_json::json;

use super::devices::Bench;
use super::runtime::Api;
use crate::commands::check;
use crate::commands::topo::paths::Path;
use crate::input::links::{self, Links};
use crate::input::process::own_env;
use crate::outcome::{Failure, print, print_stderr};
use cards::Card;
use child::{Access, Event, Request};
use judge::{Pair, PairStatus};

/// After this many pairs have hung, no further pair is tried. Each hang costs the whole timeout, and the rest would
/// hang too.
const MOST_HANGS: usize = 3;
/// How long a killed child may take to let go of its GPUs.
const KILL_LIMIT: Duration = Duration::from_secs(3);

pub fn run(bench: &Bench, mib: u16, force: bool, json: bool) -> Result<(), Failure> {
    let runtimes = bench.runtimes()?;
    let nvml = ask_nvml(bench);
    let mut pairs = untried_pairs(bench, &runtimes, nvml.as_ref())?;
    if !force && !pairs.is_empty() {
        refuse_if_unsafe(bench, nvml)?;
    }
    for of_runtime in pairs.chunk_by_mut(|a, b| a.runtime == b.runtime) {
        ask_for_offers(bench, of_runtime);
    }
    let bar = ProgressBar::new(pairs.len() as u64);
    for index in 0..pairs.len() {
        let (earlier, [pair, ..]) = pairs.split_at_mut(index) else {
            break;
        };
        let holds_one =
            |it: &Pair| it.stuck_pid.is_some() && it.gpus.iter().any(|gpu| pair.gpus.contains(gpu));
        let hangs = earlier
            .iter()
            .filter(|it| it.finding == PairStatus::Hang)
            .count();
        if !pair.peer_access.is_some_and(|it| it.contains(&true)) {
            // Neither GPU may reach the other, so there is nothing to copy.
        } else if earlier.iter().any(holds_one) {
            pair.note(
                PairStatus::NotTried,
                "a stuck process holds one of them".into(),
            );
        } else if hangs >= MOST_HANGS {
            pair.note(
                PairStatus::NotTried,
                format!("{MOST_HANGS} pairs have hung already"),
            );
        } else if let Err(error) = try_pair(bench, pair, usize::from(mib) << 20) {
            pair.note(PairStatus::Error, format!("cannot start a child: {error}"));
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    judge::judge(&mut pairs);
    if json {
        let document = json!({"format": 1, "copy_mib": mib, "pairs": pairs});
        print(&format!("{document}\n"))?;
    } else {
        print(&text::report(&pairs, mib))?;
    }
    if pairs.iter().any(|pair| pair.fault) {
        Err(Failure::refused(""))
    } else if pairs.iter().any(|pair| pair.finding == PairStatus::Error) {
        Err(Failure::input(""))
    } else {
        Ok(())
    }
}

/// Asks NVML about the links. They can go down while a node runs, so the prolog's cached answer is not used.
fn ask_nvml(bench: &Bench) -> Option<PeersAnswer> {
    if links::nvidia_pairs(&bench.node).is_empty() {
        return None;
    }
    let answer = nvml::peers::ask(bench.source.files().ok()?, bench.limit);
    if let Err(why) = &answer {
        print_stderr(&format!("the NVLinks were not counted: {why}"));
    }
    Some(answer)
}

/// Fails if the prolog's checks refuse this node, or cannot judge it. The site's `action` is ignored, since a copy
/// is as risky where the prolog only reports.
fn refuse_if_unsafe(bench: &Bench, nvml: Option<PeersAnswer>) -> Result<(), Failure> {
    let mut site = bench.source.prolog_site()?;
    site.prolog.action = Action::Refuse;
    let mut evidence = check::evidence_in_files(bench.source, &site)?;
    evidence.nvidia_peers = nvml;
    let report = health::judge(&evidence, &site.prolog);
    let unknown = report
        .findings
        .iter()
        .find(|it| it.check == HealthCheck::IommuUnknown);
    let why = match (report.refusal(), unknown) {
        (Some(reason), _) => format!("refuses this node: {reason}"),
        (None, Some(unknown)) => format!("cannot judge this node: {}", unknown.message),
        (None, None) => return Ok(()),
    };
    Err(Failure::refused(format!(
        "nothing was copied, since `gpu-affinity check` {why}\n\
         A copy may hang a GPU until the next reboot. To try all the same, drain the node and add --force."
    )))
}

fn untried_pairs(
    bench: &Bench,
    runtimes: &[(Api, Vec<String>)],
    nvml: Option<&PeersAnswer>,
) -> Result<Vec<Pair>, Failure> {
    let node = &bench.node;
    let peers = nvml.and_then(|it| it.as_ref().ok());
    let links = match (nvml, bench.source.files()) {
        (Some(_), Ok(files)) => {
            let counts = peers.map_or(Vec::new(), |peers| links::counts(node, peers));
            Links::new(node.has_nvswitch(files), Ok(counts))
        }
        _ => bench.source.links(node)?,
    };
    let path = |a: &Card, b: &Card| match (&a.gpu, &b.gpu) {
        (Some(a), Some(b)) => Path::between(&a.pci, &b.pci, links.between(a, b)),
        _ => Path::Unknown,
    };
    let mut pairs = Vec::new();
    for (runtime, listed) in runtimes {
        let cards = cards::of(bench, *runtime, listed, peers);
        for (a, b) in cards.iter().tuple_combinations() {
            pairs.push(Pair::new(*runtime, [a.clone(), b.clone()], path(a, b)));
        }
    }
    Ok(pairs)
}

/// Asks one runtime about all its pairs in one child, since each start of a runtime takes seconds.
fn ask_for_offers(bench: &Bench, pairs: &mut [Pair]) {
    let api = pairs[0].runtime;
    let numbers = Vec::from_iter(pairs.iter().map(|it| it.devices));
    let ask = || child::offers(api, &bench.usual_changes(api), &numbers);
    let offers =
        answer_in_time(bench.limit, ask).map_err(|why| format!("the runtime failed: {why}"));
    for (index, pair) in pairs.iter_mut().enumerate() {
        match &offers {
            Ok(Ok(offers)) => pair.peer_access = Some(offers[index]),
            Ok(Err(why)) | Err(why) => pair.note(PairStatus::Error, printable(why)),
        }
    }
}

fn try_pair(bench: &Bench, pair: &mut Pair, bytes: usize) -> std::io::Result<()> {
    let mut changes = bench.usual_changes(pair.runtime);
    changes.extend(mask::only(pair.runtime, &own_env(), pair.devices));
    let request = Request {
        api: pair.runtime,
        changes,
        addresses: pair.cards.each_ref().map(|card| card.address.clone()),
        offered: pair.peer_access.unwrap_or_default(),
        bytes,
    };
    let work = || answer(&Event::Done(child::run(&request).err()));
    let mut child = Child::fork(&[], work)?;
    let mut last_heard = Instant::now();
    while last_heard.elapsed() < bench.limit {
        let has_ended = child.wait(Duration::from_millis(50)).is_ok();
        for event in child.answers() {
            last_heard = Instant::now();
            match event {
                Event::Copied(Access::Write, sender, copied) => pair.copies[sender] = Some(copied),
                Event::Copied(Access::Read, sender, copied) => pair.reads[sender] = Some(copied),
                Event::Progress => {}
                Event::Done(error) => {
                    if let Some(why) = error {
                        pair.note(PairStatus::Error, printable(&why));
                    }
                    child.kill(KILL_LIMIT);
                    return Ok(());
                }
            }
        }
        if has_ended {
            pair.note(PairStatus::Error, "the runtime crashed".into());
            return Ok(());
        }
    }
    let mut message = format!("the runtime gave no answer for {} s", bench.limit.as_secs());
    if !child.kill(KILL_LIMIT) {
        pair.stuck_pid = Some(child.pid());
        message += &format!(
            "; process {} cannot be killed, so the node may need a reboot",
            child.pid()
        );
    }
    pair.note(PairStatus::Hang, message);
    Ok(())
}

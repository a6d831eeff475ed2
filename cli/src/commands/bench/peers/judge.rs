//! Finds what is wrong with a pair of GPUs, from its own result and those of similar pairs.

use serde::Serialize;

use super::cards::Card;
use super::child::{Access, Copied};
use crate::commands::bench::runtime::Api;
use crate::commands::topo::paths::Path;

/// A pair is slow if its bandwidth is below this share of what is usual for similar pairs. That catches a link that
/// has lost half its lanes.
const SLOW: f64 = 0.6;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PairStatus {
    #[default]
    Ok,
    NoPeerAccess,
    Slow,
    LinksDown,
    Corrupt,
    Hang,
    Error,
    NotTried,
}

/// One pair of GPUs. The arrays of results have the direction from the first GPU to the second, and then the
/// reverse.
#[derive(Debug, Serialize)]
pub struct Pair {
    pub runtime: Api,
    pub devices: [usize; 2],
    pub gpus: [String; 2],
    /// What `topo` predicts.
    pub path: Path,
    pub peer_access: Option<[bool; 2]>,
    /// The copies that the sender made.
    pub copies: [Option<Copied>; 2],
    /// The copies that the receiver made.
    pub reads: [Option<Copied>; 2],
    pub finding: PairStatus,
    /// Whether the finding means that the node is faulty.
    pub fault: bool,
    pub message: String,
    /// The child's pid, if the child hung and cannot be killed.
    pub stuck_pid: Option<i32>,
    #[serde(skip)]
    pub cards: [Card; 2],
}

impl Pair {
    pub fn new(runtime: Api, cards: [Card; 2], path: Path) -> Self {
        Self {
            runtime,
            devices: cards.each_ref().map(|card| card.device),
            gpus: cards.each_ref().map(|card| card.name.clone()),
            path,
            peer_access: None,
            copies: [None; 2],
            reads: [None; 2],
            finding: PairStatus::Ok,
            fault: false,
            message: String::new(),
            stuck_pid: None,
            cards,
        }
    }

    pub fn note(&mut self, finding: PairStatus, message: String) {
        use PairStatus::{Corrupt, Hang, LinksDown, Slow};
        self.fault = [Slow, LinksDown, Corrupt, Hang].contains(&finding);
        self.finding = finding;
        self.message = message;
    }

    pub fn copied(&self, access: Access) -> [Option<Copied>; 2] {
        match access {
            Access::Write => self.copies,
            Access::Read => self.reads,
        }
    }

    fn rates(&self, access: Access) -> impl Iterator<Item = f64> {
        let copies = self.copied(access).into_iter().flatten();
        copies.map(|it| it.gb_per_s)
    }

    fn slowest(&self, access: Access) -> Option<f64> {
        self.rates(access).min_by(f64::total_cmp)
    }

    fn models(&self) -> [&Option<String>; 2] {
        let mut models = self.cards.each_ref().map(|card| &card.model);
        models.sort_unstable();
        models
    }

    /// Whether `other` is a different pair with the same runtime, models and path, and so should be as fast.
    fn is_like(&self, other: &Self) -> bool {
        let has_like_path = match (self.path, other.path) {
            // NVML may give no count of links for a faulty GPU, and for that GPU alone.
            (Path::Nv(None), Path::Nv(_)) | (Path::Nv(_), Path::Nv(None)) => true,
            (own, others) => own == others,
        };
        has_like_path
            && self.runtime == other.runtime
            && self.models() == other.models()
            && self.devices != other.devices
    }
}

/// Gives a finding to each pair that got none while it was copied. Corrupt data overrides any finding but a hang.
pub fn judge(pairs: &mut [Pair]) {
    for index in 0..pairs.len() {
        let pair = &pairs[index];
        let alike = Vec::from_iter(pairs.iter().filter(|other| pair.is_like(other)));
        if pair.finding != PairStatus::Hang
            && let Some(message) = corruption(pair)
        {
            pairs[index].note(PairStatus::Corrupt, message);
        } else if pair.finding != PairStatus::Ok {
            // It keeps the finding that it has.
        } else if let Some(message) = links_down(pair, pairs) {
            pairs[index].note(PairStatus::LinksDown, message);
        } else if pair.peer_access != Some([true; 2]) {
            let (message, is_fault) = lack_of_access(pair, &alike);
            pairs[index].note(PairStatus::NoPeerAccess, message);
            pairs[index].fault = is_fault;
        } else if let Some(message) = slowness(pair, &alike) {
            pairs[index].note(PairStatus::Slow, message);
        }
    }
}

fn corruption(pair: &Pair) -> Option<String> {
    let [written, read]: [usize; 2] = Access::BOTH.map(|access| {
        pair.copied(access)
            .iter()
            .flatten()
            .map(|it| it.wrong_bytes)
            .sum()
    });
    (written + read > 0).then(|| {
        format!("the copies ended without an error, but wrong bytes arrived: {written} in writes and {read} in reads")
    })
}

/// Finds a GPU with fewer NVLinks than others of its model. `slowness` would miss it: its pairs have a different
/// path from the rest, so their speeds are compared only with each other.
fn links_down(pair: &Pair, all: &[Pair]) -> Option<String> {
    pair.cards.iter().find_map(|card| {
        let cards = all.iter().flat_map(|pair| &pair.cards);
        let of_its_model = cards.filter(|other| other.model == card.model);
        let best = of_its_model.filter_map(|other| other.switch_links).max()?;
        let name = &card.name;
        let own = card.switch_links?;
        (own < best).then(|| {
            format!(
                "{name} has {own} active NVLinks to the NVSwitches, where other GPUs have {best}"
            )
        })
    })
}

/// The message for a pair without peer access in both directions, and whether that is a fault.
fn lack_of_access(pair: &Pair, alike: &[&Pair]) -> (String, bool) {
    const NONE: &str = "the runtime offers no peer access";
    let path = pair.path.label();
    let [a, b] = pair.models();
    if a == b && matches!(pair.path, Path::Nv(_) | Path::Xgmi) {
        (format!("{NONE}, although the path is {path}"), true)
    } else if alike.iter().any(|it| it.peer_access == Some([true; 2])) {
        (
            format!("{NONE}, although it does for other {path} pairs"),
            true,
        )
    } else {
        (
            format!("{NONE}, so their data goes through the host"),
            false,
        )
    }
}

/// The message for a slow pair. Reads are compared only with reads, since over PCIe they are often slower than
/// writes.
fn slowness(pair: &Pair, alike: &[&Pair]) -> Option<String> {
    Access::BOTH.into_iter().find_map(|access| {
        let own = pair.slowest(access)?;
        let usual = usual(pair, alike, access)?;
        let path = pair.path.label();
        (own < SLOW * usual).then(|| {
            format!("{own:.1} GB/s, where {usual:.1} is usual for {access}s of a {path} pair here")
        })
    })
}

/// The bandwidth to expect of a pair: the median of the similar pairs. If there are none, the pair's own
/// faster direction.
///
/// xGMI joins some pairs of a hive by one link and others by four, and `topo` does not count them. So
/// for an xGMI pair it is the lower quartile, and not the median.
fn usual(pair: &Pair, alike: &[&Pair], access: Access) -> Option<f64> {
    let mut rates = Vec::from_iter(alike.iter().filter_map(|it| it.slowest(access)));
    rates.sort_by(f64::total_cmp);
    let position = if pair.path == Path::Xgmi {
        rates.len() / 4
    } else {
        rates.len() / 2
    };
    let own = pair.rates(access).max_by(f64::total_cmp);
    rates.get(position).copied().or(own)
}

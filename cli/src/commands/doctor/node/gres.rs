//! A node's GPUs as slurm.conf and gres.conf state them.

use std::collections::BTreeSet;

use gpu_affinity_core::slurm::ConfLine;
use gpu_affinity_core::sys::limits;

use super::Host;
use crate::commands::doctor::cluster::{ConfRecord, field, head, setting};
use crate::commands::doctor::hostlist;
use crate::commands::doctor::release::{self, Release};

/// The word of `Flags=` that has Slurm write UUIDs in place of numbers.
pub const UUID_FLAG: &str = "env_uuid";

/// One item of a node's `Gres=`, such as `gpu:a100:4`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Declared<'a> {
    pub kind: Option<&'a str>,
    pub count: usize,
}

/// The GPUs of a node's `Gres=`, in its order.
pub fn declared<'a>(record: &ConfRecord<'a>) -> Vec<Declared<'a>> {
    let item = |text: &'a str| {
        // A socket list may follow, as `scontrol show node` prints it.
        let mut parts: Vec<&str> = text.split('(').next()?.split(':').collect();
        let count = parts.last()?.parse::<usize>().ok();
        if count.is_some() {
            parts.pop();
        }
        parts.retain(|&part| part != "no_consume");
        (parts.first() == Some(&"gpu")).then(|| Declared {
            kind: parts.get(1).copied(),
            count: count.unwrap_or(1).min(limits::GPUS + 1),
        })
    };
    let items = record.get("Gres").unwrap_or("").split(',');
    let counted = items.filter_map(item).filter(|it| it.count > 0);
    counted.take(limits::GPUS).collect()
}

/// A value of `AutoDetect=`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detection<'a> {
    Off,
    /// One of Slurm's words, in lower case.
    By(&'static str),
    /// A word that this release does not know, and passes over.
    Unknown(&'a str),
}

impl<'a> Detection<'a> {
    /// Slurm looks for each of its words anywhere in the value, in this order.
    pub fn words(release: Release) -> impl Iterator<Item = &'static str> {
        let words = ["full", "nvml", "rsmi", "oneapi", "nrt", "nvidia"].into_iter();
        words.filter(move |&word| match word {
            "full" => release >= release::DETECTS_FULL,
            "nvidia" => release >= release::DETECTS_NVIDIA,
            _ => true,
        })
    }

    fn parse(value: &'a str, release: Release) -> Self {
        let lower = value.to_lowercase();
        match Self::words(release).find(|word| lower.contains(word)) {
            Some(word) => Self::By(word),
            None if lower == "off" => Self::Off,
            None => Self::Unknown(value),
        }
    }
}

/// One GPU that a line of gres.conf lists.
#[derive(Debug, Clone)]
pub struct Listed<'a> {
    /// Its device files: one from `File=`, several from `MultipleFiles=`, or none.
    pub files: Vec<String>,
    pub kind: Option<&'a str>,
    pub cores: Option<&'a str>,
    pub links: Option<&'a str>,
}

/// This node's part of gres.conf.
#[derive(Debug, Clone)]
pub struct Gres<'a> {
    pub detection: Detection<'a>,
    /// The lines that apply to the node, in the order that slurmd takes them.
    pub lines: Vec<&'a ConfLine>,
    pub listed: Vec<Listed<'a>>,
}

pub fn is_gpu_line(line: &ConfLine) -> bool {
    field(line, "Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu"))
}

/// Whether a line lists a node's GPUs, or says how to detect them.
pub fn is_about_gpus(line: &ConfLine) -> bool {
    is_gpu_line(line) || (head(line, "NodeName").is_some() && field(line, "Name").is_none())
}

pub fn cores_field(line: &ConfLine) -> Option<&str> {
    field(line, "Cores").or(field(line, "CPUs"))
}

fn file_field(line: &ConfLine) -> Option<&str> {
    field(line, "File").or(field(line, "Files"))
}

impl<'a> Gres<'a> {
    pub fn of(host: &Host<'a>) -> Self {
        let (file, name) = (&host.cluster.gres, &host.cluster.name);
        let names_host = |line: &&ConfLine| {
            head(line, "NodeName").is_some_and(|it| hostlist::contains(it, name))
        };
        let own = file.iter().filter(names_host);
        // A node's own `AutoDetect=` overrides the global one, wherever it is in the file, if Slurm knows its
        // value.
        let words = own.clone().filter_map(|line| field(line, "AutoDetect"));
        let words = words.chain(setting(file, "AutoDetect").map(|(_, word)| word));
        let detection = (words.map(|word| Detection::parse(word, host.release)))
            .min_by_key(|it| matches!(it, Detection::Unknown(_)));
        let global = file.iter().filter(|line| head(line, "Name").is_some());
        let lines: Vec<&ConfLine> = global.chain(own).collect();
        let gpu_lines = lines.iter().copied().filter(|line| is_gpu_line(line));
        Self {
            detection: detection.unwrap_or(Detection::Off),
            listed: gpu_lines.flat_map(listed).take(limits::GPUS + 1).collect(),
            lines,
        }
    }

    pub fn gpu_lines(&self) -> impl Iterator<Item = &'a ConfLine> {
        self.lines.iter().copied().filter(|line| is_gpu_line(line))
    }

    /// A copy in which no GPU has `Cores=`.
    pub fn without_cores(&self) -> Self {
        let mut gres = self.clone();
        for listed in &mut gres.listed {
            listed.cores = None;
        }
        gres
    }

    /// A copy without the lines of other resources.
    pub fn only_gpus(&self) -> Self {
        let mut gres = self.clone();
        gres.lines.retain(|line| is_about_gpus(line));
        gres
    }

    /// The first line at which slurmd gives up, and why.
    pub fn fatal_line(&self, release: Release) -> Option<(&'a ConfLine, String)> {
        let mut words = self.lines.iter().filter_map(|&line| {
            head(line, "NodeName")?;
            Some((line, Detection::parse(field(line, "AutoDetect")?, release)))
        });
        if let Some((_, first)) = words.find(|(_, it)| !matches!(it, Detection::Unknown(_)))
            && let Some((line, _)) = words.find(|(_, other)| *other != first)
        {
            return Some((line, "the node has another AutoDetect= already".into()));
        }
        let first = self.gpu_lines().next()?;
        let mut earlier = None;
        self.gpu_lines().enumerate().find_map(|(position, line)| {
            let clash = flags_clash(line, &mut earlier, release);
            Some((line, mistake(line, first, position, clash)?))
        })
    }

    /// Whether a line asks Slurm to name GPUs by UUID, and this release knows how.
    pub fn asks_for_uuids(&self, release: Release) -> bool {
        let asks = |line| flags(line).is_some_and(|words| words.contains(UUID_FLAG));
        release >= release::UUID_FLAG && self.gpu_lines().any(asks)
    }

    /// The lines of other resources, such as NICs, whose `Cores=` slurmctld checks as it does a GPU's.
    pub fn other_lines(&self, record: &ConfRecord) -> Vec<&'a ConfLine> {
        let items = record.get("Gres").unwrap_or("").split(',');
        let names: Vec<&str> = items.filter_map(|item| item.split(':').next()).collect();
        // Shares of a GPU take their cores from the GPU.
        let counts = |name: &str| names.contains(&name) && !["gpu", "mps", "shard"].contains(&name);
        let lines = self.lines.iter().copied();
        lines
            .filter(|line| field(line, "Name").is_some_and(counts))
            .filter(|line| file_field(line).is_some() && cores_field(line).is_some())
            .collect()
    }
}

fn listed(line: &ConfLine) -> Vec<Listed<'_>> {
    let files = match (field(line, "MultipleFiles"), file_field(line)) {
        (Some(list), _) => vec![hostlist::expand(list)],
        (None, Some(list)) => (hostlist::expand(list).into_iter())
            .map(|file| vec![file])
            .collect(),
        (None, None) => {
            let count = field(line, "Count").and_then(|it| it.parse::<usize>().ok());
            vec![Vec::new(); count.unwrap_or(1).min(limits::GPUS + 1)]
        }
    };
    let one = |files| Listed {
        files,
        kind: field(line, "Type"),
        cores: cores_field(line),
        links: field(line, "Links").or(field(line, "Link")),
    };
    files.into_iter().map(one).collect()
}

fn flags(line: &ConfLine) -> Option<BTreeSet<String>> {
    let list = field(line, "Flags")?.to_lowercase();
    Some(list.split(',').map(Into::into).collect())
}

/// Whether a GPU's `Flags=` contradict `earlier`, the flags of the earlier lines. The line's flags then replace
/// `earlier`. An empty set means Slurm's default, which is to set every vendor's variable.
fn flags_clash(line: &ConfLine, earlier: &mut Option<BTreeSet<String>>, release: Release) -> bool {
    let Some(mut words) = flags(line) else {
        earlier.get_or_insert_default();
        return false;
    };
    if release >= release::UUID_FLAG && !words.iter().any(|word| word.ends_with("_env")) {
        words.clear();
        *earlier = None;
    }
    earlier
        .replace(words.clone())
        .is_some_and(|earlier| earlier != words)
}

/// Why slurmd rejects a GPU's line, if it does. `first` is the node's first GPU line.
fn mistake(
    line: &ConfLine,
    first: &ConfLine,
    position: usize,
    flags_clash: bool,
) -> Option<String> {
    let has_file = |line| file_field(line).or(field(line, "MultipleFiles")).is_some();
    let has_type = |line| field(line, "Type").is_some();
    let gpus = listed(line);
    let count = field(line, "Count").and_then(|it| it.parse::<usize>().ok());
    let is_multiple = field(line, "MultipleFiles").is_some();
    let why = if is_multiple && (file_field(line).is_some() || gpus[0].files.len() < 2) {
        "MultipleFiles= needs several files, and no File= beside it"
    } else if has_file(line) && count.is_some_and(|count| count != gpus.len()) {
        "Count= is not the number of files"
    } else if flags_clash {
        "Flags= is not that of the node's first GPU"
    } else if has_file(line) != has_file(first) {
        "some of the node's GPUs have File= and others do not"
    } else if has_type(line) != has_type(first) {
        "some of the node's GPUs have Type= and others do not"
    } else if position > 0 && !has_file(line) && !has_type(line) {
        "a second GPU line has neither File= nor Type="
    } else {
        return None;
    };
    Some(why.into())
}

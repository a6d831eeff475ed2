//! Lines that Slurm's parser refuses, or passes over. Of slurm.conf's many keys, only those that
//! the offered lines touch are checked.

use gpu_affinity_core::slurm::{ConfLine, conf_pair, conf_pairs};
use gpu_affinity_core::sys::quoted;

use super::cluster::{Cluster, field, head};
use super::finding::{Diagnosis, DoctorCheck};
use super::release::{self, Release};

/// A file that is not a configuration at all would otherwise give a finding for every line.
const MOST_FINDINGS: usize = 5;

/// The keys that start a line of slurm.conf which may hold several `Key=value` pairs.
const RECORDS: [&str; 6] = [
    "NodeName",
    "PartitionName",
    "NodeSet",
    "DownNodes",
    "FrontendName",
    "PowerAction",
];
/// The first three keys may start a line of gres.conf. All but `NodeName` may come later in a line.
const GRES_KEYS: [&str; 13] = [
    "NodeName",
    "AutoDetect",
    "Name",
    "Type",
    "Count",
    "File",
    "Files",
    "MultipleFiles",
    "Cores",
    "CPUs",
    "Flags",
    "Link",
    "Links",
];
const NODE_COUNTS: [&str; 8] = [
    "CPUs",
    "Boards",
    "Sockets",
    "SocketsPerBoard",
    "CoresPerSocket",
    "ThreadsPerCore",
    "CoreSpecCount",
    "RestrictedCoresPerGPU",
];
const NEW_NODE_KEYS: [(&str, Release); 2] = [
    ("RestrictedCoresPerGPU", release::RESTRICTED_CORES),
    ("Parameters", release::NODE_PARAMETERS),
];

pub fn check(cluster: &Cluster, release: Release) -> Vec<Diagnosis> {
    let slurm = cluster.slurm.iter().map(|line| {
        let why = unreadable(line, &RECORDS).or_else(|| bad_node_key(line, release));
        (line, why)
    });
    let cgroup = cluster
        .cgroup
        .iter()
        .map(|line| (line, unreadable(line, &[])));
    let gres = cluster.gres.iter().map(|line| {
        let why = unreadable(line, &["Name", "NodeName"]).or_else(|| unknown_gres_key(line));
        (line, why)
    });
    let findings = slurm.chain(cgroup).chain(gres).filter_map(|(line, why)| {
        let message = format!("{}: {}", cluster.place(line), why?);
        // The daemons can read files that a user cannot.
        Some(if message.contains("Permission denied") {
            Diagnosis::unjudged(message, "run doctor as root")
        } else {
            Diagnosis::fault(
                DoctorCheck::Syntax,
                message,
                "correct that line, or Slurm's daemons will not start",
            )
        })
    });
    findings.take(MOST_FINDINGS).collect()
}

fn unreadable(line: &ConfLine, records: &[&str]) -> Option<String> {
    if let Some(why) = &line.failed_include {
        return Some(format!("{}: {why}", quoted(&line.text)));
    }
    if line.text.starts_with('\u{feff}') {
        return Some("the file starts with a byte-order mark; save it without one".into());
    }
    if line.text.contains('\0') {
        return Some("the file is UTF-16, or not text; save it as UTF-8".into());
    }
    if line.text.contains('\r') {
        return Some("the lines end with a carriage return alone; save it with line feeds".into());
    }
    if !line.text.contains('"')
        && line
            .text
            .contains(|it: char| it.is_whitespace() && !it.is_ascii())
    {
        return Some(
            "it has a no-break space, as text pasted from a web page may; type a plain one".into(),
        );
    }
    let holds_several = records.iter().any(|key| head(line, key).is_some());
    let mut rest = line.text.as_str();
    while let Some((_, _, after)) = conf_pair(rest) {
        rest = after.trim_ascii_start();
        if !holds_several {
            break;
        }
    }
    let shown = quoted(rest);
    match conf_pair(rest) {
        _ if rest.is_empty() => None,
        Some(_) => Some(format!("{shown} needs a line of its own")),
        None if rest.to_lowercase().starts_with("include ") => {
            Some("Include must stand at the very start of its line".into())
        }
        None => Some(format!("{shown} is not Key=value")),
    }
}

fn bad_node_key(line: &ConfLine, release: Release) -> Option<String> {
    head(line, "NodeName")?;
    let is_no_count = |key: &&str| field(line, key).is_some_and(|it| it.parse::<u16>().is_err());
    if let Some(key) = NODE_COUNTS.into_iter().find(is_no_count) {
        return Some(format!("{key}= must be a number below 65536"));
    }
    let mut keys = NEW_NODE_KEYS.into_iter();
    let (key, since) = keys.find(|&(key, since)| release < since && field(line, key).is_some())?;
    Some(format!("{key}= needs Slurm {since}, and this is {release}"))
}

fn unknown_gres_key(line: &ConfLine) -> Option<String> {
    let is_known = |position: usize, key: &str| {
        let keys = if position == 0 {
            &GRES_KEYS[..3]
        } else {
            &GRES_KEYS[1..]
        };
        keys.iter().any(|known| known.eq_ignore_ascii_case(key))
    };
    let mut pairs = conf_pairs(&line.text).enumerate();
    let (position, (key, _)) = pairs.find(|(position, (key, _))| !is_known(*position, key))?;
    Some(match position {
        0 => format!("a line starts with NodeName=, Name= or AutoDetect=, and not {key}="),
        _ => format!("{key}= is not a key that gres.conf takes there"),
    })
}

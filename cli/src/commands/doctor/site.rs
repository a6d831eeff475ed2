//! The site's TOML, and what it makes of the node's network ports.

use std::fs;
use std::path::Path;

use gpu_affinity_core::config::{DEFAULT_PATH, Site, Tables};
use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::sys::limits;

use super::cluster::Cluster;
use super::finding::{Diagnosis, DoctorCheck};
use super::install;

/// Reads the TOML as the plugin would, with a finding for each bad table. If the plugin could not read it, the
/// defaults are returned.
pub fn read(named: Option<&Path>) -> (Site, Vec<Diagnosis>) {
    let path = named.unwrap_or(Path::new(DEFAULT_PATH));
    let mut findings = Vec::from_iter(install::permissions(path));
    let placement = Site::load_tables(named, Tables::Placement);
    let prolog = Site::load_tables(named, Tables::Prolog);
    if let Err(error) = Site::load(named) {
        let remedy = match (&placement, &prolog) {
            (Err(_), _) => "correct it; until then the plugin places nothing",
            (_, Err(_)) => "correct it; until then the prolog cannot use its settings",
            _ => "correct it",
        };
        let is_readable = fs::metadata(path)
            .is_ok_and(|it| it.is_file() && it.len() <= limits::FILE_BYTES as u64);
        let text = if is_readable {
            fs::read_to_string(path).unwrap_or_default()
        } else {
            String::new()
        };
        let mut problems = Site::problems(&text);
        // Root refuses to load a file with unsafe permissions. That fault has a finding already, so it is not
        // repeated.
        if problems.is_empty() && findings.is_empty() {
            problems.push(error.why);
        }
        let finding = |why| {
            Diagnosis::fault(
                DoctorCheck::Toml,
                format!("{}: {why}", path.display()),
                remedy,
            )
        };
        findings.extend(problems.into_iter().map(finding));
    }
    for mistake in placement.iter().flat_map(Site::mistakes) {
        let remedy = "correct it; until then that name's jobs get the site's other words";
        findings.push(Diagnosis::fault(
            DoctorCheck::Toml,
            format!("{}: {mistake}", path.display()),
            remedy,
        ));
    }
    // Both sets of tables include [slurm], which says where scontrol is.
    let only_slurm = |site: Site| Site {
        slurm: site.slurm,
        ..Site::default()
    };
    (
        placement.or(prolog.map(only_slurm)).unwrap_or_default(),
        findings,
    )
}

/// Finds the partitions that the TOML names and slurm.conf lacks. A misspelt partition's words would silently never
/// apply.
pub fn unknown_partitions(cluster: &Cluster, site: &Site) -> Vec<Diagnosis> {
    let partitions = cluster.records("PartitionName");
    let known: Vec<&str> = partitions.iter().map(|partition| partition.name).collect();
    let unknown = site
        .partitions
        .keys()
        .filter(|name| !known.contains(&name.as_str()));
    let finding = |name| {
        let message = format!("[partitions] names {name:?}, which slurm.conf does not");
        Diagnosis::advice(
            DoctorCheck::Toml,
            message,
            format!("the partitions are: {}", known.join(", ")),
        )
    };
    unknown.map(finding).collect()
}

/// Returns advice and notes on the network ports. A port that no job is given gets advice if it was left out by a
/// guess, and a note otherwise.
pub fn ports(network: &Network, machine: &Node, site: &Site) -> (Vec<Diagnosis>, Vec<String>) {
    let advice = network.advice(machine, &site.nic).into_iter();
    let mut findings: Vec<Diagnosis> = advice
        .map(|text| {
            Diagnosis::advice(
                DoctorCheck::Nic,
                text,
                "`gpu-affinity topo` lists the ports",
            )
        })
        .collect();
    let mut notes = Vec::from_iter(network.tie(machine, &site.nic));
    for ports in network.left_out(machine, &site.nic) {
        let message = format!("no job is given {ports}");
        let remedy = "name the ports that jobs should use in allow, under [nic] in the TOML";
        if ports.reason.is_a_guess() {
            findings.push(Diagnosis::advice(DoctorCheck::Nic, message, remedy));
        } else {
            notes.push(message);
        }
    }
    (findings, notes)
}

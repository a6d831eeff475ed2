//! What slows a node's GPUs down, and breaks nothing.

use itertools::Itertools;

use super::finding::{NodeRepair, some_of};
use super::{Evidence, HealthFinding, PcieLink};
use crate::config::{HealthCheck, Level};

pub(super) fn findings(evidence: &Evidence) -> Vec<HealthFinding> {
    let links = evidence.links.iter();
    let narrow = links.filter(|link| link.lanes < link.possible);
    let (idle, awake): (Vec<_>, Vec<_>) = narrow.partition(|link| link.is_at_lowest_speed);
    let findings = [
        narrow_links(&awake),
        narrow_idle_links(&idle),
        down_ports(evidence),
        balancing(evidence),
    ];
    findings.into_iter().flatten().collect()
}

/// An idle GPU lowers its link's speed, and may give up lanes too.
fn narrow_idle_links(narrow: &[&PcieLink]) -> Option<HealthFinding> {
    let mut finding = narrow_links(narrow)?;
    finding.message += " But it is also at its lowest speed, so it may only be saving power.";
    finding.remedy = format!(
        "First check again while the GPU is busy. {}",
        finding.remedy
    );
    finding.highest_level = Level::Note;
    Some(finding)
}

fn narrow_links(narrow: &[&PcieLink]) -> Option<HealthFinding> {
    let first = narrow.first()?;
    let describe = |link: &&PcieLink| {
        let PcieLink {
            lanes,
            possible,
            ends: [upper, lower],
            ..
        } = link;
        format!("x{lanes} of x{possible} between {upper} and {lower}")
    };
    let devices = narrow.iter().flat_map(|link| link.devices.iter().copied());
    let message = format!(
        "A PCIe link has fewer lanes than both its ends can use: {}. That slows every transfer of {}.",
        some_of(narrow.iter().map(describe)),
        some_of(devices.clone()),
    );
    let remedy = format!(
        "Unless the slot is wired so, reseat the card, its riser or its cable. To see the link, as root:\n    \
         lspci -vv -s {} | grep -E 'LnkCap|LnkSta'",
        first.ends[1]
    );
    let remedy = NodeRepair::new("reseat the card", remedy);
    Some(HealthFinding::new(
        HealthCheck::PcieWidth,
        devices,
        message,
        remedy,
    ))
}

fn down_ports(evidence: &Evidence) -> Option<HealthFinding> {
    let ports = &evidence.down_ports;
    if ports.is_empty() {
        return None;
    }
    let names = some_of(ports.iter().map(|port| &port.name).unique());
    let message = format!(
        "The nearest network port of {} is down: {names}. Jobs are given a farther one.",
        some_of(ports.iter().map(|port| port.gpu).unique()),
    );
    let remedy = NodeRepair::new(
        format!("bring {names} up"),
        "Check the port's cable and its switch. If it is not meant to be used, add it to deny under [nic] in the TOML.",
    );
    let devices = ports.iter().flat_map(|port| [port.gpu, port.adapter]);
    Some(HealthFinding::new(
        HealthCheck::NicDown,
        devices,
        message,
        remedy,
    ))
}

fn balancing(evidence: &Evidence) -> Option<HealthFinding> {
    let guide = evidence.balancing_against?;
    let message =
        format!("Automatic NUMA balancing is on, and {guide} advises against it for these GPUs.");
    let remedy = NodeRepair::new(
        "turn NUMA balancing off",
        "Turn it off, now and at each boot. As root:\n    \
         echo kernel.numa_balancing=0 > /etc/sysctl.d/90-numa-balancing.conf && sysctl --system",
    );
    let gpus = evidence.gpus.iter().map(|gpu| gpu.pci.address);
    Some(HealthFinding::new(
        HealthCheck::NumaBalancing,
        gpus,
        message,
        remedy,
    ))
}

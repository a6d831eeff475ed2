//! ACS redirect on the switch ports that peer traffic crosses.

use std::collections::BTreeMap;

use super::finding::{NodeRepair, some_of};
use super::{Evidence, HealthFinding};
use crate::config::HealthCheck;
use crate::node::Acs;
use crate::node::{Pci, PciAddress};

/// The switch ports at which traffic between a GPU and a peer (a GPU or a NIC) turns or climbs,
/// each with one such pair. Traffic that reaches a root port goes to the CPU whatever ACS says.
pub fn peer_ports(evidence: &Evidence) -> BTreeMap<PciAddress, (PciAddress, PciAddress)> {
    let mut ports = BTreeMap::new();
    for (position, gpu) in evidence.gpus.iter().enumerate() {
        let later = evidence.gpus[position + 1..].iter();
        let gpus = later.filter(|peer| peer.family == gpu.family);
        let nics = evidence.nics.iter().map(|nic| &nic.pci);
        let peers = gpus.map(|peer| &peer.pci).chain(nics);
        for peer in peers.filter(|peer| gpu.pci.shares_switch(peer)) {
            for port in own_ports(&gpu.pci, peer).chain(own_ports(peer, &gpu.pci)) {
                ports.entry(port).or_insert((gpu.pci.address, peer.address));
            }
        }
    }
    ports
}

/// The downstream ports above `device` that are not above `peer`. Beneath the root port, upstream
/// and downstream ports alternate.
fn own_ports(device: &Pci, peer: &Pci) -> impl Iterator<Item = PciAddress> {
    let downstream = device.bridges.iter().skip(2).step_by(2).copied();
    downstream.filter(|port| !peer.bridges.contains(port))
}

pub(super) fn findings(evidence: &Evidence) -> Vec<HealthFinding> {
    let ports = Vec::from_iter(evidence.acs.iter().map(|(&port, &acs)| (port, acs)));
    let redirecting = Vec::from_iter(ports.iter().copied().filter(|(_, acs)| acs.redirects()));
    let mut findings = unknown_ports(&ports);
    findings.extend(redirect(evidence, &redirecting));
    findings
}

/// The findings for those of these ports whose state could not be learnt.
pub(super) fn unknown_ports(ports: &[(PciAddress, Acs)]) -> Vec<HealthFinding> {
    let in_state = |state| Vec::from_iter(ports.iter().copied().filter(|it| it.1 == state));
    let states = [Acs::Unreadable, Acs::Corrupt].into_iter();
    states.filter_map(|it| unknown(&in_state(it))).collect()
}

fn redirect(evidence: &Evidence, ports: &[(PciAddress, Acs)]) -> Option<HealthFinding> {
    let (first, acs) = ports.first()?;
    let (a, b) = *peer_ports(evidence).get(first)?;
    let addresses = ports.iter().map(|&(port, _)| port);
    let message = format!(
        "ACS sends peer traffic through the CPU, which slows it and can hang it, at switch ports {}. \
         For one, {first} ({acs}) lies between {a} and {b}.",
        some_of(addresses.clone()),
    );
    // A switch routes by the address that it sees, which under translation is not the peer's.
    let caution = if evidence.gpus.iter().any(|gpu| gpu.mode.translates()) {
        "First stop the IOMMU from translating: until then, peers need the redirect. "
    } else {
        ""
    };
    let names: Vec<String> = addresses.clone().map(|port| port.to_string()).collect();
    let remedy = format!(
        "{caution}Turn ACS off in the BIOS, unless the node hands devices to virtual machines. \
         Or clear the redirect bits at each boot, as root on an idle node:\n    \
         for port in {}; do setpci -s $port ECAP_ACS+6.w=0:{:x}; done",
        names.join(" "),
        Acs::REDIRECT,
    );
    let remedy = NodeRepair::new("turn ACS off on the PCIe switches", remedy);
    Some(HealthFinding::new(
        HealthCheck::AcsRedirect,
        addresses,
        message,
        remedy,
    ))
}

fn unknown(ports: &[(PciAddress, Acs)]) -> Option<HealthFinding> {
    let (first, acs) = ports.first()?;
    let addresses = ports.iter().map(|&(port, _)| port);
    let message = format!(
        "Whether ACS redirects peer traffic is unknown at switch ports {}: {acs}.",
        some_of(addresses.clone()),
    );
    let (check, brief, full) = match acs {
        Acs::Unreadable => (
            HealthCheck::AcsUnknown,
            "run gpu-affinity check as root",
            "Run gpu-affinity check on the node as root: others get only 64 bytes of config space."
                .into(),
        ),
        _ => (
            HealthCheck::AcsCorrupt,
            "inspect the PCIe switches",
            format!("The port may have failed. Inspect it as root:\n    lspci -vvv -s {first}"),
        ),
    };
    Some(HealthFinding::new(
        check,
        addresses,
        message,
        NodeRepair::new(brief, full),
    ))
}

//! Explains why some ports serve no job, for `topo` and `doctor`.

use std::fmt;

use super::Network;
use super::verdict::{PortVerdict, PortVerdicts};
use crate::config::NicSettings;
use crate::node::{Nic, NicIndex, Node};
use crate::sys::printable;

/// The rule that leaves a port out. If several apply, the first in this list is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    /// It belongs to a virtual function whose own adapter is on this node.
    VirtualFunction,
    /// Its link is down.
    Down,
    /// `[nic] deny` matches it.
    Denied,
    /// `[nic] allow` does not match it.
    NotAllowed,
    /// It manages the node's NVSwitches.
    SwitchManagement,
    /// Other ports share a PCIe switch with a GPU, and it does not.
    NotBesideGpu,
    /// It cannot reach the ports that were chosen.
    OtherFabric,
    /// Its rate is less than half that of the fastest chosen port.
    Slow,
    /// Its GPU has a faster port on the same PCIe switch.
    FasterOnSwitch,
}

impl Reason {
    /// Whether a port that could have served jobs lost to better ones, so that the site may disagree.
    pub fn is_a_guess(self) -> bool {
        matches!(self, Self::OtherFabric | Self::Slow)
    }
}

/// Ports that serve no job, all for one reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LeftOut {
    /// Their names, as the kernel gives them.
    pub ports: Vec<String>,
    /// The rule.
    pub reason: Reason,
    /// The reason in words: `on RoCE at 25 Gb/s, while jobs use InfiniBand at 200 Gb/s`.
    pub why: String,
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", printable(&self.ports.join(", ")), self.why)
    }
}

impl Network {
    /// The ports that serve no job under the site's own settings, and why.
    pub fn left_out(&self, node: &Node, site: &NicSettings) -> Vec<LeftOut> {
        let mut groups: Vec<LeftOut> = Vec::new();
        let mut add = |nic: &Nic, (reason, why): (Reason, String)| {
            if let Some(group) = groups.iter_mut().find(|group| group.why == why) {
                group.ports.push(nic.to_string());
            } else {
                groups.push(LeftOut {
                    ports: vec![nic.to_string()],
                    reason,
                    why,
                });
            }
        };
        for (port, verdict) in PortVerdicts::new(node, self, site).iter() {
            if let Some(words) = self.explain(node, port, verdict) {
                add(&node.nics[port.0], words);
            }
        }
        for nic in &self.virtual_ports {
            let why = "a virtual function, which is used only if [nic] allow asks for it";
            add(nic, (Reason::VirtualFunction, why.into()));
        }
        groups
    }

    /// `None` for a port that serves jobs.
    fn explain(
        &self,
        node: &Node,
        port: NicIndex,
        verdict: PortVerdict,
    ) -> Option<(Reason, String)> {
        Some(match verdict {
            PortVerdict::Serves => return None,
            PortVerdict::Down { .. } => (Reason::Down, "the link is down".into()),
            PortVerdict::Denied => (Reason::Denied, "matched by [nic] deny".into()),
            PortVerdict::NotAllowed => (Reason::NotAllowed, "not matched by [nic] allow".into()),
            PortVerdict::SwitchManagement => (
                Reason::SwitchManagement,
                "taken for NVSwitch management, which reaches no other node".into(),
            ),
            PortVerdict::NotBesideGpu => (
                Reason::NotBesideGpu,
                "on no GPU's PCIe switch, so taken for storage or management".into(),
            ),
            PortVerdict::OtherFabric { used } => {
                let own = node.nics[port.0].fabric;
                let theirs = used.fabric;
                let why = match self.rates.get(&port).zip(used.best) {
                    Some((rate, best)) if used.by_rate => {
                        format!("on {own} at {rate}, while jobs use {theirs} at {best}")
                    }
                    _ => format!(
                        "on {own}, while jobs use {theirs}, which is preferred when a rate is unknown"
                    ),
                };
                (Reason::OtherFabric, why)
            }
            PortVerdict::Slow { rate, best } => (
                Reason::Slow,
                format!("at {rate}, less than half of the best port's {best}"),
            ),
            PortVerdict::FasterOnSwitch { rate, best } => (
                Reason::FasterOnSwitch,
                format!(
                    "at {rate} beside a port of {best} on its PCIe switch, so taken for the front end"
                ),
            ),
        })
    }
}

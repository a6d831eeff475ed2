//! One verdict for each port: it serves jobs, or a rule leaves it out. The pairing, `topo`, `doctor`
//! and `check` all go by it.

use super::Network;
use super::fabric::{JobFabric, beside_gpu};
use super::facts::Rate;
use crate::config::NicSettings;
use crate::node::{Fabric, Nic, NicIndex, Node};

/// Whether a port serves jobs, or which rule leaves it out. If several rules apply, the first in this list
/// counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PortVerdict {
    Serves,
    /// The link is down. `is_wanted` says whether the settings permit the port and it is of the kind that jobs
    /// use.
    Down {
        is_wanted: bool,
    },
    Denied,
    NotAllowed,
    SwitchManagement,
    /// Other ports share a PCIe switch with a GPU, so this one serves storage or management.
    NotBesideGpu,
    OtherFabric {
        used: JobFabric,
    },
    Slow {
        rate: Rate,
        best: Rate,
    },
    FasterOnSwitch {
        rate: Rate,
        best: Rate,
    },
}

impl JobFabric {
    /// The verdict of a port that no earlier rule has left out.
    fn judge(self, fabric: Fabric, rate: Option<Rate>) -> PortVerdict {
        if fabric != self.fabric {
            return PortVerdict::OtherFabric { used: self };
        }
        match rate.zip(self.best) {
            Some((rate, best)) if 2 * rate.0 < best.0 => PortVerdict::Slow { rate, best },
            _ => PortVerdict::Serves,
        }
    }
}

/// The verdict of each of a node's ports.
#[derive(Debug, Clone)]
pub struct PortVerdicts(Vec<PortVerdict>);

impl PortVerdicts {
    /// Applies the rules in order, each to the ports that the earlier ones have left in.
    pub fn new(node: &Node, network: &Network, site: &NicSettings) -> Self {
        let mut verdicts = Self(node.nics.iter().map(|nic| on_its_own(nic, site)).collect());
        let nic = |port: NicIndex| &node.nics[port.0];

        let permitted = verdicts.serving();
        if permitted.iter().any(|&port| beside_gpu(node, nic(port))) {
            for port in permitted {
                if !beside_gpu(node, nic(port)) && !site.names_exactly(nic(port)) {
                    verdicts.0[port.0] = PortVerdict::NotBesideGpu;
                }
            }
        }

        // With `allow`, the site has chosen the fabric for itself.
        if site.allow.is_empty() {
            verdicts.keep_one_fabric(node, network);
        }

        for (port, rate, best) in network.slower_on_switch(node, &verdicts.serving()) {
            if !site.names_exactly(nic(port)) {
                verdicts.0[port.0] = PortVerdict::FasterOnSwitch { rate, best };
            }
        }
        verdicts
    }

    fn keep_one_fabric(&mut self, node: &Node, network: &Network) {
        let kind = |port: NicIndex| (node.nics[port.0].fabric, network.rates.get(&port).copied());
        let Some(used) = JobFabric::among(self.serving().into_iter().map(kind)) else {
            return;
        };
        for (port, verdict) in (0..).map(NicIndex).zip(&mut self.0) {
            let (fabric, rate) = kind(port);
            match (*verdict, used.judge(fabric, rate)) {
                (_, PortVerdict::Serves) => {}
                (PortVerdict::Serves, left_out) => *verdict = left_out,
                (PortVerdict::Down { .. }, _) => *verdict = PortVerdict::Down { is_wanted: false },
                _ => {}
            }
        }
    }

    /// The ports that serve jobs, in PCI order.
    pub fn serving(&self) -> Vec<NicIndex> {
        self.ports_where(|it| it == PortVerdict::Serves)
    }

    /// The ports that serve jobs, and those that were left out only for being slower or on another fabric.
    pub fn candidates(&self) -> Vec<NicIndex> {
        use PortVerdict::{FasterOnSwitch, OtherFabric, Serves, Slow};
        self.ports_where(|it| {
            matches!(
                it,
                Serves | OtherFabric { .. } | Slow { .. } | FasterOnSwitch { .. }
            )
        })
    }

    /// The ports that might serve jobs if they were not down.
    pub(super) fn wanted_but_down(&self) -> Vec<NicIndex> {
        self.ports_where(|it| it == PortVerdict::Down { is_wanted: true })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (NicIndex, PortVerdict)> {
        (0..).map(NicIndex).zip(self.0.iter().copied())
    }

    pub(super) fn ports_where(&self, test: impl Fn(PortVerdict) -> bool) -> Vec<NicIndex> {
        let ports = self.iter().filter(|&(_, verdict)| test(verdict));
        ports.map(|(port, _)| port).collect()
    }
}

/// The rules that need not compare a port with the others.
fn on_its_own(nic: &Nic, site: &NicSettings) -> PortVerdict {
    let is_permitted = site.permits(nic);
    if !nic.active {
        PortVerdict::Down {
            is_wanted: is_permitted,
        }
    } else if is_permitted {
        PortVerdict::Serves
    } else if NicSettings::lists(&site.deny, nic) {
        PortVerdict::Denied
    } else if site.allow.is_empty() {
        PortVerdict::SwitchManagement
    } else {
        PortVerdict::NotAllowed
    }
}

#[cfg(test)]
mod tests {
    use super::Fabric::{InfiniBand, Iwarp, Other, Roce, Slingshot};
    use super::*;

    /// The positions of the ports that stay. A rate of 0 is unknown.
    fn kept(ports: &[(Fabric, u64)]) -> Vec<usize> {
        let ports = ports
            .iter()
            .map(|&(fabric, rate)| (fabric, (rate > 0).then_some(Rate(rate))));
        let used = JobFabric::among(ports.clone()).unwrap();
        let stays = ports
            .enumerate()
            .filter(|&(_, (fabric, rate))| used.judge(fabric, rate) == PortVerdict::Serves);
        stays.map(|(position, _)| position).collect()
    }

    #[test]
    fn the_layer_with_the_fastest_port_wins() {
        assert_eq!(kept(&[(Roce, 25), (InfiniBand, 200), (Roce, 25)]), [1]);
        assert_eq!(
            kept(&[(InfiniBand, 100), (Roce, 400), (InfiniBand, 100)]),
            [1]
        );
    }

    #[test]
    fn infiniband_wins_a_tie_or_unknown_rates() {
        for (roce, infiniband) in [(100, 100), (0, 0), (400, 0), (0, 56)] {
            assert_eq!(kept(&[(Roce, roce), (InfiniBand, infiniband)]), [1]);
        }
    }

    #[test]
    fn without_infiniband_a_network_made_for_jobs_wins_over_ethernet() {
        assert_eq!(kept(&[(Roce, 100), (Slingshot, 0)]), [1]);
        assert_eq!(kept(&[(Roce, 100), (Other, 100)]), [1]);
        assert_eq!(kept(&[(Iwarp, 25), (Roce, 25)]), [1]);
    }

    #[test]
    fn half_the_best_rate_is_enough_and_so_is_an_unknown_one() {
        let ports = [400, 200, 199, 0].map(|rate| (InfiniBand, rate));
        assert_eq!(kept(&ports), [0, 1, 3]);
    }
}

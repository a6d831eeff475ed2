//! What an administrator should know about `[nic]` on this node.

use std::collections::BTreeMap;

use super::facts::has_own_devices;
use super::ports::gap;
use super::verdict::PortVerdict;
use super::{Network, Pairing, PortVerdicts};
use crate::config::NicSettings;
use crate::node::{Gpu, Nic, NicIndex, Node};
use crate::sys::{printable, quoted};

/// How many ports or patterns a message names.
const MOST_NAMED: usize = 8;

impl Network {
    /// Advice on what the site may want to change, in whole sentences. A healthy node gets none.
    pub fn advice(&self, node: &Node, site: &NicSettings) -> Vec<String> {
        let mut advice = unmatched(&[&node.nics[..], &self.virtual_ports].concat(), site);
        advice.extend(self.mixed_fabrics(node, site));
        advice.extend(self.isolated_rails(node, site));
        advice.extend(unmatched_dma(node, site));
        advice.extend(self.rails_off_the_switches(node, site));
        advice
    }

    /// A note if some GPU is equally near to several network cards, none of which is on its PCIe switch.
    /// Nothing needs correcting unless the site knows which card is better.
    pub fn tie(&self, node: &Node, site: &NicSettings) -> Option<String> {
        let pairing = Pairing::new(node, self, site);
        let nic = |port: &NicIndex| &node.nics[port.0];
        for index in node.gpu_indices() {
            let gpu = &node.gpu(index).pci;
            let own = pairing.of(&[index]);
            let Some(first) = own.first().map(nic) else {
                continue;
            };
            if first.shares_switch(gpu) {
                continue;
            }
            let is_as_near = |port: &&NicIndex| gap(node, gpu, nic(port)) == gap(node, gpu, first);
            let rivals = Vec::from_iter(pairing.usable.iter().filter(is_as_near).map(nic));
            let is_own = |it: &&Nic| own.iter().any(|port| nic(port).card() == it.card());
            if !rivals.iter().all(is_own) {
                return Some(format!(
                    "{} are equally near to GPU {}, so its port is a guess. To choose, give a GPU and its adapter the same switch under [devices].",
                    named(rivals.into_iter()),
                    gpu.address
                ));
            }
        }
        None
    }

    /// Advice if some GPUs have no port on their PCIe switch, while a port of the same fabric and rate as the
    /// rails was left out for being on no GPU's switch.
    fn rails_off_the_switches(&self, node: &Node, site: &NicSettings) -> Option<String> {
        let verdicts = PortVerdicts::new(node, self, site);
        let usable = verdicts.serving();
        let kind = |port: &NicIndex| (node.nics[port.0].fabric, self.rates.get(port));
        let has_own = |gpu: &Gpu| {
            usable
                .iter()
                .any(|it| node.nics[it.0].shares_switch(&gpu.pci))
        };
        let lacking = Vec::from_iter(node.gpus.iter().filter(|gpu| !has_own(gpu)));
        let nic = |port: &NicIndex| &node.nics[port.0];
        let mut alike = verdicts.ports_where(|it| it == PortVerdict::NotBesideGpu);
        alike.retain(|port| {
            usable.iter().any(|it| kind(it) == kind(port))
                && lacking.iter().any(|gpu| gpu.pci.numa == nic(port).pci.numa)
        });
        (!alike.is_empty()).then(|| {
            format!(
                "It is a guess that {} serve no job: they are on no GPU's PCIe switch, but some GPUs have no port on their own switch. If they are rails, name every rail exactly in [nic] allow.",
                named(alike.iter().map(nic))
            )
        })
    }

    /// Advice if `[nic] allow` admits ports of several fabrics.
    fn mixed_fabrics(&self, node: &Node, site: &NicSettings) -> Option<String> {
        let mut fabrics: BTreeMap<_, Vec<&Nic>> = BTreeMap::new();
        for port in PortVerdicts::new(node, self, site).candidates() {
            fabrics
                .entry(node.nics[port.0].fabric)
                .or_default()
                .push(&node.nics[port.0]);
        }
        (!site.allow.is_empty() && fabrics.len() > 1).then(|| {
            format!(
                "[nic] allow admits ports that cannot reach each other: {}. Allow those of one fabric only, or remove allow.",
                grouped(&fabrics)
            )
        })
    }

    /// Advice if the ports are on several InfiniBand subnets, and the site has no template for
    /// `UCX_NET_DEVICES`.
    fn isolated_rails(&self, node: &Node, site: &NicSettings) -> Option<String> {
        let subnets = self.subnets(node, site);
        (subnets.len() > 1 && !has_own_devices(site)).then(|| {
            format!(
                "The ports are on different InfiniBand subnets: {}. Under near, strict or nic=on each rank gets its own in UCX_NET_DEVICES, and ranks may then be unable to reach each other. Add a storage subnet's ports to [nic] deny. For isolated rails, set UCX_NET_DEVICES = \"\" under [nic.env].",
                grouped(&subnets)
            )
        })
    }
}

/// Advice if it is only a guess which GPU some adapters serve.
fn unmatched_dma(node: &Node, site: &NicSettings) -> Option<String> {
    let is_guessed = |nic: &&Nic| nic.dma_is_a_guess && nic.active && site.permits(nic);
    let guessed = Vec::from_iter(node.nics.iter().filter(is_guessed));
    (!guessed.is_empty()).then(|| {
        format!(
            "It is a guess which GPU each of {} serves, so a GPU gets all those of its NUMA node. The adapters' vpd files have the answer, and root reads them at the first GPU step after a boot. If this message persists, give each GPU and its adapter the same switch under [devices].",
            named(guessed.into_iter())
        )
    })
}

/// A note for each pattern of `[nic]` that matches none of the node's ports.
pub fn pattern_notes(node: &Node, site: &NicSettings) -> Vec<String> {
    unmatched(&node.nics, site)
}

fn unmatched(ports: &[Nic], site: &NicSettings) -> Vec<String> {
    // One TOML serves the nodes that have no port too.
    if ports.is_empty() {
        return Vec::new();
    }
    let matches = |it: &str| {
        ports
            .iter()
            .any(|nic| NicSettings::lists(&[it.into()], nic))
    };
    let note = |(key, pattern): (&str, &String)| {
        let remedy = respelling(key, pattern, matches)
            .unwrap_or_else(|| format!("This node has {}.", named(ports.iter())));
        format!("[nic] {key}: {} matches no port. {remedy}", quoted(pattern))
    };
    let allow = site.allow.iter().map(|pattern| ("allow", pattern));
    let deny = site.deny.iter().map(|pattern| ("deny", pattern));
    let unmatched = allow.chain(deny).filter(|(_, pattern)| !matches(pattern));
    unmatched.take(MOST_NAMED).map(note).collect()
}

/// What to write in place of a pattern in the syntax of `NCCL_IB_HCA`. That is a comma list of prefixes, where
/// a leading `^` excludes them and a leading `=` makes them whole names.
fn respelling(key: &str, pattern: &str, matches: impl Fn(&str) -> bool) -> Option<String> {
    let pattern = pattern.trim();
    let (key, rest) = match pattern.strip_prefix('^') {
        Some(rest) => ("deny", rest),
        None => (key, pattern),
    };
    let (whole, rest) = match rest.strip_prefix('=') {
        Some(rest) => (true, rest),
        None => (false, rest),
    };
    let respell = |item: &str| {
        let lower = item.to_lowercase();
        let mut spellings = vec![item.to_owned(), format!("0000:{lower}"), lower];
        // `mlx5_1` on a node that has only `mlx5_10` is a port that the node lacks.
        let is_numbered = item
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .ends_with('_')
            && !item.ends_with('_');
        let is_prefix = !whole && !is_numbered;
        if is_prefix {
            spellings.push(format!("{item}*"));
        }
        spellings
            .into_iter()
            .find(|spelling| matches(spelling))
            .unwrap_or(item.into())
    };
    let items = rest.split([',', ' ']).filter(|item| !item.is_empty());
    let items: Vec<String> = items.take(crate::sys::limits::NICS).map(respell).collect();
    items.iter().any(|item| matches(item)).then(|| {
        let items: Vec<String> = items.iter().map(|item| quoted(item)).collect();
        format!(
            "A pattern is one whole name, with * for any text. Write {key} = [{}].",
            items.join(", ")
        )
    })
}

/// `mlx5_0:1, mlx5_1:1 on InfiniBand; roce0:1 on RoCE`.
fn grouped(groups: &BTreeMap<impl std::fmt::Display, Vec<&Nic>>) -> String {
    let group =
        |(name, ports): (_, &Vec<&Nic>)| format!("{} on {name}", named(ports.iter().copied()));
    groups.iter().map(group).collect::<Vec<_>>().join("; ")
}

fn named<'a>(ports: impl ExactSizeIterator<Item = &'a Nic>) -> String {
    printable(&crate::sys::some_of(ports, MOST_NAMED))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::Fabric;

    fn remedy(key: &str, pattern: &str) -> Option<String> {
        let port = |(bus, device): (u8, &str)| {
            let pci = crate::node::Pci {
                address: format!("0000:e{bus}:00.0").parse().unwrap(),
                ..Default::default()
            };
            Nic::new(device.into(), Some(1), Fabric::InfiniBand, true, pci)
        };
        let mut site = NicSettings::default();
        *(if key == "allow" {
            &mut site.allow
        } else {
            &mut site.deny
        }) = vec![pattern.into()];
        let note = unmatched(
            &[(0, "mlx5_0"), (1, "mlx5_1"), (2, "mlx5_20")].map(port),
            &site,
        )
        .pop()?;
        Some(note.rsplit(". ").next()?.into())
    }

    #[test]
    fn nccls_spellings_are_answered_with_ours() {
        for (key, pattern, ours) in [
            ("allow", "mlx5", r#"allow = ["mlx5*"]"#),
            ("allow", "mlx5_", r#"allow = ["mlx5_*"]"#),
            ("deny", "mlx5_0,mlx5_1", r#"deny = ["mlx5_0", "mlx5_1"]"#),
            (
                "allow",
                "=mlx5_0:1, mlx5_7:1",
                r#"allow = ["mlx5_0:1", "mlx5_7:1"]"#,
            ),
            ("allow", "^mlx5_1", r#"deny = ["mlx5_1"]"#),
            ("deny", "^=mlx5_1", r#"deny = ["mlx5_1"]"#),
            ("deny", " MLX5_1", r#"deny = ["mlx5_1"]"#),
            ("deny", "E1:00.0", r#"deny = ["0000:e1:00.0"]"#),
        ] {
            assert_eq!(
                remedy(key, pattern),
                Some(format!("Write {ours}.")),
                "{pattern}"
            );
        }
    }

    #[test]
    fn a_port_that_the_node_lacks_is_not_taken_for_a_prefix() {
        for pattern in ["mlx5_2", "cxi*", ""] {
            let has = "This node has mlx5_0:1, mlx5_1:1, mlx5_20:1.";
            assert_eq!(remedy("deny", pattern).unwrap(), has, "{pattern}");
        }
        assert_eq!(remedy("allow", "mlx5_?"), None);
    }
}

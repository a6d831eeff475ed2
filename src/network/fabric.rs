//! One fabric: the tasks of a node get ports that can reach each other, at much the same speed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Network;
use super::facts::{Layer, Rate};
use crate::config::NicSettings;
use crate::node::Node;
use crate::plan::{NicIndex, Pairing};

/// The fabric that a node's jobs use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Chosen {
    pub layer: Layer,
    /// The rate of its fastest port.
    pub best: Option<Rate>,
    /// False if some layer had no known rate, so that the order of [`Layer`] decided.
    pub by_rate: bool,
}

impl Chosen {
    fn among(ports: impl IntoIterator<Item = (Layer, Option<Rate>)>) -> Option<Self> {
        let mut fastest: BTreeMap<Layer, Option<Rate>> = BTreeMap::new();
        for (layer, rate) in ports {
            let best = fastest.entry(layer).or_default();
            *best = rate.max(*best);
        }
        let by_rate = fastest.values().all(Option::is_some);
        let (layer, best) = fastest
            .into_iter()
            .min_by_key(|&(layer, best)| (Reverse(best.filter(|_| by_rate)), layer))?;
        Some(Self {
            layer,
            best,
            by_rate,
        })
    }

    fn keeps(self, layer: Layer, rate: Option<Rate>) -> bool {
        let is_slow = rate
            .zip(self.best)
            .is_some_and(|(rate, best)| 2 * rate.0 < best.0);
        layer == self.layer && !is_slow
    }
}

impl Network {
    /// The site's settings, narrowed to the ports that may serve jobs.
    pub fn narrow(&self, node: &Node, site: &NicSettings) -> NicSettings {
        let mut narrowed = site.clone();
        let candidates = Pairing::candidates(node, site);
        if let Some(chosen) = self.choose(node, site, &candidates) {
            // A port that is down is denied too, or a plan would say that a task misses it.
            let down = (0..node.nics.len())
                .map(NicIndex)
                .filter(|port| !node.nics[port.0].active);
            let dropped = candidates
                .into_iter()
                .chain(down)
                .filter(|&port| !self.is_on(node, port, chosen));
            // As a pattern, a `*` in a device's name would stand for other devices.
            narrowed
                .deny
                .extend(dropped.map(|port| node.nics[port.0].to_string().replace('*', "?")));
        }
        narrowed
    }

    /// `None` if there is no candidate, or if the site has chosen for itself with `allow`.
    pub(super) fn choose(
        &self,
        node: &Node,
        site: &NicSettings,
        candidates: &[NicIndex],
    ) -> Option<Chosen> {
        let describe = |port: &NicIndex| (self.layer(node, *port), self.rates.get(port).copied());
        Chosen::among(candidates.iter().map(describe)).filter(|_| site.allow.is_empty())
    }

    pub(super) fn is_on(&self, node: &Node, port: NicIndex, chosen: Chosen) -> bool {
        chosen.keeps(self.layer(node, port), self.rates.get(&port).copied())
    }
}

#[cfg(test)]
mod tests {
    use super::Layer::{InfiniBand, Iwarp, Other, Roce, Slingshot};
    use super::*;

    /// The positions of the ports that stay. A rate of 0 is unknown.
    fn kept(ports: &[(Layer, u64)]) -> Vec<usize> {
        let ports = ports
            .iter()
            .map(|&(layer, rate)| (layer, (rate > 0).then_some(Rate(rate))));
        let chosen = Chosen::among(ports.clone()).unwrap();
        let stays = ports
            .enumerate()
            .filter(|&(_, (layer, rate))| chosen.keeps(layer, rate));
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

//! Whether the measurements agree with our map of the machine.

use std::collections::BTreeSet;

use gpu_affinity_core::node::Gpu;
use serde::Serialize;

use super::child::Sample;
use crate::commands::bench::devices::{NumaAgreement, Order};
use crate::commands::bench::runtime::Api;

/// A NUMA node counts as faster than another only if it is faster by more than this factor.
const MARGIN: f64 = 1.05;

/// The results for all runtimes and GPUs.
#[derive(Debug, Default)]
pub struct Findings {
    pub orders: Vec<Order>,
    pub gpus: Vec<GpuResult>,
    pub notes: Vec<String>,
    /// What kept a runtime or a GPU from being measured.
    pub errors: Vec<String>,
}

/// The median of the rounds in GB/s, and their lower and upper quartiles.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Rate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Rate {
    fn of(rounds: impl Iterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = rounds.map(hundredths).collect();
        sorted.sort_by(f64::total_cmp);
        let quarter = sorted.len() / 4;
        Self {
            median: sorted[sorted.len() / 2],
            low: sorted[quarter],
            high: sorted[sorted.len() - 1 - quarter],
        }
    }

    /// Whether this rate is higher by [`MARGIN`], and by more than the rounds differ among themselves.
    fn beats(self, other: Self) -> bool {
        self.median > other.median * MARGIN && self.low > other.high
    }
}

fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

/// One GPU's bandwidth to and from one NUMA node.
#[derive(Debug, Serialize)]
pub struct Bandwidth {
    pub numa: u32,
    pub to_gpu: Rate,
    pub from_gpu: Rate,
    /// The mean of the two directions, by which NUMA nodes are compared.
    #[serde(skip)]
    both: Rate,
}

/// The bandwidth of the fastest local NUMA node, divided by that of the slowest far one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Ratio {
    pub to_gpu: f64,
    pub from_gpu: f64,
}

/// One GPU's measurements, and whether they agree with our map.
#[derive(Debug, Serialize)]
pub struct GpuResult {
    pub gpu: String,
    pub runtime: Api,
    pub device: usize,
    /// The NUMA nodes that we call local.
    pub local_numa: Vec<u32>,
    pub fastest_numa: Option<u32>,
    pub near_to_far: Option<Ratio>,
    pub verdict: NumaAgreement,
    pub bandwidth: Vec<Bandwidth>,
}

impl GpuResult {
    pub fn judge(
        gpu: Option<&Gpu>,
        address: &str,
        api: Api,
        device: usize,
        samples: &[Sample],
    ) -> Self {
        let local = gpu.iter().flat_map(|gpu| &gpu.pci.numa);
        let local_numa: Vec<u32> = local.map(|id| id.0).collect();
        let bandwidth = by_numa(samples);
        let (verdict, near_to_far) = compare(&bandwidth, &local_numa);
        let is_local = |it: &&Bandwidth| local_numa.contains(&it.numa);
        // `max_by` takes the last of equals. The local NUMA nodes are repeated at the end, so they win a tie.
        let local_last = bandwidth.iter().chain(bandwidth.iter().filter(is_local));
        Self {
            gpu: gpu.map_or(address.into(), Gpu::to_string),
            runtime: api,
            device,
            fastest_numa: local_last.max_by(by_speed).map(|it| it.numa),
            local_numa,
            near_to_far,
            verdict,
            bandwidth,
        }
    }
}

fn by_numa(samples: &[Sample]) -> Vec<Bandwidth> {
    let bandwidth = |numa| {
        let rounds = || samples.iter().filter(move |it| it.numa == numa);
        Bandwidth {
            numa,
            to_gpu: Rate::of(rounds().map(|it| it.to_gpu)),
            from_gpu: Rate::of(rounds().map(|it| it.from_gpu)),
            both: Rate::of(rounds().map(|it| (it.to_gpu + it.from_gpu) / 2.0)),
        }
    };
    let measured: BTreeSet<u32> = samples.iter().map(|it| it.numa).collect();
    measured.into_iter().map(bandwidth).collect()
}

fn by_speed(a: &&Bandwidth, b: &&Bandwidth) -> std::cmp::Ordering {
    a.both.median.total_cmp(&b.both.median)
}

fn compare(bandwidth: &[Bandwidth], local: &[u32]) -> (NumaAgreement, Option<Ratio>) {
    let (near, far): (Vec<_>, Vec<_>) = bandwidth.iter().partition(|it| local.contains(&it.numa));
    let Some(best) = near.into_iter().max_by(by_speed) else {
        return (NumaAgreement::Unknown, None);
    };
    let verdict = if far.iter().any(|far| far.both.beats(best.both)) {
        NumaAgreement::Disagrees
    } else if far.iter().any(|far| best.both.beats(far.both)) {
        NumaAgreement::Agrees
    } else {
        NumaAgreement::Tie
    };
    let ratio = far.into_iter().min_by(by_speed).map(|worst| Ratio {
        to_gpu: hundredths(best.to_gpu.median / worst.to_gpu.median),
        from_gpu: hundredths(best.from_gpu.median / worst.from_gpu.median),
    });
    (verdict, ratio)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Rounds = [f64; 7];

    /// The verdict on NUMA nodes 0, 1, ... with these rounds.
    fn verdict(local: &[u32], nodes: &[Rounds]) -> NumaAgreement {
        let sample = |numa, rate| Sample {
            numa,
            to_gpu: rate,
            from_gpu: rate,
        };
        let samples: Vec<Sample> = (0..)
            .zip(nodes)
            .flat_map(|(numa, rounds)| rounds.map(|rate| sample(numa, rate)))
            .collect();
        compare(&by_numa(&samples), local).0
    }

    #[test]
    fn only_a_clear_difference_decides() {
        let (fast, nearly, slow) = ([25.0; 7], [25.9; 7], [18.0; 7]);
        let hiccup = [25.0, 25.0, 3.0, 25.0, 25.0, 25.0, 25.0];
        let noisy = [15.0, 17.0, 27.0, 28.0, 28.0, 29.0, 30.0];
        let cases: [(&[u32], &[Rounds], NumaAgreement); 9] = [
            (&[0], &[fast, slow], NumaAgreement::Agrees),
            (&[0], &[fast, nearly, slow], NumaAgreement::Agrees),
            (&[0, 1], &[slow, fast, slow], NumaAgreement::Agrees),
            (&[0], &[slow, hiccup], NumaAgreement::Disagrees),
            (&[0], &[fast, nearly], NumaAgreement::Tie),
            (&[0], &[fast, noisy], NumaAgreement::Tie),
            (&[0], &[fast], NumaAgreement::Tie),
            (&[], &[fast, slow], NumaAgreement::Unknown),
            (&[2], &[fast, slow], NumaAgreement::Unknown),
        ];
        for (local, nodes, expected) in cases {
            assert_eq!(verdict(local, nodes), expected, "{local:?} {nodes:?}");
        }
    }
}

//! The record of a trade, and how later steps of the job stay apart from the trader.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use crate::cpuset::CpuSet;
use crate::limits;

/// The CPUs that a step gave up, each with the one that it runs on instead.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Swap(pub(super) BTreeMap<u32, u32>);

impl Swap {
    /// Whether nothing is swapped.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where these CPUs, as Slurm gave them, end up.
    pub fn apply(&self, cpus: &CpuSet) -> CpuSet {
        cpus.iter()
            .map(|cpu| self.0.get(&cpu).copied().unwrap_or(cpu))
            .collect()
    }

    /// The swap that keeps a new step off the CPUs that running steps took from Slurm's free list.
    ///
    /// The new step must record it in turn: once the first trader ends, Slurm hands out the CPUs
    /// that this one has moved to.
    pub fn around(running: &[Self], step: &CpuSet) -> Self {
        // Slurm has given the new step a CPU that another gave up only if that one has ended, or if
        // the two overlap on purpose. Either way there is nothing to keep apart.
        let pairs = running
            .iter()
            .flat_map(|swap| &swap.0)
            .filter(|(given, _)| !step.contains(**given));
        let left_for: BTreeMap<u32, u32> = pairs.map(|(&given, &taken)| (taken, given)).collect();
        let mut used = BTreeSet::new();
        let free = |cpu: u32| {
            let chain = std::iter::successors(left_for.get(&cpu), |given| left_for.get(given));
            let end = *chain.take(left_for.len()).last()?;
            (!left_for.contains_key(&end) && used.insert(end)).then_some((cpu, end))
        };
        Self(step.iter().filter_map(free).collect())
    }
}

/// `0>6,1>7`.
impl fmt::Display for Swap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<String> = self
            .0
            .iter()
            .map(|(given, taken)| format!("{given}>{taken}"))
            .collect();
        f.write_str(&pairs.join(","))
    }
}

impl FromStr for Swap {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let cpu = |digits: &str| digits.parse().ok().filter(|&cpu| cpu < limits::CPUS);
        let pair = |pair: &str| {
            pair.split_once('>')
                .and_then(|(given, taken)| cpu(given).zip(cpu(taken)))
        };
        text.split_terminator(',')
            .map(pair)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(running: &[&str], step: &str) -> String {
        let running: Vec<Swap> = running.iter().map(|swap| swap.parse().unwrap()).collect();
        let step = step.parse().unwrap();
        Swap::around(&running, &step).apply(&step).to_string()
    }

    #[test]
    fn a_later_step_gets_the_cpus_that_were_given_up() {
        assert_eq!(moved(&["0>6,1>7"], "4-7"), "0-1,4-5");
    }

    #[test]
    fn a_third_step_avoids_the_second_after_the_trader_ends() {
        assert_eq!(moved(&["6>0,7>1"], "0-1"), "6-7");
        // The same while the trader's cgroup lingers.
        assert_eq!(moved(&["0>6,1>7", "6>0,7>1"], "0-1"), "6-7");
    }

    #[test]
    fn a_step_that_overlaps_the_whole_job_stays() {
        assert_eq!(moved(&["0>6,1>7"], "0-7"), "0-7");
    }
}

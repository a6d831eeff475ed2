//! The pairwise swaps of release 0.1.0, which the core map has replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use crate::config::Policy;
use crate::cpuset::CpuSet;
use crate::node::Node;
use crate::plan::trade::Terms;
use crate::plan::{self, MemBind, Moves, NumaIndex, Request};

/// The CPUs that a step gave up, each with the one that it runs on instead.
#[deprecated(note = "use cores::Record")]
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Swap(Moves);

impl Swap {
    /// Whether nothing is swapped.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where these CPUs, as Slurm gave them, end up.
    pub fn apply(&self, cpus: &CpuSet) -> CpuSet {
        self.0.apply(cpus)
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
            .flat_map(|swap| swap.0.pairs())
            .filter(|(given, _)| !step.contains(*given));
        let left_for: BTreeMap<u32, u32> = pairs.map(|(given, taken)| (taken, given)).collect();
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
        self.0.fmt(f)
    }
}

impl FromStr for Swap {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        text.parse().map(Self)
    }
}

/// The trade that would bring a step nearer to its GPUs, if its request has an offer that gains.
///
/// As in release 0.1.0, a launcher or a step with `--mem-bind` does not trade, and only a gain in
/// local tasks or in their CPUs counts.
#[deprecated(note = "use cores::settle")]
pub fn trade(node: &Node, request: &Request, policy: &Policy) -> Option<Swap> {
    let barred = plan::is_launcher(request) || request.mem_bind != MemBind::Unset;
    let terms = Terms {
        by_shares: true,
        ..Terms::default()
    };
    let moves = plan::trade::best(&NumaIndex::new(node), request, &(*policy).into(), &terms);
    moves.filter(|_| !barred).map(Swap)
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

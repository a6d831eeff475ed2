//! Trading a step's cores for as many others of its job.

use std::collections::{BTreeMap, BTreeSet};

use super::cpus::{self, Budget};
use super::reach::Map;
use super::request::{Offer, Pool, Request};
use super::swap::Swap;
use crate::config::Policy;
use crate::cpuset::CpuSet;

/// The trade that gains the most, if any gains.
pub(super) fn best(map: &Map, request: &Request, policy: &Policy, offer: &Offer) -> Option<Swap> {
    let holding = |cpus: &CpuSet| Request {
        pool: Pool::Step(cpus.clone()),
        ..request.clone()
    };
    let own = Budget::of(map, &holding(&offer.step))?;
    let wide = Budget {
        pool: cpus::usable(map, request, &offer.job),
        ..own.clone()
    };
    let ideal = cpus::assign(map, &request.tasks, &wide, policy).ok()?;
    let swap = Basket::new(map, offer, &wide.pool).fill(request, policy, &ideal)?;

    let score = |budget: &Budget| {
        let given = cpus::assign(map, &request.tasks, budget, policy).ok()?;
        let local = request
            .tasks
            .iter()
            .zip(&given)
            .filter(|(task, cpus)| map.locality(&task.gpus, cpus).is_within(policy.within));
        Some(local.fold((0, 0), |(tasks, total), (_, cpus)| {
            (tasks + 1, total + cpus.len())
        }))
    };
    let after = score(&Budget::of(map, &holding(&swap.apply(&offer.step)))?)?;
    (Some(after) > score(&own) && after.0 >= super::local_tasks(map, &request.tasks, policy))
        .then_some(swap)
}

/// The cores chosen so far, out of as many as the step has.
struct Basket<'a> {
    map: &'a Map<'a>,
    offer: &'a Offer,
    pool: &'a CpuSet,
    core_of: BTreeMap<u32, usize>,
    own: BTreeSet<usize>,
    chosen: BTreeSet<usize>,
    /// For each NUMA node, the chosen CPUs that no task has claimed yet.
    spare: Vec<usize>,
}

impl<'a> Basket<'a> {
    fn new(map: &'a Map<'a>, offer: &'a Offer, pool: &'a CpuSet) -> Self {
        let cores = map.node.cores.iter().enumerate();
        let core_of = cores
            .flat_map(|(index, core)| core.threads.iter().map(move |&cpu| (cpu, index)))
            .collect();
        let spare = vec![0; map.node.numa.len()];
        let mut basket = Self {
            map,
            offer,
            pool,
            core_of,
            own: BTreeSet::new(),
            chosen: BTreeSet::new(),
            spare,
        };
        basket.own = basket.cores(&offer.step);
        basket
    }

    /// Chooses cores for the local tasks first. The ideal layout may spread over more cores than
    /// the step has, so tasks are packed, and spread again with what is left.
    fn fill(mut self, request: &Request, policy: &Policy, ideal: &[CpuSet]) -> Option<Swap> {
        if self.offer.keep_local {
            let near = request
                .tasks
                .iter()
                .map(|task| self.map.local_cpus(&task.gpus, policy.within));
            let near = near.fold(CpuSet::default(), |all, cpus| &all | &cpus);
            self.cores(&(&self.offer.step & &near))
                .into_iter()
                .for_each(|core| self.choose(core));
        }
        let mut order: Vec<usize> = (0..ideal.len()).collect();
        order
            .sort_by_cached_key(|&task| self.map.locality(&request.tasks[task].gpus, &ideal[task]));
        order.iter().for_each(|&task| self.serve(&ideal[task]));
        let rest: Vec<usize> = order
            .iter()
            .flat_map(|&task| self.cores(&ideal[task]))
            .chain(self.own.clone())
            .collect();
        for core in rest {
            if self.chosen.len() < self.own.len() {
                self.choose(core);
            }
        }
        let threads = |cores: Vec<&usize>, within: &CpuSet| -> Vec<u32> {
            let all = cores
                .into_iter()
                .flat_map(|&core| &self.map.node.cores[core].threads);
            all.copied().filter(|&cpu| within.contains(cpu)).collect()
        };
        let given = threads(
            self.own.difference(&self.chosen).collect(),
            &self.offer.step,
        );
        let taken = threads(self.chosen.difference(&self.own).collect(), &self.offer.job);
        (!given.is_empty() && given.len() == taken.len())
            .then(|| Swap(given.into_iter().zip(taken).collect()))
    }

    /// Makes room for one task on the nodes of its ideal CPUs, wholly or not at all.
    fn serve(&mut self, cpus: &CpuSet) {
        let (mut added, spare) = (Vec::new(), self.spare.clone());
        for (numa, node) in self
            .map
            .node
            .numa
            .iter()
            .enumerate()
            .filter(|(_, node)| node.cpus.intersects(cpus))
        {
            let wanted = cpus & &node.cpus;
            for core in self
                .cores(&wanted)
                .into_iter()
                .chain(self.map.cores[numa].iter().copied())
            {
                if self.spare[numa] < wanted.len()
                    && self.width(core) > 0
                    && !self.chosen.contains(&core)
                {
                    self.choose(core);
                    added.push(core);
                }
            }
            self.spare[numa] = self.spare[numa].saturating_sub(wanted.len());
        }
        if self.chosen.len() > self.own.len() {
            self.chosen.retain(|core| !added.contains(core));
            self.spare = spare;
        }
    }

    fn choose(&mut self, core: usize) {
        if self.chosen.insert(core)
            && let Some(numa) = self.map.node.numa_position(self.map.node.cores[core].numa)
        {
            self.spare[numa] += self.width(core);
        }
    }

    fn width(&self, core: usize) -> usize {
        self.map.node.cores[core]
            .threads
            .iter()
            .filter(|&&cpu| self.pool.contains(cpu))
            .count()
    }

    fn cores(&self, cpus: &CpuSet) -> BTreeSet<usize> {
        cpus.iter()
            .filter_map(|cpu| self.core_of.get(&cpu).copied())
            .collect()
    }
}

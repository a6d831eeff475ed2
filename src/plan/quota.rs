//! How many tasks can be local, and with how many CPUs each.

use std::collections::BTreeMap;

use super::flow::{self, FlowDemand};

/// Trials that the search for the most local tasks may spend after its first, greedy answer. It is
/// a count and not a time, so that every task of a step arrives at the same plan.
const SEARCH_TRIALS: usize = 2000;

/// Tasks that have the same local NUMA nodes, and so can stand in for each other.
#[derive(Debug, Clone)]
pub(super) struct Class {
    pub nodes: Vec<usize>,
    pub tasks: Vec<usize>,
    /// How many of the tasks are still to get local CPUs.
    pub places: usize,
    /// Tasks that are local already. Where not all can be, a place is kept for each of these.
    pub kept_for: Vec<usize>,
    /// How many CPUs each place has.
    pub cpus_each: usize,
}

impl Class {
    /// Whether a place is left that this task may take.
    pub fn is_open_to(&self, task: usize) -> bool {
        self.places > self.kept_for.len() || (self.places > 0 && self.kept_for.contains(&task))
    }
}

/// Classes that compete for CPUs, directly or through one another.
#[derive(Debug, Clone)]
pub(super) struct Group(pub Vec<Class>);

/// Sorts tasks into groups by their local NUMA nodes. A task with none is left out.
pub(super) fn groups(local: &[Vec<usize>]) -> Vec<Group> {
    let mut classes: BTreeMap<&[usize], Vec<usize>> = BTreeMap::new();
    for (task, nodes) in local
        .iter()
        .enumerate()
        .filter(|(_, nodes)| !nodes.is_empty())
    {
        classes.entry(nodes).or_default().push(task);
    }
    let mut groups: Vec<Group> = Vec::new();
    for (nodes, tasks) in classes {
        let overlaps = |class: &Class| class.nodes.iter().any(|node| nodes.contains(node));
        let competes = |group: &mut Group| group.0.iter().any(overlaps);
        let mut merged: Vec<Class> = groups
            .extract_if(.., competes)
            .flat_map(|group| group.0)
            .collect();
        merged.push(Class {
            nodes: nodes.to_vec(),
            places: tasks.len(),
            tasks,
            kept_for: Vec::new(),
            cpus_each: 0,
        });
        merged.sort_by_key(|class| (class.nodes.len(), class.tasks[0]));
        groups.push(Group(merged));
    }
    groups
}

impl Group {
    /// Where the open places' CPUs can come from, or the classes that cannot all be served.
    pub fn route(&self, supply: &[usize]) -> Result<Vec<Vec<usize>>, Vec<usize>> {
        let demands = Vec::from_iter(self.0.iter().map(|class| FlowDemand {
            nodes: &class.nodes,
            cpus: class.places * class.cpus_each,
        }));
        flow::route(&demands, supply)
    }

    /// For `strict`: gives every task `need`, then raises all evenly towards `share`. The error
    /// lists tasks whose needs cannot all be met.
    pub fn fill_evenly(
        &mut self,
        supply: &[usize],
        need: usize,
        share: usize,
    ) -> Result<(), Vec<usize>> {
        for class in &mut self.0 {
            class.cpus_each = need;
        }
        if let Err(short) = self.route(supply) {
            let mut tasks: Vec<usize> = short
                .iter()
                .flat_map(|&class| self.0[class].tasks.clone())
                .collect();
            tasks.sort_unstable();
            return Err(tasks);
        }
        let mut rising: Vec<usize> = (0..self.0.len()).collect();
        let mut level = need;
        // A lone class competes with nobody, so it can rise at once as far as its NUMA nodes allow.
        if let [only] = &mut self.0[..] {
            let room: usize = only.nodes.iter().map(|&node| supply[node]).sum();
            only.cpus_each = (room / only.places).min(share).max(need);
            return Ok(());
        }
        while level < share && !rising.is_empty() {
            for &class in &rising {
                self.0[class].cpus_each = level + 1;
            }
            let Err(short) = self.route(supply) else {
                level += 1;
                continue;
            };
            // The classes that have run out of CPUs stop together, so that neighbours end up equal.
            for &class in &rising {
                self.0[class].cpus_each = level;
            }
            rising.retain(|class| !short.contains(class));
        }
        Ok(())
    }

    /// For `auto`: sets each class's places so that as many tasks as possible get `share` local CPUs.
    pub fn fill_most(&mut self, supply: &[usize], share: usize) {
        let room = |nodes: &[usize]| nodes.iter().map(|&node| supply[node]).sum::<usize>() / share;
        let limit = |class: &Class| class.tasks.len().min(room(&class.nodes));
        let limits: Vec<usize> = self.0.iter().map(limit).collect();
        let mut nodes = Vec::from_iter(self.0.iter().flat_map(|it| it.nodes.clone()));
        nodes.sort_unstable();
        nodes.dedup();
        for class in &mut self.0 {
            class.places = 0;
            class.cpus_each = share;
        }
        let mut search = Search {
            supply,
            limits,
            ceiling: room(&nodes),
            best: None,
            trials: SEARCH_TRIALS,
        };
        search.visit(self, 0, 0);
        let (_, places) = search.best.unwrap_or_default();
        for (class, places) in self.0.iter_mut().zip(places) {
            class.places = places;
        }
    }
}

/// Branch and bound over the number of local tasks in each class.
struct Search<'a> {
    supply: &'a [usize],
    /// The most places that each class could have on its own.
    limits: Vec<usize>,
    /// The most places that the whole group could have.
    ceiling: usize,
    /// The best answer so far: the total of places, and the places of each class.
    best: Option<(usize, Vec<usize>)>,
    /// How many trials are left.
    trials: usize,
}

impl Search<'_> {
    fn visit(&mut self, group: &mut Group, class: usize, so_far: usize) {
        if class == group.0.len() {
            self.best = Some((so_far, group.0.iter().map(|class| class.places).collect()));
            return;
        }
        let later: usize = self.limits[class + 1..].iter().sum();
        for places in (0..=self.limits[class]).rev() {
            if let Some((best, _)) = &self.best {
                if self.trials == 0 || (so_far + places + later).min(self.ceiling) <= *best {
                    break;
                }
                self.trials -= 1;
            }
            group.0[class].places = places;
            if group.route(self.supply).is_ok() {
                self.visit(group, class + 1, so_far + places);
            }
        }
        group.0[class].places = 0;
    }
}

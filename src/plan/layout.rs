//! Which CPUs of one NUMA node each of its tasks gets. Cores are split only where they must be.

use std::cmp::Reverse;

/// A task's claim on the NUMA node.
pub(super) struct Claim {
    pub cpus: usize,
    /// The cores of its GPUs' slices, as positions in the NUMA node's list.
    pub slice: Vec<usize>,
    /// Whether the CPUs are expected to fit in `slice`.
    pub in_slice: bool,
}

/// Serves the claims from `cores`, each given as its threads in the pool. The claims must not add
/// up to more threads than there are.
pub(super) fn lay_out(cores: &[Vec<u32>], claims: &[Claim]) -> Vec<Vec<u32>> {
    let attempt = |splits| {
        CoreAllocator {
            cores,
            used: vec![0; cores.len()],
            splits,
        }
        .serve(claims)
    };
    if let Some(whole) = attempt(0) {
        return whole;
    }
    // Search for the fewest splits that serve every claim. One split for each thread is always enough.
    let mut too_few = 0;
    let mut enough: usize = cores.iter().map(Vec::len).sum();
    let mut best = attempt(enough);
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        match attempt(middle) {
            None => too_few = middle,
            found => {
                best = found;
                enough = middle;
            }
        }
    }
    best.expect("the passes never promise more CPUs than a NUMA node has")
}

/// Hands out the threads of one NUMA node's cores.
struct CoreAllocator<'a> {
    cores: &'a [Vec<u32>],
    /// How many threads of each core are taken.
    used: Vec<usize>,
    /// How many more times a task may move onto a core that another has.
    splits: usize,
}

impl CoreAllocator<'_> {
    fn serve(mut self, claims: &[Claim]) -> Option<Vec<Vec<u32>>> {
        // First the claims that fit in their own slices.
        let mut served = Vec::with_capacity(claims.len());
        for claim in claims {
            served.push(if claim.in_slice {
                self.take(&claim.slice, claim.cpus)
            } else {
                None
            });
        }
        // The other claims take any cores, starting with those of their slices.
        for (cpus, claim) in served.iter_mut().zip(claims) {
            if cpus.is_none() {
                let others =
                    (0..self.cores.len()).filter(|core| claim.slice.binary_search(core).is_err());
                let order: Vec<usize> = claim.slice.iter().copied().chain(others).collect();
                *cpus = Some(self.take(&order, claim.cpus)?);
            }
        }
        served.into_iter().collect()
    }

    /// Takes `wanted` threads from the cores in `order`, or nothing.
    fn take(&mut self, order: &[usize], mut wanted: usize) -> Option<Vec<u32>> {
        let free = |core: usize| self.cores[core].len() - self.used[core];
        let (mut fresh, shared): (Vec<usize>, Vec<usize>) = order
            .iter()
            .filter(|&&core| free(core) > 0)
            .partition(|&&core| self.used[core] == 0);
        let mut picks: Vec<(usize, usize)> = Vec::new();
        fresh.sort_by_key(|&core| Reverse(free(core)));
        fresh.retain(|&core| {
            let fits = free(core) <= wanted;
            if fits {
                wanted -= free(core);
                picks.push((core, free(core)));
            }
            !fits
        });
        let mut splits = self.splits;
        if wanted > 0 {
            // Part of a core is still wanted. Splits are spent early, on tasks that need just one.
            let beside = shared
                .iter()
                .find(|&&core| splits > 0 && free(core) >= wanted);
            let sources = match beside.or_else(|| fresh.iter().min_by_key(|&&core| free(core))) {
                Some(core) => std::slice::from_ref(core),
                None => &shared,
            };
            for &core in sources {
                let count = wanted.min(free(core));
                if count > 0 {
                    if self.used[core] > 0 {
                        splits = splits.checked_sub(1)?;
                    }
                    picks.push((core, count));
                    wanted -= count;
                }
            }
        }
        if wanted > 0 {
            return None;
        }
        self.splits = splits;
        let mut cpus = Vec::new();
        for (core, count) in picks {
            cpus.extend(&self.cores[core][self.used[core]..][..count]);
            self.used[core] += count;
        }
        Some(cpus)
    }
}

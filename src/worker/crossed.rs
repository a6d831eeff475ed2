//! Finds far threads that block each other, because each runs on a core that another one needs.
//!
//! None of them would ever see an idle near core. Open MPI's default binding starts ranks like that on some
//! machines, and so does chance in a job that has just one core for each rank.

use crate::sys::CpuSet;

/// A far thread for which no near core is idle.
pub struct Blocked {
    /// The CPUs of the core that it runs on.
    pub core: CpuSet,
    /// The near CPUs that it may be moved to.
    pub wanted: CpuSet,
}

/// Pairs of positions: a thread, and the thread whose core it is to take. The pairs form closed rings, so
/// every core that gains a thread also loses one.
pub fn exchanges(threads: &[Blocked]) -> Vec<(usize, usize)> {
    let mut pairs = Vec::new();
    let mut is_done = vec![false; threads.len()];
    for start in 0..threads.len() {
        if is_done[start] {
            continue;
        }
        // Each thread of the path wants the core of the next.
        let mut path = vec![start];
        while let Some(&last) = path.last() {
            let is_wanted = |&other: &usize| {
                !is_done[other] && threads[last].wanted.intersects(&threads[other].core)
            };
            let Some(next) = (0..threads.len()).find(is_wanted) else {
                is_done[last] = true;
                path.pop();
                continue;
            };
            let Some(first) = path.iter().position(|&it| it == next) else {
                path.push(next);
                continue;
            };
            let ring = path.split_off(first);
            for (position, &thread) in ring.iter().enumerate() {
                pairs.push((thread, ring[(position + 1) % ring.len()]));
                is_done[thread] = true;
            }
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_closed_rings_are_exchanged() {
        // Thread n runs on CPU n. Each list is what one thread wants.
        for (wanted, expected) in [
            ("1 0", vec![(0, 1), (1, 0)]),
            ("1 2 0", vec![(0, 1), (1, 2), (2, 0)]),
            ("1 2 9", vec![]),
            ("1 2 1", vec![(1, 2), (2, 1)]),
            ("1-2 9 0", vec![(0, 2), (2, 0)]),
            ("2-3 2-3 0-1 0-1", vec![(0, 2), (2, 0), (1, 3), (3, 1)]),
        ] {
            let thread = |(cpu, list): (u32, &str)| Blocked {
                core: CpuSet::from_iter([cpu]),
                wanted: list.parse().unwrap(),
            };
            let threads = Vec::from_iter((0..).zip(wanted.split(' ')).map(thread));
            assert_eq!(exchanges(&threads), expected, "{wanted}");
        }
    }
}

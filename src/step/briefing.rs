//! What root learns between the fork and the tasks' release, and tells them.

use crate::cpuset::CpuSet;
use crate::plan::Offer;

/// The step's CPUs, as root found and left them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Briefing {
    /// The CPUs that Slurm gave each task.
    pub given: Vec<CpuSet>,
    /// The CPUs that each has after any trade. Under `report`, those that it would have.
    pub held: Vec<CpuSet>,
    /// The step's cpuset, likewise, if Slurm set one.
    pub cpuset: Option<CpuSet>,
    /// What the step could trade for, if it is allowed to.
    pub offer: Option<Offer>,
    /// Whether the step's cpuset was rewritten.
    pub moved: bool,
    /// Whether that was a trade of its own, or under `report` would have been.
    pub traded: bool,
}

impl Briefing {
    /// The most words that [`Briefing::encode`] gives for this many tasks.
    pub fn capacity(tasks: usize) -> usize {
        2 + (2 * tasks + 3) * (1 + crate::limits::CPUS as usize / 64)
    }

    /// As words for the shared page: flags, the task count, then each set after its length.
    pub fn encode(&self) -> Vec<u64> {
        let (offer, cpuset) = (
            self.offer.clone().unwrap_or_default(),
            self.cpuset.clone().unwrap_or_default(),
        );
        let flags = [
            self.moved,
            self.traded,
            offer.job_is_fixed,
            offer.keep_local,
        ];
        let mut words = vec![
            flags
                .iter()
                .rev()
                .fold(0, |bits, &flag| bits << 1 | u64::from(flag)),
            self.given.len() as u64,
        ];
        for set in [&cpuset, &offer.step, &offer.job]
            .into_iter()
            .chain(&self.given)
            .chain(&self.held)
        {
            words.push(set.words().len() as u64);
            words.extend(set.words());
        }
        words
    }

    /// The reverse of [`Briefing::encode`].
    pub fn decode(words: &[u64]) -> Option<Self> {
        let (&[flags, tasks], mut rest) = words.split_first_chunk()?;
        let mut next = || {
            let (&length, tail) = rest.split_first()?;
            let (set, tail) = tail.split_at_checked(usize::try_from(length).ok()?)?;
            rest = tail;
            Some(CpuSet::from_words(set.to_vec()))
        };
        let flag = |bit: u32| flags >> bit & 1 == 1;
        let (cpuset, step, job) = (next()?, next()?, next()?);
        Some(Self {
            given: (0..tasks).map(|_| next()).collect::<Option<_>>()?,
            held: (0..tasks).map(|_| next()).collect::<Option<_>>()?,
            cpuset: (!cpuset.is_empty()).then_some(cpuset),
            offer: (!job.is_empty()).then(|| Offer {
                step,
                job,
                job_is_fixed: flag(2),
                keep_local: flag(3),
            }),
            moved: flag(0),
            traded: flag(1),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_survives_the_page_and_a_cut_one_is_refused() {
        let set = |text: &str| text.parse::<CpuSet>().unwrap();
        let offer = Offer {
            step: set("0-3"),
            job: set("0-2559"),
            job_is_fixed: false,
            keep_local: true,
        };
        let briefing = Briefing {
            given: vec![set("0"), set("")],
            held: vec![set("2000"), set("1")],
            cpuset: None,
            offer: Some(offer),
            moved: true,
            traded: false,
        };
        let words = briefing.encode();
        assert_eq!(Briefing::decode(&words), Some(briefing));
        assert_eq!(Briefing::decode(&words[..words.len() - 1]), None);
    }
}

//! A job's core map on one node, as a new step finds it.

use std::collections::BTreeMap;

use super::{CoreRecord, CoreRecordError, Moves};
use crate::sys::CpuSet;

/// Another live step of the job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Sibling {
    /// It is where this says.
    Known(CoreRecord),
    /// Its record cannot be read, but the kernel says that it runs on these CPUs.
    Unreadable(CpuSet),
}

impl Sibling {
    /// A step with this record, and what is wrong with that. Without one that can be read, it is on
    /// its cpuset: where Slurm put it, unless it `may_have_moved`.
    pub fn read(
        record: Option<&str>,
        may_have_moved: bool,
        cpuset: impl FnOnce() -> CpuSet,
    ) -> (Self, Option<CoreRecordError>) {
        match record.map(str::parse) {
            Some(Ok(record)) => (Self::Known(record), None),
            None if !may_have_moved => (Self::Known(CoreRecord::unmoved(cpuset())), None),
            other => (Self::Unreadable(cpuset()), other.and_then(Result::err)),
        }
    }

    /// The process id of its slurmstepd, if that is known.
    pub fn slurmstepd(&self) -> Option<u32> {
        match self {
            Self::Known(record) => Some(record.slurmstepd),
            Self::Unreadable(_) => None,
        }
    }
}

/// What the job's other live steps hold.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CoreMap {
    /// The job's CPUs on the node.
    pub(super) job: CpuSet,
    /// The CPUs that Slurm gave the steps that claim cores.
    pub(super) given: CpuSet,
    /// Where those are.
    pub(super) moves: Moves,
    /// The CPUs that such steps run on. The others are idle.
    pub(super) claimed: CpuSet,
    /// Those of them that only a step with an unreadable record runs on. It may have `--overlap`,
    /// and then Slurm hands out as many CPUs as if they were idle.
    pub(super) unrecorded: CpuSet,
    /// Those of them that records disagree about, as they can while steps go without the lock.
    disputed: CpuSet,
    /// The CPUs that `--overlap` steps run on.
    pub(super) overlapped: CpuSet,
    /// The CPUs that a step runs on although Slurm did not give them to it.
    pub(super) taken: CpuSet,
    /// The slices of the GPUs that have a step already.
    pub(super) served: CpuSet,
}

impl CoreMap {
    /// The map of a job with these CPUs and other live steps.
    pub fn new(job: &CpuSet, siblings: &[Sibling]) -> Self {
        Self::by(job, siblings, |record| &record.moves)
    }

    /// The map as it would be, had the steps under `report` moved.
    pub(super) fn as_reported(job: &CpuSet, siblings: &[Sibling]) -> Self {
        Self::by(job, siblings, |record| &record.reported)
    }

    fn by(job: &CpuSet, siblings: &[Sibling], moves_of: fn(&CoreRecord) -> &Moves) -> Self {
        let mut map = Self {
            job: job.clone(),
            ..Self::default()
        };
        let mut pairs = BTreeMap::new();
        for sibling in siblings {
            match sibling {
                // Slurm keeps no step apart from one that has the whole job.
                Sibling::Known(CoreRecord { given: cpus, .. }) | Sibling::Unreadable(cpus)
                    if job.is_subset(cpus) => {}
                Sibling::Unreadable(cpus) => map.unrecorded |= cpus,
                Sibling::Known(record) => {
                    let held = moves_of(record).apply(&record.given);
                    map.taken |= &(&held - &record.given);
                    map.served |= &record.slices;
                    if record.overlaps {
                        map.overlapped |= &held;
                    } else {
                        for cpu in record.given.iter() {
                            let real = moves_of(record).of(cpu);
                            match pairs.insert(cpu, real) {
                                Some(other) if other != real => map.disputed.extend([other, real]),
                                None if map.claimed.contains(real) => map.disputed.insert(real),
                                _ => {}
                            }
                        }
                        map.claimed |= &held;
                        map.given |= &record.given;
                    }
                }
            }
        }
        map.moves = pairs.into_iter().collect();
        map.unrecorded = &map.unrecorded - &map.claimed;
        map.claimed |= &map.unrecorded;
        map.taken |= &map.unrecorded;
        map
    }

    /// The job's CPUs that no step claims.
    pub(super) fn idle(&self) -> CpuSet {
        &self.job - &self.claimed
    }

    /// Whether a step with this record would break the map: by running on a core of a step that
    /// Slurm keeps it apart from, or away from a step that Slurm lets it share a core with.
    pub fn clashes_with(&self, record: &CoreRecord) -> bool {
        let clashes = |cpu: u32| {
            let real = record.moves.of(cpu);
            match self.given.contains(cpu) {
                true => self.moves.of(cpu) != real || self.disputed.contains(real),
                false => self.claimed.contains(real),
            }
        };
        !record.overlaps && !self.job.is_subset(&record.given) && record.given.iter().any(clashes)
    }
}

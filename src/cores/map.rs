//! A job's core map on one node, as a new step finds it.

use std::collections::BTreeMap;

use super::{CoreRecord, CoreRecordError, Moves};
use crate::sys::CpuSet;

/// Another live step of the job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Sibling {
    /// A step that runs where this record says.
    Known(CoreRecord),
    /// Its record cannot be read, but the kernel says that it runs on these CPUs.
    Unreadable(CpuSet),
}

impl Sibling {
    /// Parses a step's record, and also returns the error if the record is unreadable. A step without a
    /// readable record is taken to run on its cpuset. If it has no record at all and `may_have_moved` is false,
    /// that cpuset is known to be the one that Slurm gave it.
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
    /// Where the CPUs of `given` have moved to.
    pub(super) moves: Moves,
    /// The CPUs that the steps that claim cores really run on. The job's other CPUs are idle.
    pub(super) claimed: CpuSet,
    /// The claimed CPUs on which only a step with an unreadable record runs. That step may have `--overlap`,
    /// and then Slurm hands out CPUs as if these were idle.
    pub(super) unrecorded: CpuSet,
    /// The claimed CPUs that records disagree about. That can happen when steps choose without the job's lock.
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
        Self::build(job, siblings, |record| &record.moves)
    }

    /// The map as it would be, had the steps under `report` moved.
    pub(super) fn as_reported(job: &CpuSet, siblings: &[Sibling]) -> Self {
        Self::build(job, siblings, |record| &record.reported)
    }

    fn build(job: &CpuSet, siblings: &[Sibling], moves_of: fn(&CoreRecord) -> &Moves) -> Self {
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

    /// Whether a step with this record would break the map. It would if it ran on a core of a step that Slurm
    /// keeps it apart from, or if it did not follow a step that Slurm gave the same core.
    pub fn clashes_with(&self, record: &CoreRecord) -> bool {
        let clashes = |cpu: u32| {
            let real = record.moves.of(cpu);
            if self.given.contains(cpu) {
                self.moves.of(cpu) != real || self.disputed.contains(real)
            } else {
                self.claimed.contains(real)
            }
        };
        !record.overlaps && !self.job.is_subset(&record.given) && record.given.iter().any(clashes)
    }
}

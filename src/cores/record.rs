//! One step's part of its job's core map, and the line of text that holds it.
//!
//! ```text
//! 1 given=0-1 moves=0>4,1>5 overlaps=false slices=4-5 reported=0>4,1>5 slurmstepd=412
//! ```
//!
//! The first field is the format's version. Steps stay apart during an upgrade only if each release can read
//! the records of the release before it.

use std::fmt;
use std::str::FromStr;

use super::Moves;
use crate::sys::{CpuSet, quoted};

const VERSION: &str = "1";

/// Where one step runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CoreRecord {
    /// The CPUs that Slurm gave it.
    pub given: CpuSet,
    /// Where the CPUs of `given` have moved to.
    pub moves: Moves,
    /// Whether it was started with `--overlap`, and so claims no core.
    pub overlaps: bool,
    /// The slices of its GPUs. No other GPU will ask for the cores of these slices that the step leaves idle.
    pub slices: CpuSet,
    /// Under `report`, where `auto` would have moved it. Otherwise the same as `moves`.
    pub reported: Moves,
    /// The process id of its slurmstepd, which outlives the tasks. 0 if it is not known.
    pub slurmstepd: u32,
}

/// Text that is not a record.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CoreRecordError {
    /// Another release wrote it.
    #[error("its version is {0}, and this plugin reads {VERSION}")]
    Version(String),
    /// A field is missing or wrong.
    #[error("{0} is damaged")]
    Damaged(String),
}

impl CoreRecord {
    /// For a step that runs where Slurm put it.
    pub fn unmoved(given: CpuSet) -> Self {
        Self {
            given,
            ..Self::default()
        }
    }

    /// The CPUs that it runs on.
    pub fn held(&self) -> CpuSet {
        self.moves.apply(&self.given)
    }

    /// The record, if it moves only the step's own CPUs and never moves two of them to the same CPU.
    fn checked(self) -> Option<Self> {
        let moves_its_own = self
            .moves
            .pairs()
            .all(|(from, _)| self.given.contains(from));
        let is_sound = moves_its_own && self.held().len() == self.given.len();
        is_sound.then_some(self)
    }
}

/// `1 given=0-1 moves=0>6,1>7 overlaps=false slices=6-7 reported=0>6,1>7 slurmstepd=412`.
impl fmt::Display for CoreRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{VERSION} given={} moves={} overlaps={} slices={} reported={} slurmstepd={}",
            self.given, self.moves, self.overlaps, self.slices, self.reported, self.slurmstepd
        )
    }
}

/// A later release may add fields at the end without a new version.
impl FromStr for CoreRecord {
    type Err = CoreRecordError;

    fn from_str(text: &str) -> Result<Self, CoreRecordError> {
        let mut fields = text.split(' ');
        let version = fields.next().unwrap_or_default();
        if version != VERSION {
            return Err(CoreRecordError::Version(quoted(version)));
        }
        let mut value = |name: &str| fields.next()?.strip_prefix(name)?.strip_prefix('=');
        let mut read = || {
            Self {
                given: value("given")?.parse().ok()?,
                moves: value("moves")?.parse().ok()?,
                overlaps: value("overlaps")?.parse().ok()?,
                slices: value("slices")?.parse().ok()?,
                reported: value("reported")?.parse().ok()?,
                slurmstepd: value("slurmstepd")?.parse().ok()?,
            }
            .checked()
        };
        read().ok_or_else(|| CoreRecordError::Damaged(quoted(text)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str =
        "1 given=0-3 moves=0>6,1>7 overlaps=false slices=6-7 reported=0>6,1>7 slurmstepd=412";

    #[test]
    fn version_1_reads_and_prints_as_documented() {
        let record: CoreRecord = LINE.parse().unwrap();
        assert_eq!(record.held().to_string(), "2-3,6-7");
        assert_eq!(record.to_string(), LINE);
        assert_eq!(format!("{LINE} later=field").parse(), Ok(record));
    }

    #[test]
    fn a_cut_future_or_impossible_record_is_an_error() {
        let future = LINE.replacen('1', "2", 1).parse::<CoreRecord>();
        assert_eq!(future, Err(CoreRecordError::Version("\"2\"".into())));
        for bad in [
            &LINE[..40],
            &LINE.replacen("1>7", "1>6", 1),
            &LINE.replacen("1>7", "1>2", 1),
            &LINE.replacen("1>7", "9>7", 1),
        ] {
            let error = bad.parse::<CoreRecord>().unwrap_err();
            assert!(matches!(error, CoreRecordError::Damaged(_)), "{bad}");
        }
    }
}

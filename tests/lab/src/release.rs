//! The Slurm releases under test.

use std::fmt;

/// A Slurm release, as a Debian release packages it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    /// From Debian 12.
    V22_05,
    /// From Debian 13.
    V24_11,
}

impl Release {
    /// Oldest first.
    pub const ALL: [Self; 2] = [Self::V22_05, Self::V24_11];

    /// The one that `LAB_RELEASE` names, or all.
    pub fn selected() -> Vec<Self> {
        let Some(wanted) = crate::host::setting("LAB_RELEASE") else {
            return Self::ALL.to_vec();
        };
        let found = Self::ALL
            .into_iter()
            .find(|release| release.to_string() == wanted);
        vec![found.unwrap_or_else(|| panic!("LAB_RELEASE={wanted}: use 22.05 or 24.11"))]
    }

    pub(crate) fn suite(self) -> &'static str {
        match self {
            Self::V22_05 => "bookworm",
            Self::V24_11 => "trixie",
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V22_05 => "22.05",
            Self::V24_11 => "24.11",
        })
    }
}

//! The Slurm releases under test: Debian's two, or the one that `LAB_SLURM` names.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::host::setting;

/// A Slurm release: a year and a month. Compare with `>=`, since the lab can run any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

/// The prefix that `LAB_SLURM` names, and the release installed there.
static OWN: LazyLock<Option<(PathBuf, Release)>> = LazyLock::new(|| {
    let prefix = PathBuf::from(setting("LAB_SLURM")?);
    // Unlike srun, slurmd answers without a slurm.conf.
    let output = Command::new(prefix.join("sbin/slurmd")).arg("-V").output();
    let release = output.as_ref().ok().and_then(|output| {
        let text = String::from_utf8_lossy(&output.stdout);
        let mut numbers = text.split([' ', '.']).filter_map(|it| it.parse().ok());
        Some(Release(numbers.next()?, numbers.next()?))
    });
    match release {
        Some(release) if prefix.is_absolute() => Some((prefix, release)),
        _ => panic!("LAB_SLURM={prefix:?} is not the --prefix of an installed Slurm: {output:?}"),
    }
});

impl Release {
    /// From Debian 12.
    pub const V22_05: Self = Self(22, 5);
    /// From Debian 13.
    pub const V24_11: Self = Self(24, 11);
    /// Those that Debian packages, oldest first.
    pub const ALL: [Self; 2] = [Self::V22_05, Self::V24_11];

    /// The releases that a test for all of them runs on.
    pub fn selected() -> Vec<Self> {
        Self::ALL.into_iter().filter_map(Self::runs_as).collect()
    }

    /// The value of a plugin's `plugin_version` that this release accepts.
    pub fn number(self) -> u32 {
        self.0 << 16 | self.1 << 8
    }

    /// What a test that asks for this release runs on, if it runs. The Slurm of `LAB_SLURM` takes
    /// the place of 24.11, and is then the only one.
    pub(crate) fn runs_as(self) -> Option<Self> {
        if let Some((_, own)) = *OWN {
            return (self == Self::V24_11).then_some(own);
        }
        let Some(wanted) = setting("LAB_RELEASE") else {
            return Some(self);
        };
        assert!(
            Self::ALL.iter().any(|it| it.to_string() == wanted),
            "LAB_RELEASE={wanted}: use 22.05 or 24.11, or give another Slurm's prefix in LAB_SLURM"
        );
        (self.to_string() == wanted).then_some(self)
    }

    /// Where it is installed on the host, unless it comes with the guest's disk image.
    pub(crate) fn prefix(self) -> Option<PathBuf> {
        let (prefix, own) = OWN.as_ref()?;
        (*own == self).then(|| prefix.clone())
    }

    /// The Debian release of its guest.
    pub(crate) fn suite(self) -> &'static str {
        if self == Self::V22_05 && self.prefix().is_none() {
            "bookworm"
        } else {
            "trixie"
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{:02}", self.0, self.1))
    }
}

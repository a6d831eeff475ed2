//! The Slurm releases that the plugin has been checked against.
//!
//! [`CHECKED`] is the only list of them. The plugin's file carries a copy, which the packages and
//! `doctor` read.

use std::fmt;

/// A Slurm release: a year and a month. Slurm loads a plugin only if the plugin declares Slurm's own release.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

/// Each checked release, oldest first, with the `API_CURRENT` of its `META` file.
/// docs/testing.md says what to check before adding one.
pub const CHECKED: [(Release, u32); 9] = [
    (Release(22, 5), 38),
    (Release(23, 2), 39),
    (Release(23, 11), 40),
    (Release(24, 5), 41),
    (Release(24, 11), 42),
    (Release(25, 5), 43),
    (Release(25, 11), 44),
    (Release(26, 5), 45),
    (Release(26, 11), 46),
];

/// The section of the plugin's file that names the releases that it serves, as text:
/// `22.05 23.02 `. A pinned plugin names one.
pub const SECTION: &str = ".slurm_releases";

impl Release {
    /// From `24.11` or `24.11.5`. It is `const` so that a build can read `SLURM_VERSION`.
    pub const fn parse(text: &str) -> Option<Self> {
        const fn number(tens: u8, ones: u8) -> u32 {
            ((tens - b'0') * 10 + (ones - b'0')) as u32
        }
        match *text.as_bytes() {
            [
                a @ b'0'..=b'9',
                b @ b'0'..=b'9',
                b'.',
                c @ b'0'..=b'9',
                d @ b'0'..=b'9',
                ref rest @ ..,
            ] if matches!(rest, [] | [b'.', ..]) => Some(Self(number(a, b), number(c, d))),
            _ => None,
        }
    }

    /// The checked release whose `slurm_api_version()` returns this.
    pub fn of_api(version: i64) -> Option<Self> {
        let (release, _) = CHECKED
            .into_iter()
            .find(|&(_, api)| i64::from(api) == version >> 16)?;
        Some(release)
    }

    /// The release that a later `slurm_api_version()` should mean. Slurm has raised that number by
    /// one with each release, and releases each May and November.
    fn expected_for_api(version: i64) -> Option<Self> {
        let (newest, its_api) = CHECKED[CHECKED.len() - 1];
        let count = u8::try_from((version >> 16) - i64::from(its_api)).ok()?;
        let next = |Self(year, month), _| match month {
            11 => Self(year + 1, 5),
            _ => Self(year, 11),
        };
        Some((0..count).fold(newest, next))
    }

    /// Whether it is in [`CHECKED`].
    pub fn is_checked(self) -> bool {
        CHECKED.iter().any(|&(release, _)| release == self)
    }

    /// The release of a plugin with this `plugin_version`.
    pub const fn of_number(number: u32) -> Self {
        Self(number >> 16 & 0xff, number >> 8 & 0xff)
    }

    /// The value of a plugin's `plugin_version` that this release accepts.
    pub const fn number(self) -> u32 {
        self.0 << 16 | self.1 << 8
    }

    /// Its entry in [`SECTION`].
    pub const fn entry(self) -> [u8; 6] {
        const fn digit(number: u32) -> u8 {
            b'0' + (number % 10) as u8
        }
        let Self(year, month) = self;
        [
            digit(year / 10),
            digit(year),
            b'.',
            digit(month / 10),
            digit(month),
            b' ',
        ]
    }

    /// The releases in the bytes of a plugin's [`SECTION`], or `None` if it holds anything else.
    pub fn in_section(bytes: &[u8]) -> Option<Vec<Self>> {
        let words = str::from_utf8(bytes).ok()?.split_whitespace();
        words.map(Self::parse).collect()
    }
}

/// How the plugin behaves under the Slurm that loads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PluginState {
    /// It declares this release, and does its work.
    Active(Release),
    /// It declares this release, which is later than any that it knows, and does nothing but accept its option.
    Passive(Release),
}

impl PluginState {
    /// `api` is Slurm's `slurm_api_version()`. `ask` is a more expensive way to find Slurm's release, and is
    /// called only if `api` does not tell the release. If neither tells it, the plugin declares a guess. If the
    /// guess is wrong, Slurm declines the plugin, just as it does when this returns `None`.
    pub fn of(
        pinned: Option<Release>,
        api: Option<i64>,
        ask: impl FnOnce() -> Option<Release>,
    ) -> Option<Self> {
        let checked = api.and_then(Release::of_api);
        let (_, newest_api) = CHECKED[CHECKED.len() - 1];
        let is_later = api.is_none_or(|api| api >> 16 > i64::from(newest_api));
        let host = if is_later {
            ask().or(api.and_then(Release::expected_for_api))
        } else {
            checked
        };
        match (pinned, host) {
            (Some(pinned), Some(host)) if host > pinned => Some(Self::Passive(host)),
            (Some(pinned), _) => Some(Self::Active(pinned)),
            (None, _) => checked.map(Self::Active).or(host.map(Self::Passive)),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_read_with_or_without_its_patch_level() {
        assert_eq!(Release::parse("22.05"), Some(Release(22, 5)));
        assert_eq!(Release::parse("24.11.5-1"), Some(Release(24, 11)));
        for text in ["", "24", "24.1", "24.115", "2411", "v24.11", "24.1x"] {
            assert_eq!(Release::parse(text), None, "{text:?}");
        }
    }

    /// 21.08 has API 37.
    #[test]
    fn only_a_checked_api_names_a_release() {
        assert_eq!(Release::of_api(0x26_0000), Some(Release(22, 5)));
        assert_eq!(Release::of_api(0x2a_0001), Some(Release(24, 11)));
        for unchecked in [-1, 0, 0x25_0000, 0x63_0000] {
            assert_eq!(Release::of_api(unchecked), None);
        }
    }

    #[test]
    fn the_section_gives_back_what_was_put_in() {
        let releases = CHECKED.map(|(release, _)| release);
        let section = releases.map(Release::entry).concat();
        assert!(section.starts_with(b"22.05 23.02 "));
        assert_eq!(Release::in_section(&section).unwrap(), releases);
        assert_eq!(Release::in_section(b"22.05 \xff"), None);
    }

    #[test]
    fn only_a_later_slurm_gets_a_passive_plugin() {
        use PluginState::{Active, Passive};
        let (old, now, next) = (Release(22, 5), Release(24, 11), Release(31, 5));
        for (pinned, api, asked, expected) in [
            (None, 42, None, Some(Active(now))),
            (None, 55, Some(next), Some(Passive(next))),
            (None, 47, None, Some(Passive(Release(27, 5)))),
            (None, 50, None, Some(Passive(Release(28, 11)))),
            (None, 37, Some(Release(21, 8)), None),
            (Some(old), 42, None, Some(Passive(now))),
            (Some(now), 38, None, Some(Active(now))),
            (Some(next), 55, Some(next), Some(Active(next))),
        ] {
            assert_eq!(PluginState::of(pinned, Some(api << 16), || asked), expected);
        }
    }
}

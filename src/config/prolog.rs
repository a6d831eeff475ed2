//! The `[prolog]` table.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::health::{Check, Level};

/// The `[prolog]` table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PrologSettings {
    /// What a finding at the level `refuse` does.
    pub action: Action,
    /// The levels that differ from the built-in ones.
    pub levels: BTreeMap<Check, Level>,
}

/// The value of `action`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Drains the node and fails the job.
    #[default]
    Refuse,
    /// Only warns.
    Report,
}

impl PrologSettings {
    /// A check's level at this site, before `action` has its say.
    pub fn level(&self, check: Check) -> Level {
        self.levels.get(&check).copied().unwrap_or(check.level())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Site;

    #[test]
    fn a_level_replaces_only_its_own_check() {
        let site = Site::parse("[prolog.levels]\nacs-redirect = \"refuse\"\n").unwrap();
        assert_eq!(site.prolog.level(Check::AcsRedirect), Level::Refuse);
        assert_eq!(site.prolog.level(Check::IommuFaults), Level::Warn);
        assert_eq!(site.prolog.action, Action::Refuse);
    }

    #[test]
    fn every_check_is_set_by_the_name_that_it_prints_and_the_manual_gives() {
        let set = |name: &str| Site::parse(&format!("prolog.levels.{name} = 'off'"));
        let error = set("x").unwrap_err();
        let names: Vec<&str> = error.split('`').skip(3).step_by(2).collect();
        assert!(names.contains(&"iommu-peers"), "{error}");
        for name in names {
            let (check, _) = set(name).unwrap().prolog.levels.pop_first().unwrap();
            assert_eq!(check.to_string(), name);
            let manual = include_str!("../../docs/prolog.md");
            assert!(manual.contains(&format!("| `{name}` |")), "{name}");
        }
    }

    #[test]
    fn a_misspelt_word_names_its_line_and_the_valid_words() {
        for (text, valid) in [
            ("[prolog]\naction = \"repotr\"\n", "report"),
            ("[prolog.levels]\niommu-peer = \"warn\"\n", "iommu-peers"),
            ("[prolog.levels]\niommu-peers = \"fail\"\n", "refuse"),
        ] {
            let error = Site::parse(text).unwrap_err();
            assert!(error.starts_with("line 2: "), "{error}");
            assert!(error.contains(valid), "{error}");
        }
    }
}

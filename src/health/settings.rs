//! What a site makes of each check: the TOML's `[prolog]` table.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Check, Level};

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

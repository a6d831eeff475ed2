//! The `[prolog]` table.

use serde::Deserialize;

/// The `[prolog]` table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PrologSettings {}

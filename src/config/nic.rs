//! The `[nic]` table: which ports serve jobs, and the variables that name them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::template::Template;
use crate::node::{Fabric, Nic};
use crate::sys::quoted;

/// The `[nic]` table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct NicSettings {
    /// If not empty, only ports that match one of these patterns serve jobs.
    pub allow: Vec<String>,
    /// Ports that match one of these patterns never serve jobs.
    pub deny: Vec<String>,
    /// Variables to set for a task that has a NIC.
    pub env: BTreeMap<VariableName, Template>,
}

impl NicSettings {
    /// Whether a port may serve jobs. A pattern is tried on `mlx5_0`, `mlx5_0:1` and the PCI address.
    pub fn permits(&self, nic: &Nic) -> bool {
        let allowed = if self.allow.is_empty() {
            nic.fabric != Fabric::NvSwitchManagement
        } else {
            Self::lists(&self.allow, nic)
        };
        allowed && !Self::lists(&self.deny, nic)
    }

    /// Whether a variable of `[nic.env]` is right whichever GPU a task uses. A variable with a fixed value may
    /// switch on another variable of the same library, as `MPICH_OFI_NIC_POLICY` does. So it is node-wide only
    /// if all of that library's variables are.
    pub fn is_node_wide(&self, name: &VariableName) -> bool {
        let library = |name: &VariableName| name.0.split('_').next().map(str::to_owned);
        let is_fixed = self.env.get(name).is_some_and(Template::is_fixed);
        let counts =
            |other: &VariableName| other == name || (is_fixed && library(other) == library(name));
        let mut templates = self.env.iter().filter(|(other, _)| counts(other));
        templates.all(|(_, template)| template.is_node_wide())
    }

    /// Whether any of these patterns matches a port.
    pub(crate) fn lists(patterns: &[String], nic: &Nic) -> bool {
        if patterns.is_empty() {
            return false;
        }
        let names = [&nic.device, &nic.to_string(), &nic.pci.address.to_string()];
        patterns
            .iter()
            .any(|pattern| names.iter().any(|name| matches(pattern, name)))
    }

    /// Whether `allow` names a port without a wildcard, and so overrules every guess about it.
    pub(crate) fn names_exactly(&self, nic: &Nic) -> bool {
        self.allow.iter().any(|pattern| {
            Self::is_exact(pattern) && Self::lists(std::slice::from_ref(pattern), nic)
        })
    }

    /// Whether a pattern stands for one name only.
    pub(crate) fn is_exact(pattern: &str) -> bool {
        !pattern.bytes().any(|byte| matches!(byte, b'*' | b'?'))
    }
}

/// Matches the whole name, with `*` for any text and `?` for one character.
fn matches(pattern: &str, name: &str) -> bool {
    wildmatch::WildMatch::new(pattern).matches(name)
}

/// The name of an environment variable.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct VariableName(pub String);

impl TryFrom<String> for VariableName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        if starts_well && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            Ok(Self(name))
        } else {
            Err(format!("{} is not a variable name", quoted(&name)))
        }
    }
}

//! `[partitions]`, `[qos]`, `[accounts]` and `[users]`: a SPEC for each name.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Spec;

/// One of these four tables, by name.
pub type NamedSpecs = BTreeMap<String, NamedSpec>;

/// The SPEC for one name, or what is wrong with that SPEC. A mistake does not affect the other names.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(from = "TomlValue")]
pub struct NamedSpec(pub(super) Result<Spec, String>);

#[derive(Deserialize)]
#[serde(untagged)]
enum TomlValue {
    Text(String),
    Other(IgnoredAny),
}

impl From<TomlValue> for NamedSpec {
    fn from(value: TomlValue) -> Self {
        Self(match value {
            TomlValue::Text(text) => text.parse::<Spec>().map_err(|error| error.to_string()),
            TomlValue::Other(_) => {
                Err("put the words in one pair of quotes, and quote a name that has a dot".into())
            }
        })
    }
}

impl NamedSpec {
    /// The SPEC, unless it has a mistake.
    pub fn spec(&self) -> Option<&Spec> {
        self.0.as_ref().ok()
    }
}

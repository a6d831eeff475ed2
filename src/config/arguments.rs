//! The arguments on the plugin's line in plugstack.conf.

use std::path::PathBuf;

use super::{Sample, Spec, words};
use crate::sys::quoted;

/// The arguments after the plugin's path.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Arguments {
    /// `default=SPEC`.
    pub default: Spec,
    /// `sample=10%`.
    pub sample: Option<Sample>,
    /// `enforce=yes`.
    pub enforce: bool,
    /// `config=PATH`.
    pub config: Option<PathBuf>,
    /// `log=PATH`, with any `%n` still in it.
    pub log: Option<String>,
    /// `disable=yes`.
    pub disable: bool,
}

impl Arguments {
    /// Parses the arguments. The error names the bad one.
    pub fn parse<S: AsRef<str>>(arguments: &[S]) -> Result<Self, String> {
        let mut parsed = Self::default();
        for argument in arguments.iter().map(AsRef::as_ref) {
            let bad = |why: &str| format!("plugstack.conf argument {}: {why}", quoted(argument));
            let yes_or_no = |value: &str| {
                words::yes_or_no(&value.to_ascii_lowercase()).ok_or_else(|| bad("say yes or no"))
            };
            match argument.split_once('=') {
                Some(("default", spec)) => {
                    parsed.default = spec
                        .parse::<Spec>()
                        .map_err(|error| bad(&error.to_string()))?
                }
                Some(("sample", share)) => parsed.sample = Some(share.parse().map_err(bad)?),
                Some(("enforce", value)) => parsed.enforce = yes_or_no(value)?,
                Some(("disable", value)) => parsed.disable = yes_or_no(value)?,
                Some(("config", path)) if path.starts_with('/') => {
                    parsed.config = Some(path.into())
                }
                Some(("log", path)) if path.starts_with('/') => parsed.log = Some(path.into()),
                Some(("config" | "log", _)) => return Err(bad("the path must be absolute")),
                _ => {
                    return Err(bad(
                        "the arguments are default=, sample=, enforce=, config=, log= and disable=",
                    ));
                }
            }
        }
        Ok(parsed)
    }

    /// The file that `log=` names, with `%n` replaced by the node's name.
    pub fn log_file(&self, node: &str) -> Option<PathBuf> {
        Some(self.log.as_ref()?.replace("%n", node).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_argument_is_named() {
        for bad in [
            "junk",
            "sample=10",
            "enforce=maybe",
            "default=strct",
            "config=relative.toml",
            "log=relative.log",
        ] {
            assert!(Arguments::parse(&[bad]).unwrap_err().contains(bad));
        }
    }
}

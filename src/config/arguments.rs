//! The arguments on the plugin's line in plugstack.conf, and how a step's policy follows from them.

use std::path::PathBuf;

use super::{Mode, Policy, Spec};
use crate::limits::quoted;

/// The arguments after the plugin's path.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Arguments {
    /// `default=SPEC`.
    pub default: Spec,
    /// `enforce=yes`.
    pub enforce: bool,
    /// `config=PATH`.
    pub config: Option<PathBuf>,
    /// `disable=yes`.
    pub disable: bool,
}

/// A step's policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resolved {
    /// What is in force.
    pub policy: Policy,
    /// The weaker mode that the user asked for, if the site raised it.
    pub raised_from: Option<Mode>,
}

impl Arguments {
    /// Parses the arguments. The error names the bad one.
    pub fn parse<S: AsRef<str>>(arguments: &[S]) -> Result<Self, String> {
        let mut parsed = Self::default();
        for argument in arguments.iter().map(AsRef::as_ref) {
            let bad = |why: &str| format!("plugstack.conf argument {}: {why}", quoted(argument));
            let yes_or_no = |value: &str| match value.to_ascii_lowercase().as_str() {
                "yes" => Ok(true),
                "no" => Ok(false),
                _ => Err(bad("say yes or no")),
            };
            match argument.split_once('=') {
                Some(("default", spec)) => {
                    parsed.default = spec
                        .parse::<Spec>()
                        .map_err(|error| bad(&error.to_string()))?
                }
                Some(("enforce", value)) => parsed.enforce = yes_or_no(value)?,
                Some(("disable", value)) => parsed.disable = yes_or_no(value)?,
                Some(("config", path)) if path.starts_with('/') => {
                    parsed.config = Some(path.into())
                }
                Some(("config", _)) => return Err(bad("the path must be absolute")),
                _ => {
                    return Err(bad(
                        "the arguments are default=, enforce=, config= and disable=",
                    ));
                }
            }
        }
        Ok(parsed)
    }

    /// Lays the partition's words over the site's, and the user's over both.
    pub fn resolve(&self, partition: Option<&Spec>, user: Option<&Spec>) -> Resolved {
        let lay = |spec: Option<&Spec>, base| spec.map_or(base, |spec| spec.over(base));
        let site = lay(partition, self.default.over(Policy::default()));
        let asked = lay(user, site);
        let floor = if self.enforce { site.mode } else { Mode::Off };
        Resolved {
            policy: Policy {
                mode: asked.mode.max(floor),
                floor,
                ..asked
            },
            raised_from: (asked.mode < floor).then_some(asked.mode),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Mem;

    #[test]
    fn words_left_out_come_from_the_partition_and_then_the_site() {
        let arguments = Arguments::parse(&["default=report,mem=bind,nic=off"]).unwrap();
        let (partition, user) = ("strict,nic=on".parse().unwrap(), "verbose".parse().unwrap());
        let policy = arguments.resolve(Some(&partition), Some(&user)).policy;
        assert_eq!(
            (policy.mode, policy.mem, policy.nic, policy.verbose),
            (Mode::Strict, Mem::Bind, true, true)
        );
    }

    #[test]
    fn enforce_raises_a_weaker_mode_only() {
        let arguments = Arguments::parse(&["enforce=yes"]).unwrap();
        let resolve = |spec: &str| {
            let resolved = arguments.resolve(None, Some(&spec.parse().unwrap()));
            (resolved.policy.mode, resolved.raised_from)
        };
        assert_eq!(resolve("off"), (Mode::Auto, Some(Mode::Off)));
        assert_eq!(resolve("strict"), (Mode::Strict, None));
    }

    #[test]
    fn a_bad_argument_is_named() {
        for bad in [
            "junk",
            "enforce=maybe",
            "default=strct",
            "config=relative.toml",
        ] {
            assert!(Arguments::parse(&[bad]).unwrap_err().contains(bad));
        }
    }
}

//! The one place where the site's, the partition's and the user's words are laid over each other.

use super::{Arguments, PlaceMode, Policy, Spec};

/// All that is in force for a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The mode. Change it with [`Settings::set_mode`].
    pub mode: PlaceMode,
    /// The words that the planner follows.
    pub policy: Policy,
    /// `mem=local`, which is set wherever `preferred` would be.
    pub mem_local: bool,
    /// `workers=`.
    pub workers: bool,
    /// Whether the user gave a SPEC.
    pub gave_spec: bool,
    /// The mode that the user's SPEC named.
    pub typed_mode: Option<PlaceMode>,
}

impl From<Policy> for Settings {
    /// As if the user had typed every word of the policy.
    fn from(policy: Policy) -> Self {
        Self {
            mode: policy.mode.into(),
            policy,
            mem_local: false,
            workers: true,
            gave_spec: true,
            typed_mode: None,
        }
    }
}

impl Settings {
    /// Lays `default=`, the partition's words and the user's over the built-in ones, in that order.
    pub fn resolve(arguments: &Arguments, partition: Option<&Spec>, user: Option<&Spec>) -> Self {
        let site = arguments
            .default
            .then(partition.unwrap_or(&Spec::default()));
        let mut settings = Self {
            gave_spec: user.is_some(),
            typed_mode: user.and_then(Spec::place_mode),
            ..Policy::default().into()
        };
        site.lay_over(&mut settings);
        let floor = if arguments.enforce {
            settings.mode
        } else {
            PlaceMode::Off
        };
        if let Some(user) = user {
            user.lay_over(&mut settings);
        }
        settings.set_mode(settings.mode.max(floor));
        settings.policy.floor = floor.for_planner();
        settings.mem_local |= !settings.asked() && !site.names_memory();
        settings
    }

    /// Sets the mode, and the planner's with it.
    pub fn set_mode(&mut self, mode: PlaceMode) {
        (self.mode, self.policy.mode) = (mode, mode.for_planner());
    }

    /// False if the job's owner may never have heard of the plugin, so that nothing may be taken
    /// from the job.
    pub fn asked(&self) -> bool {
        self.gave_spec || self.mode > PlaceMode::Auto
    }

    /// Whether a GPU step gets a watcher, if it has anything to correct.
    pub fn watches_workers(&self) -> bool {
        self.workers && self.mode >= PlaceMode::Auto
    }

    /// The weaker mode that the user typed, if the site raised it.
    pub fn raised_from(&self) -> Option<PlaceMode> {
        self.typed_mode.filter(|&typed| typed < self.mode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Mem, Mode};

    fn resolve(arguments: &str, partition: Option<&str>, user: Option<&str>) -> Settings {
        let arguments = Arguments::parse(&Vec::from_iter(arguments.split_whitespace())).unwrap();
        let spec = |text: Option<&str>| text.map(|text| text.parse::<Spec>().unwrap());
        Settings::resolve(&arguments, spec(partition).as_ref(), spec(user).as_ref())
    }

    #[test]
    fn words_left_out_come_from_the_partition_and_then_the_site() {
        let Settings {
            policy, workers, ..
        } = resolve(
            "default=report,mem=bind,nic=off,workers=off",
            Some("strict,nic=on"),
            Some("verbose"),
        );
        assert_eq!(
            (policy.mode, policy.mem, policy.nic, policy.verbose, workers),
            (Mode::Strict, Mem::Bind, true, true, false)
        );
    }

    #[test]
    fn enforce_raises_a_weaker_mode_only() {
        use PlaceMode::{Auto, Near, Off, Strict};
        for (arguments, user, expected) in [
            ("enforce=yes", "off", (Auto, Some(Off))),
            ("enforce=yes", "strict", (Strict, None)),
            ("enforce=on default=near", "auto", (Near, Some(Auto))),
            ("enforce=yes default=strict", "near", (Strict, Some(Near))),
            ("default=strict", "near", (Near, None)),
        ] {
            let settings = resolve(arguments, None, Some(user));
            assert_eq!((settings.mode, settings.raised_from()), expected);
        }
    }

    #[test]
    fn memory_follows_a_job_that_did_not_ask_unless_the_site_names_a_policy() {
        for (arguments, partition, user, follows) in [
            ("", None, None, true),
            ("default=auto,mem=preferred", None, None, false),
            ("", Some("mem=bind"), None, false),
            ("default=near", None, None, false),
            ("", None, Some("auto"), false),
            ("default=mem=bind", None, Some("mem=local"), true),
            ("default=mem=local", None, Some("mem=off"), false),
        ] {
            let settings = resolve(arguments, partition, user);
            assert_eq!(
                settings.mem_local, follows,
                "{arguments} {partition:?} {user:?}"
            );
        }
    }
}

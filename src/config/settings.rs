//! Merges the site's SPECs and the user's into a step's settings. No other code does so.

use serde::{Deserialize, Serialize};

use super::words::Word;
use super::{AmdMask, Arguments, Job, Mem, Mode, Site, Spec, Visible, Within};

/// The settings in force for a step. A field is `None` if no SPEC set it, and the mode then decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The mode.
    pub mode: Mode,
    /// `visible=`.
    pub visible: Visible,
    /// `amd=`.
    pub amd: Option<AmdMask>,
    /// `mem=`. [`Settings::memory`] has the result.
    pub mem: Option<Mem>,
    /// `nic=`. [`Settings::finds_ports`] and [`Settings::sets_ucx`] have the result.
    pub nic: Option<bool>,
    /// `within=`.
    pub within: Within,
    /// `trade=`.
    pub trade: bool,
    /// `workers=`.
    pub workers: bool,
    /// `verbose`.
    pub verbose: bool,
    /// `recap`.
    pub recap: bool,
    /// The weakest mode that the site lets a user choose.
    pub floor: Mode,
    /// Whether the user gave a SPEC. This affects only which messages they see.
    pub gave_spec: bool,
    /// The mode that the user's SPEC named.
    pub typed_mode: Option<Mode>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            visible: Visible::default(),
            amd: None,
            mem: None,
            nic: None,
            within: Within::default(),
            trade: true,
            workers: true,
            verbose: false,
            recap: false,
            floor: Mode::Off,
            gave_spec: false,
            typed_mode: None,
        }
    }
}

impl Settings {
    /// The settings of a job's step, for which the user gave the words `typed`.
    pub fn for_job(arguments: &Arguments, site: &Site, job: &Job, typed: Option<&Spec>) -> Self {
        Self::with_tables(arguments, Some(&site.words_for(job)), job, typed)
    }

    /// The settings of a job that is in the sample and whose user has no default. `tables` are the words that
    /// the TOML gives the job.
    pub fn resolve(arguments: &Arguments, tables: Option<&Spec>, typed: Option<&Spec>) -> Self {
        Self::with_tables(arguments, tables, &Job::default(), typed)
    }

    /// Starts from the built-in settings, and applies `default=`, the TOML's words, the user's default and the
    /// typed words. Each overrides those before it.
    pub fn with_tables(
        arguments: &Arguments,
        tables: Option<&Spec>,
        job: &Job,
        typed: Option<&Spec>,
    ) -> Self {
        let mut settings = Self {
            gave_spec: typed.is_some(),
            typed_mode: typed.and_then(Spec::mode),
            ..Self::default()
        };
        settings.apply(Some(&arguments.default));
        if let (Some(sample), Some(id)) = (arguments.sample, job.id)
            && !sample.takes(id)
        {
            settings.mode = settings.mode.min(Mode::Report);
        }
        settings.apply(tables);
        if arguments.enforce {
            settings.floor = settings.mode;
        }
        settings.apply(Some(&job.user_default));
        settings.apply(typed);
        settings.mode = settings.mode.max(settings.floor);
        settings
    }

    fn apply(&mut self, spec: Option<&Spec>) {
        for word in spec.iter().flat_map(|spec| &spec.0) {
            match *word {
                Word::Mode(mode) => self.mode = mode,
                Word::Visible(visible) => self.visible = visible,
                Word::Amd(amd) => self.amd = Some(amd),
                Word::Mem(mem) => self.mem = Some(mem),
                Word::Nic(nic) => self.nic = Some(nic),
                Word::Within(within) => self.within = within,
                Word::Trade(trade) => self.trade = trade,
                Word::Workers(workers) => self.workers = workers,
                Word::Verbose(verbose) => self.verbose = verbose,
                Word::Recap(recap) => self.recap = recap,
            }
        }
    }

    /// The settings of a user who gives these words, at a site that gives none.
    pub fn of(user: &Spec) -> Self {
        Self::resolve(&Arguments::default(), None, Some(user))
    }

    /// These settings in another mode.
    pub fn under(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// These settings for `gpu-affinity exec`, which gives GPU masks, memory and a port in any mode.
    pub fn for_exec(self) -> Self {
        Self {
            amd: self.amd.or(Some(AmdMask::Rocr)),
            mem: self.mem.or(Some(Mem::Preferred)),
            nic: self.nic.or(Some(true)),
            ..self
        }
    }

    /// The memory policy. Any policy turns the kernel's NUMA balancing off, so `auto` sets none.
    pub fn memory(&self) -> Mem {
        match self.mem {
            Some(mem) => mem,
            None if self.mode.is_hard() => Mem::Preferred,
            None => Mem::Off,
        }
    }

    /// Whether a task's ports are found, for `GPU_AFFINITY_NICS` and the site's templates.
    pub fn finds_ports(&self) -> bool {
        self.nic != Some(false)
    }

    /// Whether UCX is restricted to the task's ports. That hides every other device from UCX, so `auto` does it
    /// only with `nic=on`.
    pub fn sets_ucx(&self) -> bool {
        self.nic.unwrap_or(self.mode.is_hard())
    }

    /// Whether a GPU step gets a watcher. Under `report` it only observes.
    pub fn watches_workers(&self) -> bool {
        self.workers && self.mode != Mode::Off
    }

    /// The weaker mode that the user typed, if the site raised it.
    pub fn raised_from(&self) -> Option<Mode> {
        self.typed_mode.filter(|&typed| typed < self.mode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(arguments: &str, partition: Option<&str>, user: Option<&str>) -> Settings {
        let arguments = Arguments::parse(&Vec::from_iter(arguments.split_whitespace())).unwrap();
        let spec = |text: Option<&str>| text.map(|text| text.parse::<Spec>().unwrap());
        Settings::resolve(&arguments, spec(partition).as_ref(), spec(user).as_ref())
    }

    #[test]
    fn words_left_out_come_from_the_partition_and_then_the_site() {
        let it = resolve(
            "default=report,mem=bind,nic=off,workers=off",
            Some("strict,nic=on"),
            Some("verbose"),
        );
        assert_eq!(
            (it.mode, it.memory(), it.sets_ucx(), it.verbose, it.workers),
            (Mode::Strict, Mem::Bind, true, true, false)
        );
    }

    #[test]
    fn the_sample_and_the_users_default_have_their_place_in_the_order() {
        use Mode::{Auto, Near, Off, Report, Strict};
        for (arguments, tables, user_default, typed, expected) in [
            ("sample=100%", "", "", "", Auto),
            ("sample=0%", "mem=bind", "", "verbose", Report),
            ("sample=0% default=off", "", "", "", Off),
            ("sample=0%", "auto", "", "", Auto),
            ("sample=0%", "", "near", "", Near),
            ("sample=0% enforce=yes", "", "", "off", Report),
            ("sample=100% enforce=yes", "", "", "off", Auto),
            ("", "strict", "off", "", Off),
            ("", "", "off", "near", Near),
            ("enforce=yes", "strict", "off", "", Strict),
            ("enforce=yes", "off", "", "", Off),
        ] {
            let spec = |text: &str| text.parse::<Spec>().unwrap();
            let job = Job {
                id: Some(7),
                user_default: spec(user_default),
                ..Job::default()
            };
            let parsed = Arguments::parse(&Vec::from_iter(arguments.split_whitespace())).unwrap();
            let found =
                Settings::with_tables(&parsed, Some(&spec(tables)), &job, Some(&spec(typed)));
            assert_eq!(
                found.mode, expected,
                "{arguments}; {tables}; {user_default}; {typed}"
            );
        }
    }

    #[test]
    fn enforce_raises_a_weaker_mode_only() {
        use Mode::{Auto, Near, Off, Strict};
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
    fn auto_sets_no_memory_policy_and_no_ucx_variable_unless_a_word_asks() {
        for (arguments, partition, user, expected) in [
            ("", None, None, (Mem::Off, false)),
            ("", None, Some("auto,verbose"), (Mem::Off, false)),
            ("default=near", None, Some("auto"), (Mem::Off, false)),
            ("default=near", None, None, (Mem::Preferred, true)),
            ("", None, Some("strict"), (Mem::Preferred, true)),
            ("default=nic=on,mem=on", None, None, (Mem::Preferred, true)),
            ("", Some("mem=bind"), None, (Mem::Bind, false)),
            (
                "default=mem=bind",
                None,
                Some("mem=local"),
                (Mem::Local, false),
            ),
            (
                "default=mem=off,nic=off",
                None,
                Some("near"),
                (Mem::Off, false),
            ),
        ] {
            let settings = resolve(arguments, partition, user);
            let found = (settings.memory(), settings.sets_ucx());
            assert_eq!(found, expected, "{arguments} {partition:?} {user:?}");
        }
    }
}

//! The site's settings, as the plugin would find them.

use std::path::PathBuf;
use std::sync::LazyLock;

use gpu_affinity_core::config::{Arguments, DEFAULT_PATH, Site, Spec, Tables};
use gpu_affinity_core::slurm::plugstack::Plugstack;

use super::source::Source;
use crate::outcome::{self, Failure};

/// The plugin's arguments in this host's plugstack.conf.
pub static ARGUMENTS: LazyLock<Arguments> = LazyLock::new(|| Plugstack::of_this_host().arguments());

/// Reads the value of `--gpu-affinity`. For `help` it prints the words and ends the program.
pub fn parse_spec(text: &str) -> Result<Spec, String> {
    if let Some(help) = Spec::help(text) {
        let code = if outcome::print(&help).is_ok() { 0 } else { 2 };
        std::process::exit(code);
    }
    text.parse::<Spec>().map_err(|error| error.to_string())
}

impl Source {
    /// The site's TOML, for placement.
    pub fn site(&self) -> Result<Site, Failure> {
        self.load(Tables::Placement)
    }

    /// The site's TOML, for the prolog's checks.
    pub fn prolog_site(&self) -> Result<Site, Failure> {
        self.load(Tables::Prolog)
    }

    /// Where the TOML is, or would be.
    pub fn site_path(&self) -> PathBuf {
        self.named_config().cloned().unwrap_or(DEFAULT_PATH.into())
    }

    fn load(&self, needed: Tables) -> Result<Site, Failure> {
        Site::load_tables(self.named_config().map(PathBuf::as_path), needed).map_err(Failure::input)
    }

    fn named_config(&self) -> Option<&PathBuf> {
        self.config.as_ref().or_else(|| ARGUMENTS.config.as_ref())
    }
}

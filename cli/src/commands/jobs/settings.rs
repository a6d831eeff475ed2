//! The site's settings, and whether the plugin can use them all.

use gpu_affinity_core::config::{Arguments, Site};
use gpu_affinity_core::node::Node;
use gpu_affinity_core::slurm::plugstack::Plugstack;
use gpu_affinity_core::sys::Env;

use crate::input::source::Source;
use crate::outcome::{Failure, print_stderr};

/// Returns the TOML, the machine with the TOML's corrections, and whether every setting loads. Metrics must go on
/// when the TOML is broken, so with `for_metrics` a broken TOML is replaced by the defaults.
pub fn read(source: &Source, for_metrics: bool) -> Result<(Site, Node, bool), Failure> {
    let with_machine = |site: Site| Ok((source.machine(&site, &Env::new())?, site));
    match source.site().and_then(with_machine) {
        Ok((node, site)) => {
            let all_load = site.mistakes().is_empty() && arguments_load();
            Ok((site, node, all_load))
        }
        Err(failure) if for_metrics => {
            let (node, site) = with_machine(Site::default())?;
            print_stderr(&failure.message);
            Ok((site, node, false))
        }
        Err(failure) => Err(failure),
    }
}

fn arguments_load() -> bool {
    let entries = Plugstack::of_this_host().entries;
    let mut ours = entries.iter().filter(|entry| entry.is_ours());
    ours.all(|entry| Arguments::parse(&entry.arguments).is_ok())
}

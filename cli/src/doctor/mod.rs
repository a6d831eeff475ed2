//! `gpu-affinity doctor`: checks the installation and Slurm's configuration on this host.

mod cluster;
mod cores;
mod finding;
mod gres;
mod hostlist;
mod install;
mod lines;
mod plugstack;
mod policy;
mod release;
mod removal;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use gpu_affinity_core::config::{Arguments, DEFAULT_PATH, Site};
use gpu_affinity_core::slurm;

use crate::outcome::{self, Failure};
use crate::source::Source;
use cluster::Cluster;
use finding::{Check, Finding, Level};
use plugstack::Stack;
use release::Release;

/// Check the installation and Slurm's configuration, and suggest lines that make allocations
/// GPU-local
///
/// Prints nothing if all is well. Exits 1 if there is a fault; advice alone exits 0.
#[derive(Debug, clap::Args)]
pub struct Doctor {
    /// This host's name in slurm.conf [default: $SLURMD_NODENAME, or by host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,

    /// Leave out these checks
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    ignore: Vec<Check>,

    /// Print only the slurm.conf and gres.conf lines for this node
    #[arg(long, conflicts_with = "json")]
    lines: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Check only that Slurm no longer needs these files, and exit 1 if it does
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["json", "lines"])]
    removing: Vec<PathBuf>,
}

impl Doctor {
    pub fn run(&self, source: &Source) -> Result<(), Failure> {
        let Some(conf) = slurm::conf_path() else {
            return match self.removing.is_empty() {
                true => Err(Failure::input(
                    "no slurm.conf was found; set SLURM_CONF to its path",
                )),
                false => Ok(()),
            };
        };
        let cluster = Cluster::read(&conf, self.node_name.as_deref()).map_err(Failure::input)?;
        let stack = Stack::read(&cluster);
        let arguments = stack.arguments();
        let mut findings = Vec::new();
        let site = read_site(source, &arguments, &mut findings);
        if !self.removing.is_empty() {
            return removal::check(&self.removing, &cluster, &stack, &site);
        }

        let release = Release::installed(&site.slurm);
        let mut node = source.machine(&Site::default())?;
        if let Err(why) = site.correct(&mut node) {
            findings.push(Finding::fault(Check::Toml, why, "correct that table"));
        }
        let lines = lines::suggest(&cluster, &node, release.as_ref().ok().copied());
        if self.lines {
            return outcome::print(&lines.map_err(Failure::refused)?);
        }

        findings.extend(install::check(&cluster, &stack, &release));
        findings.extend(policy::unknown_partitions(&cluster, &site));
        if !node.gpus.is_empty() {
            findings.extend(policy::confinement(&cluster));
            findings.extend(policy::strict_on_shared(&cluster, &node, &arguments, &site));
            findings.extend(gres::check(&cluster, &node, release.ok()));
        }
        findings.retain(|finding| !self.ignore.contains(&finding.check));
        findings.sort_by_key(|finding| finding.level);

        let wants_lines = findings
            .iter()
            .any(|finding| finding.check.is_cured_by_lines());
        let lines = lines.ok().filter(|_| wants_lines);
        outcome::print(&match self.json {
            true => finding::as_json(&findings, lines.as_deref()),
            // Cron mails any output, but a person wants an answer.
            false if findings.is_empty() && std::io::stdout().is_terminal() => {
                format!(
                    "nothing is wrong with {} on {}\n",
                    conf.display(),
                    cluster.name
                )
            }
            false => finding::as_text(&findings, lines.as_deref()),
        })?;
        match findings.iter().any(|finding| finding.level == Level::Fault) {
            true => Err(Failure::refused("")),
            false => Ok(()),
        }
    }
}

/// The TOML that the plugin would read. A broken one is a finding, and the defaults stand in.
fn read_site(source: &Source, arguments: &Arguments, findings: &mut Vec<Finding>) -> Site {
    let named = source.config.as_deref().or(arguments.config.as_deref());
    let unsafe_file = install::permissions(named.unwrap_or(Path::new(DEFAULT_PATH)));
    let site = Site::load(named);
    // Root refuses to load an unsafe file, which is the same fault again.
    if let (Err(error), None) = (&site, &unsafe_file) {
        let remedy = "correct it; until then the plugin places nothing";
        findings.push(Finding::fault(Check::Toml, error, remedy));
    }
    findings.extend(unsafe_file);
    site.unwrap_or_default()
}

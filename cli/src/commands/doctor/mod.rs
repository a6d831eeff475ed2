//! `gpu-affinity doctor`: checks the installation and Slurm's configuration on this host.

mod cluster;
mod finding;
mod hostlist;
mod install;
mod lines;
mod log;
mod node;
mod policy;
mod release;
mod removal;
mod rivals;
mod site;
mod syntax;

use std::io::IsTerminal;
use std::path::PathBuf;

use gpu_affinity_core::config::{Arguments, Site};
use gpu_affinity_core::node::Node;
use gpu_affinity_core::slurm;
use gpu_affinity_core::slurm::plugstack::Plugstack;
use gpu_affinity_core::slurm::releases::CHECKED;
use gpu_affinity_core::sys::printable;

use crate::input::source::Source;
use crate::outcome::{self, Failure};
use cluster::Cluster;
use finding::{Diagnosis, DoctorCheck, DoctorReport};
use lines::Goal;
use node::Host;
use release::Release;

#[derive(Debug, clap::Args)]
pub struct Doctor {
    /// This host's name in slurm.conf [default: $SLURMD_NODENAME, or by host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,

    /// Judge by this release's rules, as before an upgrade [default: what scontrol says]
    #[arg(long, value_name = "RELEASE", value_parser = parse_release)]
    slurm_version: Option<Release>,

    /// Leave out these checks
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    ignore: Vec<DoctorCheck>,

    /// Print only the changes to slurm.conf and gres.conf for this node
    #[arg(long, conflicts_with = "json")]
    lines: bool,

    /// As --lines, and also make small jobs wait for near cores, and keep CORES for each GPU
    /// [default: keep none]
    #[arg(long, value_name = "CORES", conflicts_with = "json")]
    shared: Option<Option<u32>>,

    /// Also print notes, such as which network ports no job is given. A terminal always gets them
    #[arg(short, long)]
    verbose: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Check only that Slurm no longer needs these files, and exit 1 if it does
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["json", "lines", "shared"])]
    removing: Vec<PathBuf>,
}

fn parse_release(text: &str) -> Result<Release, &'static str> {
    Release::parse(text).ok_or("write it like 24.11")
}

impl Doctor {
    pub fn run(&self, source: &Source) -> Result<(), Failure> {
        let Some(conf) = slurm::conf_path() else {
            return if self.removing.is_empty() {
                Err(Failure::input(
                    "no slurm.conf was found; set SLURM_CONF to its path",
                ))
            } else {
                Ok(())
            };
        };
        let cluster = Cluster::read(&conf, self.node_name.as_deref()).map_err(Failure::input)?;
        let stack = Plugstack::of_this_host();
        let arguments = stack.arguments();
        let (site, mut findings) =
            site::read(source.config.as_deref().or(arguments.config.as_deref()));
        if !self.removing.is_empty() {
            return removal::check(&self.removing, &cluster, &stack, &site);
        }

        let installed = self
            .slurm_version
            .map_or_else(|| release::installed(&site.slurm), Ok);
        let firmware = source.machine(&Site::default(), &Default::default())?;
        let mut machine = firmware.clone();
        if let Err(why) = site.correct(&mut machine) {
            findings.push(Diagnosis::fault(
                DoctorCheck::Toml,
                why,
                "correct that table",
            ));
        }
        let host = |release| host(source, &cluster, &machine, &firmware, release);
        let judge =
            |release| check_slurms_files(&cluster, host(release).ok(), release, &arguments, &site);
        // Where the release is unknown, a line is at fault only if it is so in every release.
        let release = installed.clone().unwrap_or_else(|_| {
            let faults =
                |release: &Release| judge(*release).iter().filter(|it| it.is_fault()).count();
            let checked = CHECKED.map(|it| it.0).into_iter();
            checked.min_by_key(faults).unwrap_or(CHECKED[0].0)
        });
        let suggest = |goal| {
            let host = match syntax::check(&cluster, release).into_iter().next() {
                Some(syntax_error) => Err(syntax_error),
                None => host(release),
            };
            let host = host.map_err(|why| format!("{}; {}", why.message, why.remedy))?;
            lines::suggest(&host, goal).map_err(|why| printable(&why))
        };
        let warning = release_warning(&installed, release);
        if self.lines || self.shared.is_some() {
            let goal = self.shared.map_or(Goal::Sound, Goal::Shared);
            let lines = suggest(goal).map_err(Failure::refused)?;
            let note = warning.map(|it| format!("# Note that {}; {}.\n", it.message, it.remedy));
            return outcome::print(&(note.unwrap_or_default() + &lines));
        }

        findings.extend(install::check(&cluster, &stack, &site, &installed));
        findings.extend(rivals::check(&stack));
        findings.extend(site::unknown_partitions(&cluster, &site));
        findings.extend(judge(release));
        let mut notes = Vec::new();
        // A login node has no GPU, and need not be in slurm.conf.
        if !machine.gpus.is_empty() || source.timeout().is_some() || promises_gpus(&cluster) {
            findings.extend(policy::confinement(&cluster, &stack));
            findings.extend(log::check(&cluster, &arguments));
            findings.extend(host(release).err().into_iter().chain(warning));
            let (advice, left_out) = site::ports(&source.network(&machine), &machine, &site);
            findings.extend(advice);
            notes = left_out;
        }
        findings.retain(|finding| !self.ignore.contains(&finding.check));
        findings.sort_by_key(|finding| finding.level);
        let mut lines = None;
        if findings.iter().any(Diagnosis::wants_lines) {
            match suggest(Goal::Sound) {
                Ok(text) => lines = Some(text),
                // There are no lines to point to, so the reason becomes the remedy.
                Err(why) => {
                    for finding in findings.iter_mut().filter(|it| it.wants_lines()) {
                        finding.remedy.clone_from(&why);
                    }
                }
            }
        }
        self.print(
            &DoctorReport {
                findings,
                notes,
                lines,
            },
            &cluster,
        )
    }

    fn print(&self, report: &DoctorReport, cluster: &Cluster) -> Result<(), Failure> {
        // Cron mails any output, but a person wants an answer.
        let is_read_by_a_person = self.verbose || std::io::stdout().is_terminal();
        let mut text = report.as_text(is_read_by_a_person);
        if report.findings.is_empty() && is_read_by_a_person {
            let (conf, name) = (cluster.conf.display(), &cluster.name);
            text += &(printable(&format!("nothing is wrong with {conf} on {name}")) + "\n");
        }
        outcome::print(&if self.json { report.as_json() } else { text })?;
        if report.findings.iter().any(Diagnosis::is_fault) {
            Err(Failure::refused(""))
        } else {
            Ok(())
        }
    }
}

fn promises_gpus(cluster: &Cluster) -> bool {
    cluster
        .node()
        .is_some_and(|record| !node::gres::declared(&record).is_empty())
}

/// The machine as a node of the cluster, or why its lines cannot be compared with it.
fn host<'a>(
    source: &Source,
    cluster: &'a Cluster,
    machine: &'a Node,
    firmware: &'a Node,
    release: Release,
) -> Result<Host<'a>, Diagnosis> {
    let name = &cluster.name;
    let unjudged = |why: &str, remedy: &str| {
        let message = format!("{why}, so the node's sockets and gres.conf were not checked");
        Diagnosis::unjudged(message, remedy)
    };
    if let Some(timeout) = source.timeout() {
        let remedy = "see `dmesg`, and `ps -C gpu-aff-reader -o pid,stat,wchan`";
        return Err(unjudged(&timeout.to_string(), remedy));
    }
    if let Some(remedy) = source.partial() {
        return Err(unjudged(
            "the export holds only a part of the machine",
            remedy,
        ));
    }
    if machine.gpus.is_empty() {
        let remedy =
            "if it should have one, see `gpu-affinity topo` and whether the driver is loaded";
        return Err(unjudged(&format!("no GPU was found on {name}"), remedy));
    }
    let record = cluster.node().ok_or_else(|| {
        let remedy = "give its name there with --node-name; a dynamic node has no such line";
        unjudged(
            &format!("no NodeName= line of slurm.conf has {name}"),
            remedy,
        )
    })?;
    Ok(Host {
        cluster,
        record,
        machine,
        firmware,
        release,
        is_live: source.node.is_none(),
    })
}

/// The checks that depend on the release.
fn check_slurms_files(
    cluster: &Cluster,
    host: Option<Host>,
    release: Release,
    arguments: &Arguments,
    site: &Site,
) -> Vec<Diagnosis> {
    let mut findings = syntax::check(cluster, release);
    // After a syntax error the files may have been misread, so further findings would mislead.
    if findings.is_empty()
        && let Some(host) = host
    {
        findings.extend(policy::strict_on_shared(&host, arguments, site));
        findings.extend(node::check(&host));
    }
    findings
}

fn release_warning(installed: &Result<Release, String>, assumed: Release) -> Option<Diagnosis> {
    match installed {
        Ok(release) if release.is_checked() => None,
        Ok(release) => Some(Diagnosis::unjudged(
            format!(
                "the rules of Slurm {release} are not known, so those of the nearest checked release were used"
            ),
            "compare with `slurmd -G` and `sinfo -R`",
        )),
        Err(_) => Some(Diagnosis::unjudged(
            format!("Slurm's release is unknown, so the rules of {assumed} were used"),
            "give it with --slurm-version",
        )),
    }
}

/// What Slurm's files say of this node's GPUs.
pub struct GresLayout {
    /// Each GPU's device file, by GRES index. Empty if that is unknown, as under MIG.
    pub files: Vec<String>,
    /// Whether a device cgroup confines each job.
    pub constrained: bool,
}

/// `None` if slurm.conf cannot be read.
pub fn gres_layout(machine: &Node) -> Option<GresLayout> {
    let cluster = Cluster::read(&slurm::conf_path()?, None).ok()?;
    let files = cluster.node().and_then(|record| {
        // A configuration that works is numbered alike by every release.
        let release = CHECKED[CHECKED.len() - 1].0;
        let firmware = machine;
        node::device_files(&Host {
            cluster: &cluster,
            record,
            machine,
            firmware,
            release,
            is_live: true,
        })
    });
    Some(GresLayout {
        files: files.unwrap_or_default(),
        constrained: cluster.constrains("ConstrainDevices"),
    })
}

//! The prolog's work: read, judge, log, drain. It runs in a child, under a time limit.

use std::error::Error;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpu_affinity_core::config::Level;
use gpu_affinity_core::config::{Site, Tables};
use gpu_affinity_core::health::{self, HealthFinding, Rules};
use gpu_affinity_core::node::{CACHE_FILE, PeersError, Reader};
use gpu_affinity_core::slurm::plugstack::Plugstack;
use gpu_affinity_core::sys::{Directory, child};
use gpu_affinity_services::nvml::saved_peers;
use log::{error, info, warn};

use crate::drain;

/// What the child tells its parent as soon as it has refused the node.
pub(crate) const REFUSED: &str = "refused";

/// Shorter than the parent's time limit, so that the child can still say what went wrong.
const LIMIT: Duration = Duration::from_millis(4000);
/// NVML is waited for until this long after the start, which leaves time to drain the node.
const NVML_LIMIT: Duration = Duration::from_millis(3000);

pub(crate) const USAGE: &str = "\
Refuses and drains a node that shows IOMMU deadlock conditions.

Usage: gpu-affinity-prolog [--config FILE] [--node DIRECTORY]

Name it in slurm.conf as Prolog= or HealthCheckProgram=; it needs no arguments.
To see its verdict without side effects, run gpu-affinity check.

  --config FILE     The site's TOML [default: the one that plugstack.conf's config= names,
                    or else /etc/slurm/gpu-affinity.toml, if it exists]
  --node DIRECTORY  Read sys/ and proc/ from this directory, in place of this machine's

Exit status: 1 refused; 2 bad arguments; otherwise 0, even if it could not judge.
";

#[derive(Default)]
pub(crate) struct Options {
    config: Option<PathBuf>,
    node: Option<PathBuf>,
}

impl Options {
    pub(crate) fn parse(mut arguments: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let mut options = Self::default();
        while let Some(name) = arguments.next() {
            let slot = match name.to_str() {
                Some("--config") => &mut options.config,
                Some("--node") => &mut options.node,
                _ => return Err(format!("unknown argument {name:?}")),
            };
            let value = arguments.next().ok_or(format!("{name:?} needs a path"))?;
            *slot = Some(value.into());
        }
        Ok(options)
    }
}

pub(crate) fn run(options: Options) {
    if let Err(why) = work(options) {
        error!("the node was not judged: {why}");
    }
}

fn work(options: Options) -> Result<(), Box<dyn Error>> {
    let start = Instant::now();
    // The defaults are no stand-in for a broken TOML: it may have said `action = "report"`.
    let config = options
        .config
        .or_else(|| Plugstack::of_this_host().arguments().config);
    let site = Site::load_tables(config.as_deref(), Tables::Prolog)?;
    let is_own_node = options.node.is_none() && rustix::process::geteuid().is_root();
    let root = Directory(options.node.unwrap_or("/".into()));
    let is_being_asked = saved_peers::is_being_asked(&root);
    let files = Reader::new(&root.0).with_one_nvidia_waiter(is_being_asked);
    let evidence = health::gather(&files, &site, Rules::CURRENT);
    let timeout = files.timeout().inspect(|timeout| warn!("{timeout}"));
    // With the cache saved, the next run reads no slow file again, and starts no second reader on a file
    // that hangs.
    if (is_own_node || timeout.is_some())
        && let Err(error) = files.save()
    {
        warn!("cannot save /{CACHE_FILE}: {error}");
    }
    let mut evidence = evidence?;
    if health::needs_nvml(&evidence, &site.prolog) {
        let is_driver_silent = files.has_nvidia_waiter() && !is_being_asked;
        evidence.nvidia_peers = Some(if is_driver_silent {
            let why = "it was not asked, since the driver's own files do not answer";
            saved_peers::load(&root).ok_or(PeersError::Failed(why.into()))
        } else {
            saved_peers::load_or_ask(&root, &evidence.nvidia_gpus(), start + NVML_LIMIT)
        });
    }
    let report = health::judge(&evidence, &site.prolog);
    let refusal = report.refusal();
    if refusal.is_some() {
        child::answer(&REFUSED);
    }
    for finding in &report.findings {
        let HealthFinding {
            check,
            message,
            remedy,
            ..
        } = finding;
        match finding.level {
            Level::Refuse => error!("refuse: {check}: {message}\n{remedy}"),
            Level::Warn => warn!("warn: {check}: {message}\n{remedy}"),
            Level::Note | Level::Off => {}
        }
    }
    match refusal.map(|reason| drain::drain(&site.slurm, &reason, start + LIMIT)) {
        Some(Ok(done)) => info!("{done}"),
        Some(Err(why)) => error!("could not drain the node: {why}"),
        None => {}
    }
    Ok(())
}

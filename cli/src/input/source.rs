//! `--node` and `--config`: which machine a command looks at, and the site's settings for it.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::time::Duration;

use gpu_affinity_core::config::Site;
use gpu_affinity_core::health::Rules;
use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::{DriverTimeout, Node, PeersAnswer, Reader};
use gpu_affinity_core::place::{MachineError, correct_machine, read_machine};
use gpu_affinity_core::sys::{Directory, Env, Files};
use gpu_affinity_services::nvml::{self, saved_peers};

use crate::input::capture::Capture;
use crate::input::kind::{Opened, open};
use crate::input::links::{self, Links, nvidia_pairs};
use crate::outcome::{self, Failure};

/// The timeout for NVML if its answer only adds detail, or if the driver is known to be stuck.
const NVML_SHORT_LIMIT: Duration = Duration::from_secs(3);
/// The timeout for NVML if a verdict depends on its answer. Without persistence mode NVML starts every GPU, which
/// can take half a minute.
const NVML_LONG_LIMIT: Duration = Duration::from_secs(60);

/// The options that every command shares.
#[derive(Debug, clap::Args)]
pub struct Source {
    /// Look at this instead of the live machine: a directory holding sys/ and proc/, a capture, or
    /// an lstopo XML file
    #[arg(long, global = true, value_name = "PATH")]
    pub node: Option<PathBuf>,

    /// The site's TOML [default: /etc/slurm/gpu-affinity.toml, if it exists]
    #[arg(long, global = true, value_name = "PATH")]
    pub config: Option<PathBuf>,

    /// Opened once, since `--node` may be a pipe.
    #[arg(skip)]
    opened: OnceCell<Opened>,

    /// Opened once, so that a command has one time limit for all drivers.
    #[arg(skip)]
    reader: OnceCell<Reader>,

    #[arg(skip)]
    has_warned_of_timeout: Cell<bool>,
}

impl Source {
    /// The machine's files.
    pub fn files(&self) -> Result<&dyn Files, Failure> {
        match self.opened()? {
            Opened::Live => Ok(self.reader.get_or_init(|| Reader::new("/"))),
            Opened::Directory(root) => Ok(self.reader.get_or_init(|| Reader::new(root))),
            Opened::Capture(capture) => Ok(&capture.files),
            Opened::Export(_) => Err(self.bad(
                "an lstopo export lacks the kernel's files that this command reads; use `gpu-affinity capture` on that machine",
            )),
        }
    }

    /// The machine with the site's corrections, as a process with these variables counts its GPUs.
    pub fn machine(&self, site: &Site, env: &Env) -> Result<Node, Failure> {
        let node = match self.opened()? {
            Opened::Export(export) => correct_machine(export.node.clone(), site, env),
            _ => read_machine(self.files()?, site, env),
        };
        self.warn_of_timeout();
        node.map_err(|error| match error {
            MachineError::File(error) => self.bad(error),
            MachineError::Devices(why) => {
                Failure::input(format!("{}: {why}", self.site_path().display()))
            }
        })
    }

    /// What the machine's files say of its network.
    pub fn network(&self, node: &Node) -> Network {
        if let Ok(Opened::Export(export)) = self.opened() {
            return export.network.clone();
        }
        self.files().map_or_else(
            |_| Network::default(),
            |files| Network::discover(files, node),
        )
    }

    /// The files whose drivers have not answered in time so far, if there are any.
    pub fn timeout(&self) -> Option<DriverTimeout> {
        self.reader.get()?.timeout()
    }

    /// Says on stderr, once, that a driver does not answer.
    pub fn warn_of_timeout(&self) {
        if let Some(timeout) = self.timeout()
            && !self.has_warned_of_timeout.replace(true)
        {
            outcome::print_stderr(&timeout.to_string());
        }
    }

    /// What joins the machine's GPUs. On the live machine this asks NVML, which can take seconds.
    pub fn links(&self, node: &Node) -> Result<Links, Failure> {
        let counts = match self.opened()? {
            Opened::Export(export) => return Ok(export.links.clone()),
            Opened::Capture(capture) => Ok(capture.nvlinks.clone()),
            Opened::Live if !nvidia_pairs(node).is_empty() => {
                nvml::peers::ask(self.files()?, NVML_SHORT_LIMIT)
                    .map(|peers| links::counts(node, &peers))
                    .map_err(|error| error.to_string())
            }
            _ => Ok(Vec::new()),
        };
        Ok(Links::new(node.has_nvswitch(self.files()?), counts))
    }

    /// NVML's answer for a verdict: the one that the prolog or the capture has kept, or else a new
    /// one. A directory has none, since this machine's NVML knows nothing of another's GPUs.
    pub fn nvidia_peers(&self) -> Result<Option<PeersAnswer>, Failure> {
        Ok(match self.opened()? {
            Opened::Capture(capture) => capture.peers_answer(),
            Opened::Live => Some(
                match (saved_peers::load(&Directory::live()), self.timeout()) {
                    (Some(saved), _) => Ok(saved),
                    (None, Some(_)) => nvml::peers::ask(self.files()?, NVML_SHORT_LIMIT),
                    (None, None) => nvml::peers::ask(self.files()?, NVML_LONG_LIMIT),
                },
            ),
            Opened::Directory(_) | Opened::Export(_) => None,
        })
    }

    /// The rules by which the machine is judged.
    pub fn rules(&self) -> Rules {
        self.capture().map_or(Rules::CURRENT, |it| it.rules)
    }

    /// The capture that `--node` names, if it names one.
    pub fn capture(&self) -> Option<&Capture> {
        match self.opened() {
            Ok(Opened::Capture(capture)) => Some(capture),
            _ => None,
        }
    }

    /// Why the machine looks smaller than it is, if it comes from an export that was made inside a job.
    pub fn partial(&self) -> Option<&'static str> {
        match self.opened() {
            Ok(Opened::Export(export)) if export.partial => Some(super::lstopo::PARTIAL),
            _ => None,
        }
    }

    /// A failure for bad input. Its message starts with the path that `--node` gave, if there is one.
    pub fn bad(&self, why: impl std::fmt::Display) -> Failure {
        match &self.node {
            Some(path) => Failure::input(format!("{}: {why}", path.display())),
            None => Failure::input(why),
        }
    }

    fn opened(&self) -> Result<&Opened, Failure> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let opened = self.node.as_deref().map_or(Ok(Opened::Live), open);
        let opened = opened.map_err(|why| self.bad(why))?;
        Ok(self.opened.get_or_init(|| opened))
    }
}

//! `--node` and `--config`: which machine a command looks at, and the site's settings for it.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;

use gpu_affinity_core::config::{Settings, Site};
use gpu_affinity_core::health::NvLinks;
use gpu_affinity_core::network::{self, Network};
use gpu_affinity_core::node::{Files, Grain, Node, Outline, Silence};
use gpu_affinity_core::plan::{self, Request};
use gpu_affinity_prolog::{Host, OpenHost, has_nvswitch, nvlink};

use crate::input::kind::{Opened, open};
use crate::input::links::{self, Link, Links, NvLinkCounts, nvidia_pairs};
use crate::outcome::{self, Failure};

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
    host: OnceCell<OpenHost>,

    #[arg(skip)]
    has_told_of_silence: Cell<bool>,
}

impl Source {
    /// The machine's files.
    pub fn files(&self) -> Result<&dyn Files, Failure> {
        match self.opened()? {
            Opened::Live => Ok(self.host.get_or_init(|| Host::live().open())),
            Opened::Directory(root) => Ok(self.host.get_or_init(|| Host(root.clone()).open())),
            Opened::Capture(capture) => Ok(&capture.files),
            Opened::Export(_) => Err(self.bad(
                "an lstopo export lacks the kernel's files that this command reads; use `gpu-affinity capture` on that machine",
            )),
        }
    }

    /// The machine, with the site's corrections.
    pub fn machine(&self, site: &Site) -> Result<Node, Failure> {
        Ok(self.outline(site, Grain::Core)?.node)
    }

    /// The same, with its CPUs read no more finely than `grain`.
    pub fn outline(&self, site: &Site, grain: Grain) -> Result<Outline, Failure> {
        let outline = match self.opened()? {
            Opened::Export(export) => Ok(export.node.clone().into()),
            _ => {
                let files = self.files()?;
                Outline::read(files, grain).map(|mut outline| {
                    network::add_allowed_functions(files, &mut outline.node, &site.nic);
                    outline
                })
            }
        };
        self.tell_of_silence();
        let mut outline = outline.map_err(|error| self.bad(error))?;
        site.correct(&mut outline.node)
            .map_err(|why| Failure::input(format!("{}: {why}", self.site_path().display())))?;
        Ok(outline)
    }

    /// The outline's machine, with all the cores that this request's plan depends on.
    pub fn cores_for(
        &self,
        mut outline: Outline,
        request: &Request,
        settings: &Settings,
    ) -> Result<Node, Failure> {
        // An export has no files, and is whole.
        if let Ok(files) = self.files() {
            plan::read_cores_for(&mut outline, files, request, settings)
                .map_err(|error| self.bad(error))?;
        }
        Ok(outline.node)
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

    /// The files that the machine's drivers have withheld so far, if there are any.
    pub fn silence(&self) -> Option<Silence> {
        self.host.get()?.silence()
    }

    /// Says on stderr, once, that a driver does not answer.
    pub fn tell_of_silence(&self) {
        if let Some(silence) = self.silence()
            && !self.has_told_of_silence.replace(true)
        {
            outcome::print_stderr(&silence.to_string());
        }
    }

    /// What joins the machine's GPUs. On the live machine this asks NVML, which can take seconds.
    pub fn links(&self, node: &Node) -> Result<Links, Failure> {
        if let Opened::Export(export) = self.opened()? {
            return Ok(export.links.clone());
        }
        let mut links = Links::default();
        links.nvswitch = has_nvswitch(self.files()?, node);
        match self.nvlink_counts(node)? {
            Ok(counts) => counts
                .into_iter()
                .for_each(|(a, b, count)| links.insert(a, b, Link::counted(count))),
            Err(why) => links.trouble = Some(why),
        }
        Ok(links)
    }

    /// What NVML says, or said when the capture was made. The inner error is NVML's.
    pub fn nvlink_counts(&self, node: &Node) -> Result<Result<NvLinkCounts, String>, Failure> {
        let pairs = nvidia_pairs(node);
        Ok(match self.opened()? {
            Opened::Capture(capture) => Ok(capture.nvlinks.clone()),
            Opened::Live if !pairs.is_empty() => nvlink::query()
                .map_err(|error| error.to_string())
                .map(|nvml| {
                    pairs
                        .into_iter()
                        .filter_map(|(a, b)| Some((a, b, nvml.count(a, b)?)))
                        .collect()
                }),
            _ => Ok(Vec::new()),
        })
    }

    /// What NVML said when a capture was made, for the prolog's verdict on it.
    pub fn captured_nvlinks(&self) -> Result<Option<NvLinks>, Failure> {
        Ok(match self.opened()? {
            Opened::Capture(capture) if !capture.nvlinks.is_empty() => {
                Some(links::as_far_ends(&capture.nvlinks))
            }
            _ => None,
        })
    }

    /// Why the machine looks smaller than it is, if it comes from an export that was made inside a job.
    pub fn partial(&self) -> Option<&'static str> {
        matches!(self.opened(), Ok(Opened::Export(export)) if export.partial)
            .then_some(super::lstopo::PARTIAL)
    }

    /// Bad input, named by where the machine came from.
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
        let opened = self
            .node
            .as_deref()
            .map_or(Ok(Opened::Live), open)
            .map_err(|why| self.bad(why))?;
        Ok(self.opened.get_or_init(|| opened))
    }
}

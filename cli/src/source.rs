//! `--node` and `--config`: which machine a command looks at, and the site's settings for it.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use gpu_affinity_core::config::{DEFAULT_PATH, Site};
use gpu_affinity_core::health::NvLinks;
use gpu_affinity_core::node::{Files, Node};
use gpu_affinity_prolog::{Host, has_nvswitch, nvlink};

use crate::anchored::Anchored;
use crate::capture::{Capture, archive};
use crate::links::{self, Link, Links, NvLinkCounts, nvidia_pairs};
use crate::outcome::Failure;
use crate::{input, lstopo, xml};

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
}

#[derive(Debug)]
enum Opened {
    Live,
    Directory(PathBuf),
    Capture(Capture),
    Export(lstopo::Export),
}

impl Source {
    /// The site's settings.
    pub fn site(&self) -> Result<Site, Failure> {
        Site::load(self.config.as_deref()).map_err(Failure::input)
    }

    /// The machine's files.
    pub fn files(&self) -> Result<Box<dyn Files>, Failure> {
        match self.opened()? {
            Opened::Live => Ok(Box::new(Host::live())),
            Opened::Directory(root) => Ok(Box::new(Host(root.clone()))),
            Opened::Capture(capture) => Ok(Box::new(capture.files.clone())),
            Opened::Export(_) => Err(self.bad(
                "an lstopo export lacks the kernel's files that this command reads; use `gpu-affinity capture` on that machine",
            )),
        }
    }

    /// The machine, with the site's corrections.
    pub fn machine(&self, site: &Site) -> Result<Node, Failure> {
        let node = match self.opened()? {
            Opened::Live => Node::discover(&Anchored::new(Path::new("/"))),
            Opened::Directory(root) => Node::discover(&Anchored::new(root)),
            Opened::Capture(capture) => Node::discover(&capture.files),
            Opened::Export(export) => Ok(export.node.clone()),
        };
        let mut node = node.map_err(|error| self.bad(error))?;
        let config = self.config.as_deref().unwrap_or(Path::new(DEFAULT_PATH));
        site.correct(&mut node)
            .map_err(|why| Failure::input(format!("{}: {why}", config.display())))?;
        Ok(node)
    }

    /// What joins the machine's GPUs. On the live machine this asks NVML, which can take seconds.
    pub fn links(&self, node: &Node) -> Result<Links, Failure> {
        if let Opened::Export(export) = self.opened()? {
            return Ok(export.links.clone());
        }
        let mut links = Links::default();
        links.nvswitch = has_nvswitch(&*self.files()?, node);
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

/// Tells the kinds apart by their contents, whatever the file is called.
fn open(path: &Path) -> Result<Opened, String> {
    if path.is_dir() {
        return Ok(Opened::Directory(path.to_owned()));
    }
    let bytes = input::read(path).map_err(|error| error.to_string())?;
    match archive::is_archive(&bytes) {
        true => archive::read(&bytes).map(Opened::Capture),
        false => lstopo::read(&xml::decode(&bytes)).map(Opened::Export),
    }
}

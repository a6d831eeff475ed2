//! `--node` and `--config`: which machine a command looks at, and the site's settings for it.

use std::path::PathBuf;

use gpu_affinity_core::config::Site;
use gpu_affinity_core::node::{Files, Node};
use gpu_affinity_prolog::Host;

use crate::outcome::Failure;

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
}

impl Source {
    /// The site's settings.
    pub fn site(&self) -> Result<Site, Failure> {
        Site::load(self.config.as_deref()).map_err(Failure::input)
    }

    /// The machine's files.
    pub fn files(&self) -> Result<Box<dyn Files>, Failure> {
        Ok(Box::new(self.node.clone().map_or_else(Host::live, Host)))
    }

    /// The machine, with the site's corrections.
    pub fn machine(&self, site: &Site) -> Result<Node, Failure> {
        let mut node = Node::discover(&*self.files()?).map_err(|error| self.bad(error))?;
        site.correct(&mut node).map_err(Failure::input)?;
        Ok(node)
    }

    /// Bad input, named by where the machine came from.
    pub fn bad(&self, why: impl std::fmt::Display) -> Failure {
        match &self.node {
            Some(path) => Failure::input(format!("{}: {why}", path.display())),
            None => Failure::input(why),
        }
    }
}

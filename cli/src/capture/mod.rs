//! `capture`: the files that the other commands read, as one file for a bug report.

pub mod archive;
mod record;
mod redact;
mod snapshot;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use gpu_affinity_core::node::{FileError, Files, Node};
use gpu_affinity_prolog::{evidence, has_nvswitch};

use crate::links::NvLinkCounts;
use crate::outcome::{self, Failure};
use crate::source::Source;
use snapshot::Snapshot;

/// A machine, as the commands saw it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Capture {
    /// What they read.
    pub files: Snapshot,
    /// What NVML told them.
    pub nvlinks: NvLinkCounts,
}

/// Save the files that the other commands read, without host names or serial numbers
#[derive(Debug, clap::Args)]
pub struct Take {
    /// The file to write
    #[arg(value_name = "FILE.tar.gz")]
    file: PathBuf,
}

impl Take {
    /// Writes the capture.
    pub fn run(&self, source: &Source) -> Result<(), Failure> {
        let (mut files, found) = record(&*source.files()?);
        let mut nvlinks = Vec::new();
        match found {
            Ok(node) if Node::discover(&files).ok().as_ref() != Some(&node) => {
                return Err(source.bad("a copy of its files describes another machine; links in it must be relative and stay inside it"));
            }
            Ok(node) => match source.nvlink_counts(&node)? {
                Ok(counts) => nvlinks = counts,
                Err(why) => outcome::tell(&format!("the capture lacks the NVLinks: {why}")),
            },
            Err(error) if files.0.is_empty() => return Err(source.bad(error)),
            // A machine that cannot be read is the one most worth reporting.
            Err(error) => {
                outcome::tell(&format!("the capture ends where discovery fails: {error}"))
            }
        }
        redact::identifiers(&mut files);
        archive::write(&Capture { files, nvlinks })
            .and_then(|bytes| std::fs::write(&self.file, bytes))
            .map_err(|error| Failure::input(format!("{}: {error}", self.file.display())))
    }
}

/// Runs every reader of the machine, and keeps what they touch.
fn record(machine: &dyn Files) -> (Snapshot, Result<Node, FileError>) {
    let recorder = record::Recorder::new(machine);
    let found = Node::discover(&recorder);
    if let Ok(node) = &found {
        has_nvswitch(&recorder, node);
    }
    // Only the reads matter here: `check` meets the same error in the capture.
    let _ = evidence(&recorder);
    (recorder.finish(), found)
}

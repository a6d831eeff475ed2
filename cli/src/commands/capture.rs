//! `gpu-affinity capture`: the files that the other commands read, as one file for a bug report.

use std::path::PathBuf;

use gpu_affinity_core::node::Node;

use crate::input::capture::{Capture, archive, record, redact};
use crate::input::file;
use crate::input::source::Source;
use crate::outcome::{self, Failure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The file to write
    #[arg(value_name = "FILE.tar.gz")]
    file: PathBuf,
}

impl Args {
    /// Writes the capture.
    pub fn run(&self, source: &Source) -> Result<(), Failure> {
        let (mut files, found) = record(source.files()?);
        let mut nvlinks = Vec::new();
        match found {
            Ok(node) if Node::discover(&files).ok().as_ref() != Some(&node) => {
                return Err(source.bad("a copy of its files describes another machine; links in it must be relative and stay inside it"));
            }
            Ok(node) => match source.nvlink_counts(&node)? {
                Ok(counts) => nvlinks = counts,
                Err(why) => outcome::print_stderr(&format!("the capture lacks the NVLinks: {why}")),
            },
            Err(error) if files.0.is_empty() => return Err(source.bad(error)),
            // A machine that cannot be read is the one most worth reporting.
            Err(error) => {
                outcome::print_stderr(&format!("the capture ends where discovery fails: {error}"))
            }
        }
        redact::identifiers(&mut files);
        archive::write(&Capture { files, nvlinks })
            .and_then(|bytes| file::write(&self.file, &bytes))
            .map_err(|error| Failure::input(format!("{}: {error}", self.file.display())))
    }
}

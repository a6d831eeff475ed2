//! What kind of thing `--node` names.

use std::path::{Path, PathBuf};

use super::capture::{Capture, archive};
use super::{file, lookalike, lstopo, xml};

/// The source of the machine, once `--node` has been opened.
#[derive(Debug)]
pub enum Opened {
    Live,
    Directory(PathBuf),
    Capture(Capture),
    Export(Box<lstopo::Export>),
}

/// Tells the kinds apart by their contents, whatever the file is called.
pub fn open(path: &Path) -> Result<Opened, String> {
    if path.is_dir() {
        return Ok(Opened::Directory(path.to_owned()));
    }
    let bytes = file::read(path).map_err(|error| error.to_string())?;
    if archive::is_archive(&bytes) {
        return archive::read(&bytes).map(Opened::Capture);
    }
    let text = xml::decode(&bytes);
    if lstopo::is_export(&text) {
        lstopo::read(&text).map(|export| Opened::Export(export.into()))
    } else {
        Err(lookalike::refusal(&bytes))
    }
}

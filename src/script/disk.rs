//! The search on the real files, which belong to the user. Root never runs it.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use itertools::Itertools;

use super::files::{Entry, ScriptFiles};
use super::finding::{CommandSigns, SignKind};
use crate::sys::child::{self, Child};

/// The search's timeout. With the time to start and end the child, a launch waits a second at most.
pub const PATIENCE: Duration = Duration::from_millis(900);

/// The real files, as this process sees them.
#[derive(Debug, Clone, Copy)]
pub struct Disk;

impl ScriptFiles for Disk {
    fn entry(&self, path: &Path) -> Option<Entry> {
        let found = fs::metadata(real_path(path)?).ok()?;
        if found.is_dir() {
            None
        } else if found.is_file() {
            Some(Entry::File {
                bytes: found.len(),
                is_executable: found.permissions().mode() & 0o111 != 0,
            })
        } else {
            Some(Entry::Special)
        }
    }

    fn read(&self, path: &Path, bytes: usize) -> Option<Vec<u8>> {
        // A FIFO may have taken the file's place.
        let mut options = fs::File::options();
        options
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        let mut text = Vec::new();
        let file = options.open(real_path(path)?).ok()?;
        file.take(bytes as u64).read_to_end(&mut text).ok()?;
        Some(text)
    }
}

/// The path on disk for a path from the search. The search works on text, where U+FFFD replaces bytes that are not
/// UTF-8. A name with U+FFFD in it means the one entry of its directory that gives the same text.
fn real_path(path: &Path) -> Option<PathBuf> {
    let mut real = PathBuf::new();
    for part in path {
        let text = part.to_string_lossy();
        if text.contains(char::REPLACEMENT_CHARACTER) {
            let names = fs::read_dir(&real).ok()?.flatten().map(|it| it.file_name());
            real.push(
                names
                    .filter(|name| name.to_string_lossy() == text)
                    .exactly_one()
                    .ok()?,
            );
        } else {
            real.push(part);
        }
    }
    Some(real)
}

/// The real files, for a search in a child process. The child tells its parent each sign as soon as it is found.
struct DiskInChild;

impl ScriptFiles for DiskInChild {
    fn entry(&self, path: &Path) -> Option<Entry> {
        Disk.entry(path)
    }

    fn read(&self, path: &Path, bytes: usize) -> Option<Vec<u8>> {
        Disk.read(path, bytes)
    }

    fn keep(&self, so_far: &CommandSigns) {
        child::answer(&Progress::SoFar(so_far.clone()));
    }
}

/// What the child tells its parent: the signs so far, or all the signs once the search has ended.
#[derive(serde::Serialize, serde::Deserialize)]
enum Progress {
    SoFar(CommandSigns),
    Done(CommandSigns),
}

/// Runs a search in a child, which is left behind if a file server holds it up. The step is then
/// unread, but the signs that were seen until then count.
pub fn scan_in_time(search: impl FnOnce(&dyn ScriptFiles) -> CommandSigns) -> CommandSigns {
    let work = || child::answer(&Progress::Done(search(&DiskInChild)));
    let (end, answers) = match Child::fork(&[], work) {
        Ok(mut child) => (child.wait(PATIENCE), child.answers()),
        Err(error) => (Err(error), Vec::new()),
    };
    let mut finding = CommandSigns::default();
    for answer in answers {
        match answer {
            Progress::SoFar(signs) => finding.merge(&signs),
            Progress::Done(all) => return all,
        }
    }
    let why = end.map_or_else(
        |error| error.to_string(),
        |status| format!("the search ended with {status}"),
    );
    finding.add(
        SignKind::Unread,
        &format!("its files could not be read: {why}"),
        None,
    );
    finding
}

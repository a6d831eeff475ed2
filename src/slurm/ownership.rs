//! Whether an ordinary user could change what a path leads to.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::conf::user_id;

const STICKY: u32 = 0o1000;
/// The most symbolic links that are followed in one path, as in Linux.
const MOST_LINKS: usize = 40;

/// The first directory, link or file on the way to `path` that root must not trust, and why. It is
/// an error if nothing is there.
pub fn check_ownership(path: &Path) -> io::Result<Option<(PathBuf, String)>> {
    let parts = |path: &Path| Vec::from_iter(path.iter().rev().map(PathBuf::from));
    let mut pending = parts(&std::path::absolute(path)?);
    let mut reached = PathBuf::new();
    let mut fault = None;
    let mut links = 0;
    let mut in_sticky = false;
    while let Some(part) = pending.pop() {
        // `reached` has no link in it, so `..` is its parent.
        if part == Path::new("..") {
            reached.pop();
        } else {
            reached.push(part);
        }
        let found = fs::symlink_metadata(&reached)?;
        let owner = found.uid();
        let mode = found.mode();
        let is_link = found.is_symlink();
        // In a sticky directory such as /tmp, others can replace only what they own.
        let is_sticky = found.is_dir() && mode & STICKY != 0;
        let why = if mode & 0o022 != 0 && !is_sticky && !is_link {
            Some(format!(
                "others can write it (mode {:03o}); run chmod go-w on it",
                mode & 0o777
            ))
        } else if owner != 0 && (in_sticky || !is_link) && Some(owner) != user_id() {
            Some(format!(
                "its owner, uid {owner}, is neither root nor SlurmUser"
            ))
        } else {
            None
        };
        if fault.is_none()
            && let Some(why) = why
        {
            fault = Some((reached.clone(), why));
        }
        if !is_link {
            in_sticky = is_sticky;
        } else if links == MOST_LINKS {
            return Err(io::Error::from_raw_os_error(libc::ELOOP));
        } else {
            links += 1;
            pending.extend(parts(&fs::read_link(&reached)?));
            reached.pop();
        }
    }
    Ok(fault)
}

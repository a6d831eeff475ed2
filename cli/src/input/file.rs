//! Reading and writing a file that the user names.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

/// The largest file read. An lstopo export of a large machine takes 300 kB.
const FILE_BYTES: usize = 16 << 20;

/// A whole file, which may be a pipe.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    match bytes.len() {
        0 => Err(io::Error::other("the file is empty")),
        1..=FILE_BYTES => Ok(bytes),
        _ => Err(io::Error::other(format!(
            "the file is over the limit of {} MiB",
            FILE_BYTES >> 20
        ))),
    }
}

/// Writes a file whole or not at all: a full disk leaves the old file as it was.
pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    let target = match &old {
        Some(old) if old.is_file() => {
            // Renaming would also replace a file that the user may not write.
            File::options().write(true).open(path)?;
            fs::canonicalize(path)?
        }
        None if !path.is_symlink() => std::path::absolute(path)?,
        // A pipe, a terminal or a link to nothing has no contents to lose, and must not be replaced.
        _ => return fs::write(path, bytes),
    };
    let mut new = tempfile::Builder::new()
        .prefix(".gpu-affinity-")
        .make_in(target.parent().unwrap_or(&target), |name| {
            File::create_new(name)
        })?;
    if let Some(old) = old {
        // Only root may give a file away. For others it becomes their own.
        let _ = fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
        new.as_file().set_permissions(old.permissions())?;
    }
    new.as_file_mut().write_all(bytes)?;
    // A network file system may report a full quota only now.
    new.as_file().sync_all()?;
    new.persist(target)?;
    Ok(())
}

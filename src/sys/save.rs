//! Writes the files that root keeps under `/run`.
#![forbid(unsafe_code)]

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// Replaces a file whole. Everybody may read it, whatever this process's umask.
pub fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    create_parent(path)?;
    let new = path.with_extension(std::process::id().to_string());
    let mut options = File::options();
    let mut file = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&new)?;
    let saved = (file.write_all(text.as_bytes()))
        .and_then(|()| file.set_permissions(Permissions::from_mode(0o644)))
        .and_then(|()| fs::rename(&new, path));
    if saved.is_err() {
        let _ = fs::remove_file(&new);
    }
    saved
}

/// Creates a file's directory. Everybody may enter it, whatever this process's umask.
pub fn create_parent(path: &Path) -> io::Result<()> {
    let parent = path.with_file_name("");
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(&parent)?;
    fs::set_permissions(parent, Permissions::from_mode(0o755))
}

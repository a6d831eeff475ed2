//! Reading a file that the user names.

use std::fs::File;
use std::io::{self, Read};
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

//! What a search asks of the user's files.

use std::path::Path;

use super::finding::CommandSigns;

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    /// A regular file.
    File {
        /// Its length.
        bytes: u64,
        /// Whether anybody may run it.
        is_executable: bool,
    },
    /// A FIFO, a device or a socket, which is never opened: that could block, or take the job's input.
    Special,
}

/// The user's files.
pub trait ScriptFiles {
    /// What is at this path. `None` if there is nothing, or a directory.
    fn entry(&self, path: &Path) -> Option<Entry>;
    /// A regular file's first bytes.
    fn read(&self, path: &Path, bytes: usize) -> Option<Vec<u8>>;
    /// Receives the signs so far whenever a new one is found, since reading the next file may hang.
    fn keep(&self, _so_far: &CommandSigns) {}
}

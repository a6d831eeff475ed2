//! A directory's files, opened from descriptors near them. Shorter path walks save a plan
//! about 4% of its time.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use gpu_affinity_core::node::{Directory, Files};
use rustix::fs::{Mode, OFlags};

/// Most of the files are under the first.
const ANCHORS: [&str; 2] = ["sys/devices/system/cpu/", "sys/"];

/// Reads what a [`Directory`] does.
pub struct Anchored {
    directory: Directory,
    anchors: [Option<OwnedFd>; ANCHORS.len()],
}

impl Anchored {
    /// An anchor that cannot be opened is passed over, so that an error names the file that was wanted.
    pub fn new(root: &Path) -> Self {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = |anchor| rustix::fs::open(root.join(anchor), flags, Mode::empty()).ok();
        Self {
            directory: Directory(root.to_owned()),
            anchors: ANCHORS.map(open),
        }
    }
}

impl Files for Anchored {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        let nearest = (ANCHORS.iter().zip(&self.anchors))
            .find_map(|(name, anchor)| anchor.as_ref().zip(path.strip_prefix(name)));
        let Some((anchor, rest)) = nearest else {
            return self.directory.read(path, limit);
        };
        // Non-blocking, so that a pipe in place of a file cannot hang the reader.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::openat(anchor, rest, flags, Mode::empty())?;
        Directory::read_open(file.into(), path, limit)
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        self.directory.list(path)
    }

    fn link(&self, path: &str) -> io::Result<String> {
        self.directory.link(path)
    }
}

//! Notes every file, directory and link that is read, so that a capture holds those and no others.

use std::cell::RefCell;
use std::io;

use gpu_affinity_core::sys::Files;

use super::snapshot::{self, Entry, Snapshot};

/// Passes each read on to a machine's files, and records the result.
pub struct Recorder<'a> {
    source: &'a dyn Files,
    seen: RefCell<Snapshot>,
}

impl<'a> Recorder<'a> {
    /// Starts with nothing noted.
    pub fn new(source: &'a dyn Files) -> Self {
        Self {
            source,
            seen: RefCell::default(),
        }
    }

    /// All that was read.
    pub fn finish(self) -> Snapshot {
        self.seen.into_inner()
    }

    /// Records and returns the target of the link at `path`, whose directories must not be links. A link that
    /// leaves the tree is not recorded, and a file that is read through it is recorded under the link's own name.
    fn note_link(&self, path: &str) -> Option<String> {
        let target = self.source.link(path).ok();
        let target = target.filter(|target| snapshot::stays_inside(path, target))?;
        self.seen
            .borrow_mut()
            .0
            .insert(path.to_owned(), Entry::Link(target.clone()));
        Some(target)
    }

    fn follow(&self, path: &str) -> io::Result<String> {
        snapshot::resolve(path, |path| self.note_link(path))
    }

    fn note_error(&self, path: String, error: &io::Error) {
        let missing = matches!(
            error.kind(),
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::IsADirectory
        );
        if !missing && let Some(number) = error.raw_os_error() {
            self.seen
                .borrow_mut()
                .0
                .insert(path, Entry::Unreadable(number));
        }
    }
}

impl Files for Recorder<'_> {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        let real = self.follow(path)?;
        let bytes = self
            .source
            .read(path, limit)
            .inspect_err(|error| self.note_error(real.clone(), error))?;
        let entries = &mut self.seen.borrow_mut().0;
        if !matches!(entries.get(&real), Some(Entry::File(longer)) if longer.len() > bytes.len()) {
            entries.insert(real, Entry::File(bytes.clone()));
        }
        Ok(bytes)
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let real = self.follow(path)?;
        let names = self
            .source
            .list(path)
            .inspect_err(|error| self.note_error(real.clone(), error))?;
        // A name that is only listed becomes an empty directory. As an empty file it would tell a
        // later release, which may read it, something that the machine never said.
        for path in names
            .iter()
            .map(|name| format!("{real}/{name}"))
            .chain([real.clone()])
        {
            if self.note_link(&path).is_none() {
                let mut seen = self.seen.borrow_mut();
                seen.0.entry(path).or_insert(Entry::Directory);
            }
        }
        Ok(names)
    }

    fn link(&self, path: &str) -> io::Result<String> {
        if let Some((directory, name)) = path.rsplit_once('/') {
            self.note_link(&format!("{}/{name}", self.follow(directory)?));
        }
        self.source.link(path)
    }
}

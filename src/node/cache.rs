//! The facts that root saves from one reading of the machine for the next, and when each expires.
//!
//! | Fact | Holds until |
//! |---|---|
//! | An NVIDIA GPU's `information` | the driver binds that GPU anew, as it does when it is reloaded |
//! | What the rules need of an adapter's VPD | the kernel finds that adapter anew |
//! | A CPU's topology | another set of CPUs is online |
//! | That a file's driver does not answer | the reader that is stuck in it has died |
//!
//! The file is under `/run`, so none outlives a boot.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use super::{cpu, nvidia, vpd};
use crate::sys::{Directory, Files, deadline, save};

/// The cache's path, relative to the root directory.
pub const CACHE_FILE: &str = "run/gpu-affinity/machine";

/// The file's header. After it come the path, key and text of each fact. Every field ends in a NUL.
const FORMAT: &str = "gpu-affinity machine 1\0";
/// The key of a file whose reader is stuck. The fact's text is then the reader's pid.
const STUCK: &str = "stuck";

/// The cached text of one file.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Fact {
    /// Something cheap to read that changes whenever the file may have.
    key: String,
    text: String,
}

/// Facts, by the path of their file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct TopologyCache(BTreeMap<String, Fact>);

impl TopologyCache {
    /// Reads the cache. It is empty if its file is missing, cut short or of another format.
    pub fn load(directory: &Directory) -> Self {
        let text = directory.text(CACHE_FILE).unwrap_or_default();
        Self::parse(&text).unwrap_or_default()
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.strip_prefix(FORMAT)?.strip_suffix('\0')?.split('\0');
        let mut facts = Self::default();
        while let Some(path) = fields.next() {
            facts.insert(path, fields.next()?, fields.next()?);
        }
        Some(facts)
    }

    pub fn save(&self, directory: &Directory) -> io::Result<()> {
        save::replace_file(&directory.0.join(CACHE_FILE), &self.to_text())
    }

    fn to_text(&self) -> String {
        let line = |(path, Fact { key, text }): (_, &Fact)| format!("{path}\0{key}\0{text}\0");
        FORMAT.to_owned() + &self.0.iter().map(line).collect::<String>()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A file's text, if it was saved under this key.
    pub fn text(&self, path: &str, key: &str) -> Option<&str> {
        let fact = self.0.get(path).filter(|fact| fact.key == key)?;
        Some(&fact.text)
    }

    /// Whether an earlier reader is still stuck in this file.
    pub fn is_stuck(&self, path: &str) -> bool {
        let reader = self.text(path, STUCK).and_then(|pid| pid.parse().ok());
        reader.is_some_and(deadline::is_stuck)
    }

    /// Whether an earlier reader is still stuck in a file of an NVIDIA GPU.
    pub fn is_stuck_in_nvidia(&self) -> bool {
        let mut paths = self.0.keys();
        paths.any(|path| nvidia::is_gpu_file(path) && self.is_stuck(path))
    }

    /// Adds what a file said, unless it may say more later.
    pub fn note(&mut self, path: &str, key: &str, bytes: &[u8]) {
        if let Ok(text) = str::from_utf8(bytes)
            && !text.contains('\0')
            && (nvidia::binding_of(path).is_none() || nvidia::is_complete(text))
        {
            self.insert(path, key, text);
        }
    }

    pub fn note_stuck(&mut self, path: &str, reader: i32) {
        self.insert(path, STUCK, &reader.to_string());
    }

    /// Merges `newer` into these facts, and leaves out every fact that has expired.
    pub fn updated(&self, newer: Self, directory: &Directory) -> Self {
        let now = CacheKeys::default();
        let holds = |path: &str, fact: &Fact| now.of(directory, path).as_ref() == Some(&fact.key);
        let older = self.0.clone().into_iter();
        let older = older.filter(|(path, fact)| holds(path, fact) || self.is_stuck(path));
        let newer = newer.0.into_iter();
        let newer = newer.filter(|(path, fact)| holds(path, fact) || fact.key == STUCK);
        Self(older.chain(newer).collect())
    }

    fn insert(&mut self, path: &str, key: &str, text: &str) {
        let (key, text) = (key.to_owned(), text.to_owned());
        self.0.insert(path.to_owned(), Fact { key, text });
    }
}

/// Works out the current key of each file, without calling a driver.
#[derive(Debug, Default)]
pub(super) struct CacheKeys {
    cpus: OnceCell<Option<String>>,
}

impl CacheKeys {
    /// `None` for a file that is never saved.
    pub fn of(&self, directory: &Directory, path: &str) -> Option<String> {
        if cpu::is_topology(path) {
            let online = || directory.text(cpu::ONLINE).ok();
            return self.cpus.get_or_init(online).clone();
        }
        // sysfs gives each new link an inode number that it has not used before. procfs reuses its numbers,
        // and its times change whenever the kernel drops its caches.
        let link = nvidia::binding_of(path).or_else(|| vpd::function_of(path).map(Into::into))?;
        let link = fs::symlink_metadata(directory.0.join(link)).ok()?;
        let file = fs::metadata(directory.0.join(path)).ok()?;
        // The driver's own file has no length. A copy that is laid over it can be edited in place.
        let (seconds, nanoseconds) = if file.len() > 0 {
            (file.ctime(), file.ctime_nsec())
        } else {
            (0, 0)
        };
        Some(format!(
            "{} {} {seconds}.{nanoseconds}",
            link.ino(),
            file.ino()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_short_gives_no_part_of_a_fact() {
        let mut facts = TopologyCache::default();
        facts.insert("a/path", "0-15", "0,8\n");
        let text = facts.to_text();
        assert_eq!(TopologyCache::parse(&text), Some(facts));
        for length in 0..text.len() {
            assert_eq!(TopologyCache::parse(&text[..length]), None, "{length}");
        }
    }
}

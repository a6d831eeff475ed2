//! A tree of files in memory. No path in it can lead to the real file system.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use gpu_affinity_core::sys::Files;

/// The most symbolic links that one path may go through, as in Linux.
const MOST_LINKS: usize = 40;

/// One name in the tree.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    /// A directory. One with entries beneath it need not be listed itself.
    Directory,
    /// A file's contents.
    File(Vec<u8>),
    /// A symbolic link's text.
    Link(String),
    /// A file that could not be read, and the error's number. EPERM marks another job's AMD GPU.
    Unreadable(i32),
}

/// The entries, by their path from the root.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Snapshot(pub BTreeMap<String, Entry>);

/// Resolves the links in a path. `link_at` returns the target if its argument is a link, and is only given paths
/// whose directories are already resolved.
pub fn resolve(path: &str, mut link_at: impl FnMut(&str) -> Option<String>) -> io::Result<String> {
    let parts = |path: &str| path.rsplit('/').map(str::to_owned).collect::<Vec<_>>();
    let mut done = Vec::new();
    let mut pending = parts(path);
    let mut links = 0;
    while let Some(part) = pending.pop() {
        match part.as_str() {
            "" | "." => {}
            ".." => {
                if done.pop().is_none() {
                    return Err(io::ErrorKind::NotFound.into());
                }
            }
            _ => {
                done.push(part);
                if let Some(target) = link_at(&done.join("/")) {
                    links += 1;
                    if links > MOST_LINKS {
                        return Err(io::Error::other("too many levels of symbolic links"));
                    }
                    done.pop();
                    pending.extend(parts(&target));
                }
            }
        }
    }
    Ok(done.join("/"))
}

/// Whether a link at `path` names a place inside the tree.
pub fn stays_inside(path: &str, target: &str) -> bool {
    !target.starts_with('/') && resolve(&format!("{path}/../{target}"), |_| None).is_ok()
}

impl Snapshot {
    fn link_at(&self, path: &str) -> Option<String> {
        match self.0.get(path)? {
            Entry::Link(target) => Some(target.clone()),
            _ => None,
        }
    }

    fn follow(&self, path: &str) -> io::Result<String> {
        resolve(path, |path| self.link_at(path))
    }
}

impl Files for Snapshot {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        match self.0.get(&self.follow(path)?) {
            Some(Entry::File(bytes)) => Ok(bytes[..bytes.len().min(limit)].to_vec()),
            Some(Entry::Unreadable(number)) => Err(io::Error::from_raw_os_error(*number)),
            _ => Err(absent()),
        }
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let directory = self.follow(path)?;
        let prefix = format!("{directory}/");
        let beneath = self
            .0
            .range(prefix.clone()..)
            .map_while(|(path, _)| path.strip_prefix(&prefix));
        let names: BTreeSet<&str> = beneath.filter_map(|rest| rest.split('/').next()).collect();
        match self.0.get(&directory) {
            Some(Entry::Unreadable(number)) => Err(io::Error::from_raw_os_error(*number)),
            Some(Entry::File(_)) => Err(io::ErrorKind::NotADirectory.into()),
            None if names.is_empty() => Err(absent()),
            _ => Ok(names.into_iter().map(str::to_owned).collect()),
        }
    }

    fn link(&self, path: &str) -> io::Result<String> {
        let (directory, name) = path.rsplit_once('/').ok_or_else(absent)?;
        self.link_at(&format!("{}/{name}", self.follow(directory)?))
            .ok_or_else(absent)
    }
}

fn absent() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "not in the capture")
}

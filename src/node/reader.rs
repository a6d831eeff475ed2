//! One reading of a machine: from the cache where that holds, and from drivers under a time limit.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::cache::{CacheKeys, TopologyCache};
use super::{Vpd, link, nvidia, private, vpd};
use crate::sys::deadline::Unread;
use crate::sys::limits::FILE_BYTES;
use crate::sys::{Directory, Files, deadline, printable};

/// The directories whose files can hang in a driver. NVIDIA's files take the driver's one lock, KFD's
/// take a GPU's power lock, and a port's state and rate are commands to the adapter's firmware.
const DRIVERS: [&str; 3] = ["proc/driver/", "sys/class/kfd/", "sys/class/infiniband/"];
/// The longest that one reading of a machine waits, for all its drivers together.
const LIMIT: Duration = Duration::from_millis(1800);
/// A device that is being reset holds up whoever reads its config space. So its ids, which come
/// first, are read under the time limit before the rest is.
const ID_BYTES: usize = 4;

/// The files whose drivers did not answer in time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DriverTimeout {
    /// The files, relative to the root. There is at least one.
    pub paths: Vec<String>,
    /// The processes that this reading left waiting for them. Each dies when its driver lets it go.
    pub readers: Vec<i32>,
}

impl fmt::Display for DriverTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = printable(self.paths.first().map_or("", String::as_str));
        write!(f, "a driver does not answer, so /{first} ")?;
        match self.paths.len() {
            0 | 1 => f.write_str("was not read"),
            all => write!(f, "and {} more were not read", all - 1),
        }
    }
}

/// A machine's files. It waits for drivers less than two seconds in all, and a file that they
/// withhold fails as timed out. A driver is asked for each file only once, so it takes a new `Reader`
/// to see a later state.
/// A file that could name the host or a serial number is cut down to what the checks need.
#[derive(Debug)]
pub struct Reader {
    directory: Directory,
    /// Drivers' files that are to be asked for with the next one that is read.
    announced: RefCell<BTreeSet<String>>,
    answers: RefCell<BTreeMap<String, Result<Vec<u8>, Unread>>>,
    waited: Cell<Duration>,
    cache: TopologyCache,
    keys: CacheKeys,
    /// What has been read that the cache lacks.
    learnt: RefCell<TopologyCache>,
    nvidia: Cell<NvidiaReads>,
}

/// How the files of NVIDIA GPUs are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum NvidiaReads {
    /// Like all others, which is quickest. Each file that hangs leaves a process waiting.
    Together,
    /// One after another, until one hangs.
    InTurn,
    /// Only from the cache, since a process is waiting for the driver already.
    Stopped,
}

impl Reader {
    /// For the machine whose `sys/` and `proc/` are under this directory.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        let directory = Directory(root.into());
        Self {
            announced: RefCell::default(),
            answers: RefCell::default(),
            waited: Cell::default(),
            cache: TopologyCache::load(&directory),
            keys: CacheKeys::default(),
            learnt: RefCell::default(),
            nvidia: Cell::new(NvidiaReads::Together),
            directory,
        }
    }

    /// Lets at most one process wait for NVIDIA's driver. `is_taken` says that the caller knows of a
    /// process that is waiting already.
    pub fn with_one_nvidia_waiter(self, is_taken: bool) -> Self {
        if is_taken || self.cache.is_stuck_in_nvidia() {
            self.nvidia.set(NvidiaReads::Stopped);
        } else {
            self.nvidia.set(NvidiaReads::InTurn);
        }
        self
    }

    /// Whether a process may be waiting for NVIDIA's driver now.
    pub fn has_nvidia_waiter(&self) -> bool {
        self.nvidia.get() == NvidiaReads::Stopped
    }

    /// The files that drivers have withheld so far, if there are any.
    pub fn timeout(&self) -> Option<DriverTimeout> {
        let mut paths = Vec::new();
        let mut readers = Vec::new();
        for (path, answer) in self.answers.borrow().iter() {
            if let Err(Unread::TimedOut(reader)) = answer {
                paths.push(path.clone());
                readers.extend(reader);
            }
        }
        if paths.is_empty() {
            return None;
        }
        Some(DriverTimeout { paths, readers })
    }

    /// Adds what this reading has learnt to the cache, for root. False if there is nothing new.
    pub fn save(&self) -> io::Result<bool> {
        let learnt = self.learnt.take();
        if learnt.is_empty() {
            return Ok(false);
        }
        let cache = self.cache.updated(learnt, &self.directory);
        cache.save(&self.directory).map(|()| true)
    }

    /// Sees that each of these files has an answer.
    fn ask(&self, paths: impl IntoIterator<Item = String>, bytes: usize) {
        if self.nvidia.get() == NvidiaReads::Together {
            return self.ask_together(paths, bytes);
        }
        let (of_nvidia, others): (Vec<_>, Vec<_>) =
            paths.into_iter().partition(|it| nvidia::is_gpu_file(it));
        self.ask_together(others, bytes);
        for path in of_nvidia {
            self.ask_together([path.clone()], bytes);
            if matches!(self.answers.borrow()[&path], Err(Unread::TimedOut(_))) {
                self.nvidia.set(NvidiaReads::Stopped);
            }
        }
    }

    fn ask_together(&self, paths: impl IntoIterator<Item = String>, bytes: usize) {
        let mut answers = self.answers.borrow_mut();
        let mut learnt = self.learnt.borrow_mut();
        let mut unknown = Vec::new();
        let mut keys = Vec::new();
        for path in Vec::from_iter(paths.into_iter().filter(|it| !answers.contains_key(it))) {
            let key = self.keys.of(&self.directory, &path);
            if let Some(text) = key.as_ref().and_then(|key| self.cache.text(&path, key)) {
                answers.insert(path, Ok(text.into()));
            } else if self.cache.is_stuck(&path)
                || (self.has_nvidia_waiter() && nvidia::is_gpu_file(&path))
            {
                answers.insert(path, Err(Unread::TimedOut(None)));
            } else {
                unknown.push(path);
                keys.push(key);
            }
        }
        if unknown.is_empty() {
            return;
        }
        let start = Instant::now();
        // A third of the time that is left is kept back, so that one silent driver leaves time for the next.
        let limit = LIMIT.saturating_sub(self.waited.get()) * 2 / 3;
        let read = |path: &String| {
            let bytes = self.directory.read(path, bytes)?;
            Ok(match vpd::function_of(path) {
                Some(_) => Vpd::parse(&bytes).to_text().into_bytes(),
                None => bytes,
            })
        };
        let found = deadline::read_each(&unknown, limit, read);
        self.waited.set(self.waited.get() + start.elapsed());
        for ((path, key), answer) in unknown.into_iter().zip(keys).zip(found) {
            match (&answer, key) {
                (Ok(bytes), Some(key)) => learnt.note(&path, &key, bytes),
                (Err(Unread::TimedOut(Some(reader))), _) => learnt.note_stuck(&path, *reader),
                _ => {}
            }
            answers.insert(path, answer);
        }
    }

    fn answer(&self, path: &str) -> io::Result<Vec<u8>> {
        match self.answers.borrow().get(path) {
            Some(Ok(bytes)) => Ok(bytes.clone()),
            Some(Err(Unread::Failed(number))) => Err(io::Error::from_raw_os_error(*number)),
            Some(Err(Unread::TimedOut(_))) | None => {
                Err(io::Error::from_raw_os_error(libc::ETIMEDOUT))
            }
        }
    }

    fn read_whole(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        if calls_a_driver(path) {
            if !self.answers.borrow().contains_key(path) {
                self.announced.borrow_mut().insert(path.into());
                self.ask(self.announced.take(), FILE_BYTES + 1);
            }
            return self.answer(path);
        }
        let Some(key) = self.keys.of(&self.directory, path) else {
            return self.directory.read(path, limit);
        };
        if let Some(text) = self.cache.text(path, &key) {
            return Ok(text.into());
        }
        let bytes = self.directory.read(path, limit)?;
        if bytes.len() < limit {
            self.learnt.borrow_mut().note(path, &key, &bytes);
        }
        Ok(bytes)
    }
}

impl Files for Reader {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = match path {
            private::KERNEL_LOG => private::fault_records(self.directory.open(path)?, limit)?,
            private::COMMAND_LINE => private::iommu_arguments(&self.read_whole(path, FILE_BYTES)?),
            private::NVIDIA_VERSION => {
                private::without_builder(&self.read_whole(path, FILE_BYTES)?)
            }
            _ if is_config_space(path) => {
                self.ask([path.into()], ID_BYTES);
                self.answer(path)?;
                private::acs_registers(&self.directory.open(path)?)
            }
            _ => self.read_whole(path, limit)?,
        };
        bytes.truncate(limit);
        Ok(bytes)
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        self.directory.list(path)
    }

    fn link(&self, path: &str) -> io::Result<String> {
        self.directory.link(path)
    }

    fn ask_ahead(&self, paths: &[String]) {
        let those = |test: fn(&str) -> bool| paths.iter().filter(move |it| test(it)).cloned();
        self.announced.borrow_mut().extend(those(calls_a_driver));
        self.ask(those(is_config_space), ID_BYTES);
    }
}

fn calls_a_driver(path: &str) -> bool {
    DRIVERS.iter().any(|root| path.starts_with(root))
        || link::is_link_file(path)
        || path.ends_with("/phys_port_name")
        || vpd::function_of(path).is_some()
}

fn is_config_space(path: &str) -> bool {
    path.starts_with("sys/bus/pci/") && path.ends_with("/config")
}

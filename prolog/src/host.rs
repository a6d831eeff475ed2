//! A machine's files, with the few that are special or private cut down to what the checks need.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpu_affinity_core::health::{Acs, KernelLog};
use gpu_affinity_core::node::{Directory, Files, OpenDirectory, Silence};

pub(crate) const KERNEL_LOG: &str = "dev/kmsg";
pub(crate) const COMMAND_LINE: &str = "proc/cmdline";
pub(crate) const NVIDIA_VERSION: &str = "proc/driver/nvidia/version";
pub(crate) const CONFIG_BYTES: usize = 4096;
/// A device that is being reset holds up whoever reads its config space. So its ids, which come
/// first, are read under the time limit before the rest is.
const ID_BYTES: usize = 4;

/// A directory that holds `sys/` and `proc/`, like [`Directory`], except for four kinds of file.
///
/// | File | What a read gives |
/// |---|---|
/// | `dev/kmsg` | The records of IOMMU faults |
/// | `proc/cmdline` | The words about the IOMMU |
/// | `proc/driver/nvidia/version` | The version, without who built it |
/// | A PCI `config` | The capability headers that lead to ACS, and its registers; the rest is zero |
///
/// So a copy of what was read holds no host name or serial number.
#[derive(Debug, Clone)]
pub struct Host(pub PathBuf);

impl Host {
    /// The machine that this process runs on.
    pub fn live() -> Self {
        Self("/".into())
    }

    /// The same files, for one reading of the machine, with one time limit for all its drivers.
    pub fn open(&self) -> OpenHost {
        OpenHost {
            root: self.0.clone(),
            directory: Directory(self.0.clone()).open(),
        }
    }
}

/// Each read has a time limit of its own.
impl Files for Host {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        self.open().read(path, limit)
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        Directory(self.0.clone()).list(path)
    }

    fn link(&self, path: &str) -> io::Result<String> {
        Directory(self.0.clone()).link(path)
    }
}

/// A [`Host`] that is being read, as an [`OpenDirectory`] is.
#[derive(Debug)]
pub struct OpenHost {
    root: PathBuf,
    directory: OpenDirectory,
}

impl OpenHost {
    /// The files that drivers have withheld so far, if there are any.
    pub fn silence(&self) -> Option<Silence> {
        self.directory.silence()
    }

    fn open(&self, path: &str) -> io::Result<File> {
        let mut options = OpenOptions::new();
        let options = options.read(true).custom_flags(libc::O_NONBLOCK);
        options.open(self.root.join(path))
    }

    fn words(&self, path: &str, keep: fn(&str) -> bool, end: &str) -> io::Result<Vec<u8>> {
        let text = self.directory.text(path).map_err(|error| error.source)?;
        let words = text.split_whitespace();
        let words = words.take_while(|word| !word.starts_with(end));
        let kept: Vec<&str> = words.filter(|word| keep(word)).collect();
        Ok(kept.join(" ").into_bytes())
    }
}

impl Files for OpenHost {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = match path {
            KERNEL_LOG => fault_records(self.open(path)?, limit)?,
            COMMAND_LINE => self.words(path, is_iommu_argument, "--")?,
            NVIDIA_VERSION => self.words(path, |_| true, "(")?,
            _ if is_config(path) => {
                self.directory.probe(&[path], ID_BYTES)?;
                acs_registers(&self.open(path)?)
            }
            _ => return self.directory.read(path, limit),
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
        self.directory.ask_ahead(paths);
        let configs = paths.iter().map(String::as_str).filter(|it| is_config(it));
        // Each read meets its own file's error.
        let _ = self.directory.probe(&configs.collect::<Vec<_>>(), ID_BYTES);
    }
}

fn is_config(path: &str) -> bool {
    path.starts_with("sys/bus/pci/") && path.ends_with("/config")
}

fn is_iommu_argument(word: &str) -> bool {
    let names = ["iommu=", "iommu.", "amd_iommu=", "intel_iommu="];
    names.iter().any(|name| word.starts_with(name))
}

/// Reads only the words that the walk asks for. Each is a bus transaction, and some devices fail
/// when undefined registers are read.
fn acs_registers(config: &File) -> Vec<u8> {
    let mut copy = vec![0; CONFIG_BYTES];
    let mut length = CONFIG_BYTES;
    Acs::find(|offset| {
        let word = copy.get_mut(offset..)?.first_chunk_mut::<4>()?;
        if config.read_exact_at(word, offset as u64).is_err() {
            length = offset;
            return None;
        }
        Some(u32::from_le_bytes(*word))
    });
    copy.truncate(length);
    copy
}

/// The relevant records, of at most `limit` bytes in all.
fn fault_records(log: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    // The device gives one record a read, and fails if that does not fit.
    const RECORD_BYTES: usize = 8192;
    // The log is supporting evidence. A flood of it must not cost the node its verdict.
    let deadline = Instant::now() + Duration::from_secs(1);
    let mut log = BufReader::with_capacity(RECORD_BYTES, log);
    let (mut kept, mut line) = (Vec::new(), Vec::new());
    // The clock is asked only before a read from the device.
    while !log.buffer().is_empty() || Instant::now() < deadline {
        line.clear();
        match (&mut log)
            .take(RECORD_BYTES as u64)
            .read_until(b'\n', &mut line)
        {
            Ok(0) => return Ok(kept),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(kept),
            // The buffer wrapped under the reader, which goes on from the oldest record left.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => continue,
            Err(error) => return Err(error),
        }
        if kept.len() + line.len() <= limit
            && str::from_utf8(&line).is_ok_and(KernelLog::is_relevant)
        {
            kept.extend(&line);
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Answers each read as Documentation/ABI/testing/dev-kmsg says that the device may.
    struct Device(Vec<Result<&'static str, i32>>);

    impl Read for Device {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let record = self.0.remove(0).map_err(io::Error::from_raw_os_error)?;
            record.as_bytes().read(buffer)
        }
    }

    #[test]
    fn the_log_is_read_past_an_overrun_and_up_to_its_end() {
        let stall = "1,9,5,-;AMD-Vi: Completion-Wait loop timed out\n";
        let device = Device(vec![
            Ok("6,1,0,-;pci 0000:00:00.0: hello\n SUBSYSTEM=pci\n"),
            Err(libc::EPIPE),
            Ok(stall),
            Err(libc::EAGAIN),
        ]);
        assert_eq!(fault_records(device, 1000).unwrap(), stall.as_bytes());
    }

    #[test]
    fn an_endless_log_is_not_read_for_ever() {
        let error = fault_records(io::repeat(b'x'), 1000).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}

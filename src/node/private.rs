//! The files that could name a host or a serial number, cut down to what the checks need. So a copy
//! of what was read holds neither.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::{Acs, KernelLog};

pub(crate) const KERNEL_LOG: &str = "dev/kmsg";
pub(crate) const COMMAND_LINE: &str = "proc/cmdline";
pub(crate) const NVIDIA_VERSION: &str = "proc/driver/nvidia/version";
const CONFIG_BYTES: usize = 4096;

/// The words of the kernel's command line that are about the IOMMU.
pub(super) fn iommu_arguments(command_line: &[u8]) -> Vec<u8> {
    let names = ["iommu=", "iommu.", "amd_iommu=", "intel_iommu="];
    words(command_line, "--", |word| {
        names.iter().any(|name| word.starts_with(name))
    })
}

/// NVIDIA's version, without who built it.
pub(super) fn without_builder(version: &[u8]) -> Vec<u8> {
    words(version, "(", |_| true)
}

fn words(bytes: &[u8], end: &str, keep: impl Fn(&&str) -> bool) -> Vec<u8> {
    let text = String::from_utf8_lossy(bytes);
    let words = text
        .split_whitespace()
        .take_while(|it| !it.starts_with(end));
    Vec::from_iter(words.filter(keep)).join(" ").into_bytes()
}

/// A config space with the capability headers that lead to ACS, and its registers. The rest is zero.
///
/// Reads only the words that the walk asks for. Each is a bus transaction, and some devices fail
/// when undefined registers are read.
pub(super) fn acs_registers(config: &File) -> Vec<u8> {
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

/// The kernel log's records about the IOMMU, of at most `limit` bytes in all.
pub(super) fn fault_records(log: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    // The device gives one record a read, and fails if that does not fit.
    const RECORD_BYTES: usize = 8192;
    // The log is supporting evidence. A flood of it must not cost the node its verdict.
    let deadline = Instant::now() + Duration::from_secs(1);
    let mut log = BufReader::with_capacity(RECORD_BYTES, log);
    let mut kept = Vec::new();
    let mut line = Vec::new();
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

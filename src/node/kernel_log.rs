//! IOMMU faults in the records of `/dev/kmsg`.

use std::collections::BTreeMap;

use super::PciAddress;

/// What the kernel's ring buffer still holds of this boot's IOMMU trouble.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KernelLog {
    /// The faults of each device.
    pub faults: BTreeMap<Requester, Fault>,
    /// How often AMD's IOMMU failed to complete a command. The message names no device.
    pub stalls: usize,
}

/// The device that a fault names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Requester {
    /// A whole address.
    Exact(PciAddress),
    /// An address from a message that left out the domain. The domain is stored as 0.
    AnyDomain(PciAddress),
}

/// The faults of one device.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Fault {
    /// How many were logged. The kernel limits their rate, so there may have been more.
    pub count: usize,
    /// The latest message, in printable ASCII and cut short.
    pub latest: String,
}

impl KernelLog {
    /// Reads records of the form `priority,sequence,time,flags;message`, one a line.
    pub fn parse(records: &str) -> Self {
        let mut log = Self::default();
        for message in records.lines().filter_map(kernel_message) {
            if let Some(requester) = requester(message) {
                let fault = log.faults.entry(requester).or_default();
                fault.count += 1;
                let printable = |c| if matches!(c, ' '..='~') { c } else { '?' };
                fault.latest = message.chars().take(200).map(printable).collect();
            } else if is_stall(message) {
                log.stalls += 1;
            }
        }
        log
    }

    /// Gives a fault without a domain to the one device that it can mean. Where several domains
    /// have that bus, device and function, none is blamed.
    pub fn resolve(&mut self, devices: &[PciAddress]) {
        let mut meanings = BTreeMap::<_, Vec<_>>::new();
        for &device in devices {
            let short = Requester::AnyDomain(PciAddress {
                domain: 0,
                ..device
            });
            meanings.entry(short).or_default().push(device);
        }
        for (short, devices) in meanings {
            if let [device] = devices[..]
                && let Some(Fault { count, latest }) = self.faults.remove(&short)
            {
                let fault = self.faults.entry(Requester::Exact(device)).or_default();
                fault.count += count;
                fault.latest = latest;
            }
        }
    }

    /// Whether [`KernelLog::parse`] would take anything from this record.
    pub fn is_relevant(record: &str) -> bool {
        kernel_message(record).is_some_and(|text| is_stall(text) || requester(text).is_some())
    }
}

/// A record's text if the kernel wrote it as a warning or worse. What a process writes has a
/// facility above 0, which makes the priority 8 or more.
fn kernel_message(record: &str) -> Option<&str> {
    let [b'0'..=b'4', b',', ..] = record.as_bytes() else {
        return None;
    };
    Some(record.split_once(';')?.1.trim_end())
}

fn is_stall(message: &str) -> bool {
    message.starts_with("AMD-Vi: Completion-Wait loop timed out")
}

/// The formats are those of drivers/iommu/amd/iommu.c and drivers/iommu/intel/dmar.c.
fn requester(message: &str) -> Option<Requester> {
    if let Some(rest) = message.strip_prefix("DMAR: [DMA ") {
        let (_, rest) = rest.split_once("] Request device [")?;
        // Linux 5.14 put 0x before the bus and the device.
        return address(&rest.split_once(']')?.0.replace("0x", ""));
    }
    // A process can put text in the kernel's own messages, such as its name in a segfault's, so
    // the event counts only at the start or after a device's prefix.
    let (prefix, event) = message.split_once("AMD-Vi: Event logged [")?;
    let logger = match prefix.strip_suffix(": ") {
        Some(prefix) => Some(prefix.split_once(' ')?.1),
        None if prefix.is_empty() => None,
        None => return None,
    };
    if logger.is_some_and(|name| name.contains(' ')) {
        return None;
    }
    // With `device=`, the prefix is the IOMMU itself.
    match event.split_once(" device=") {
        Some((_, rest)) => address(rest.split([' ', ',', ']']).next()?),
        None => address(logger?),
    }
}

fn address(text: &str) -> Option<Requester> {
    let exact = text.parse().map(Requester::Exact);
    let short = |_| format!("0:{text}").parse().map(Requester::AnyDomain);
    exact.or_else(short).ok()
}

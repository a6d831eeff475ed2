//! Finding a port's ACS control register in its PCI Express extended capabilities.

use std::collections::BTreeMap;
use std::fmt;

use super::PciAddress;
use crate::sys::Files;

const FIRST: usize = 0x100;
const END: usize = 0x1000;
const ACS_ID: u32 = 0x000d;

/// The state of a port's Access Control Services.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Acs {
    /// The port has no ACS, and so redirects nothing.
    Absent,
    /// Its control register.
    Control(u16),
    /// Its extended config space cannot be read. Only root gets more than 64 bytes.
    Unreadable,
    /// Its capability list loops or leads out of bounds, or the port does not answer.
    Corrupt,
}

impl Acs {
    /// Request redirect, completion redirect and egress control: what the kernel's P2P DMA tests.
    pub(crate) const REDIRECT: u16 = 0x2c;

    /// Walks the capability list. `read` gives the 32 bits at an offset, if they can be read.
    pub fn find(mut read: impl FnMut(usize) -> Option<u32>) -> Self {
        let mut visited = [false; END / 4];
        let mut offset = FIRST;
        loop {
            let header = match read(offset) {
                None => return Self::Unreadable,
                Some(u32::MAX) => return Self::Corrupt,
                Some(header) => header,
            };
            if header & 0xffff == ACS_ID {
                if offset + 4 == END {
                    return Self::Corrupt;
                }
                return match read(offset + 4) {
                    None => Self::Unreadable,
                    Some(u32::MAX) => Self::Corrupt,
                    Some(registers) => Self::Control((registers >> 16) as u16),
                };
            }
            visited[offset / 4] = true;
            // The pointer's two low bits are reserved.
            offset = (header >> 20) as usize & !3;
            if offset == 0 {
                return Self::Absent;
            }
            if offset < FIRST || visited[offset / 4] {
                return Self::Corrupt;
            }
        }
    }

    /// Like [`Self::find`], over a copy of config space.
    pub fn parse(config: &[u8]) -> Self {
        Self::find(|offset| Some(u32::from_le_bytes(*config.get(offset..)?.first_chunk()?)))
    }

    /// Reads the ACS state of each of these ports.
    pub fn read_all(files: &dyn Files, ports: &[PciAddress]) -> BTreeMap<PciAddress, Self> {
        let paths = Vec::from_iter(ports.iter().map(|port| format!("{}/config", port.sysfs())));
        files.ask_ahead(&paths);
        let read = |path: &String| Self::parse(&files.read(path, END).unwrap_or_default());
        ports.iter().copied().zip(paths.iter().map(read)).collect()
    }

    /// Whether the port is known to send peer traffic up to the CPU.
    pub fn redirects(self) -> bool {
        matches!(self, Self::Control(control) if control & Self::REDIRECT != 0)
    }

    /// Whether the port's state could be learnt.
    pub fn is_known(self) -> bool {
        matches!(self, Self::Absent | Self::Control(_))
    }
}

impl fmt::Display for Acs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("no ACS"),
            Self::Control(control) => write!(f, "control {control:#06x}"),
            Self::Unreadable => f.write_str("extended config space cannot be read"),
            Self::Corrupt => f.write_str("the capability list loops or is corrupt"),
        }
    }
}

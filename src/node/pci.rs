//! PCI addresses, a device's place in the PCI tree, and the CPUs next to it.

use std::fmt::{self, Write};
use std::str::FromStr;

use super::files::{self, Files};
use super::{NumaId, NumaNode};
use crate::cpuset::CpuSet;
use crate::limits::quoted;

/// A PCI function's address. Sorting these gives PCI order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    /// The domain, which may take more than four digits.
    pub domain: u32,
    /// The bus.
    pub bus: u8,
    /// The device on the bus.
    pub device: u8,
    /// The function of the device.
    pub function: u8,
}

impl PciAddress {
    /// The function's directory in sysfs.
    pub fn sysfs(self) -> String {
        self.between("sys/bus/pci/devices/", "")
    }

    /// A path with the address in it. Discovery makes many, so this allocates once.
    pub(super) fn between(self, before: &str, after: &str) -> String {
        let mut path = String::with_capacity(before.len() + 16 + after.len());
        // Writing to a string cannot fail.
        let _ = write!(path, "{before}{self}{after}");
        path
    }

    /// Function 0 of the same device.
    pub fn first_function(self) -> Self {
        Self {
            function: 0,
            ..self
        }
    }

    /// Like `parse`, without the cost of a message for each name that is no address.
    pub(super) fn read(text: &str) -> Option<Self> {
        let mut rest = text.as_bytes();
        let mut field = |end: Option<u8>, limit: u64| {
            let length = end.map_or(Some(rest.len()), |end| {
                rest.iter().position(|&byte| byte == end)
            })?;
            let digits = Some(&rest[..length]).filter(|digits| !digits.is_empty())?;
            rest = rest.get(length + 1..).unwrap_or_default();
            let append = |value: u64, &digit: &u8| {
                Some(value * 16 + u64::from(char::from(digit).to_digit(16)?))
                    .filter(|&value| value < limit)
            };
            digits.iter().try_fold(0, append)
        };
        Some(Self {
            domain: field(Some(b':'), 1 << 32)? as u32,
            bus: field(Some(b':'), 256)? as u8,
            device: field(Some(b'.'), 32)? as u8,
            function: field(None, 8)? as u8,
        })
    }
}

impl FromStr for PciAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::read(text)
            .ok_or_else(|| format!("{} is not a PCI address such as 0000:07:00.0", quoted(text)))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.device, self.function
        )
    }
}

/// Where a device sits.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pci {
    /// Its own address.
    pub address: PciAddress,
    /// Its host bridge, as sysfs names it (`pci0000:00`). Empty if unknown.
    pub host_bridge: String,
    /// The bridges above it: the root port, then each switch's upstream and downstream port.
    pub bridges: Vec<PciAddress>,
    /// The NUMA nodes with CPUs that it is next to, usually one. Empty if unknown.
    pub numa: Vec<NumaId>,
    /// The site's name for its PCIe switch, where the machine hides the real tree.
    pub named_switch: Option<String>,
}

impl Pci {
    /// The depth of an ancestor that is a switch: host bridge, root port, upstream port.
    pub const SWITCH_DEPTH: usize = 3;

    /// How many ancestors two devices have in common: 0 under different host bridges.
    pub fn common_depth(&self, other: &Self) -> usize {
        if self.named_switch.is_some() || other.named_switch.is_some() {
            return if self.named_switch == other.named_switch {
                Self::SWITCH_DEPTH
            } else {
                0
            };
        }
        if self.host_bridge.is_empty() || self.host_bridge != other.host_bridge {
            return 0;
        }
        1 + self
            .bridges
            .iter()
            .zip(&other.bridges)
            .take_while(|(a, b)| a == b)
            .count()
    }

    /// Whether two devices are under one PCIe switch.
    pub fn shares_switch(&self, other: &Self) -> bool {
        self.common_depth(other) >= Self::SWITCH_DEPTH
    }

    /// Reads a device's ancestors, which its link in `sys/bus/pci/devices` spells out.
    pub fn in_tree(files: &dyn Files, address: PciAddress) -> Self {
        Self::along(&files.link(&address.sysfs()).unwrap_or_default(), address)
    }

    /// The same from a path to the device's directory.
    pub(super) fn along(path: &str, address: PciAddress) -> Self {
        let mut pci = Self {
            address,
            ..Self::default()
        };
        for part in path.split('/') {
            if part.starts_with("pci") && part.contains(':') {
                // A second host bridge (Intel VMD) starts a tree of its own.
                pci.host_bridge = part.to_owned();
                pci.bridges.clear();
            } else {
                pci.bridges
                    .extend(PciAddress::read(part).filter(|&bridge| bridge != address));
            }
        }
        pci
    }

    /// Adds the NUMA nodes that the device is next to.
    pub(super) fn with_numa(self, files: &dyn Files, numa: &[NumaNode]) -> Self {
        Self {
            numa: near_nodes(files, self.address, numa).unwrap_or_default(),
            ..self
        }
    }
}

/// The firmware's word. Where it does not know, the kernel says -1.
pub(super) fn numa_node(files: &dyn Files, address: PciAddress) -> Option<NumaId> {
    let path = address.between("sys/bus/pci/devices/", "/numa_node");
    files::value(files, &path).ok().map(NumaId)
}

fn near_nodes(files: &dyn Files, address: PciAddress, numa: &[NumaNode]) -> Option<Vec<NumaId>> {
    if numa.len() <= 1 {
        return numa.first().map(|only| vec![only.id]);
    }
    let with_cpus = || {
        numa.iter()
            .enumerate()
            .filter(|(_, node)| !node.cpus.is_empty())
    };
    let named = numa_node(files, address);
    let home = numa.iter().find(|node| Some(node.id) == named);
    if let Some(home) = home {
        if !home.cpus.is_empty() {
            return Some(vec![home.id]);
        }
        // The device's own CPUs are all offline. The nearest that remain are not local to it.
        if super::numa::has_any_cpu(files, home.id) {
            return None;
        }
    }
    if with_cpus().count() == 1 {
        return Some(with_cpus().map(|(_, node)| node.id).collect());
    }
    let home = home?;
    let listed: CpuSet =
        files::value(files, &format!("{}/local_cpulist", address.sysfs())).unwrap_or_default();
    let least = with_cpus()
        .map(|(position, _)| home.distances[position])
        .min()?;
    let near = with_cpus().filter(|(position, node)| match listed.is_empty() {
        true => home.distances[*position] == least,
        false => node.cpus.intersects(&listed),
    });
    let near: Vec<NumaId> = near.map(|(_, node)| node.id).collect();
    // "Next to every node" says nothing.
    (near.len() < with_cpus().count()).then_some(near)
}

/// The PCI addresses among a directory's names.
pub(super) fn addresses(names: &[String]) -> impl Iterator<Item = PciAddress> + '_ {
    names.iter().filter_map(|name| PciAddress::read(name))
}

/// The address that a link to a PCI function ends in.
pub(super) fn linked(files: &dyn Files, path: &str) -> Option<PciAddress> {
    files.link(path).ok()?.rsplit('/').next()?.parse().ok()
}

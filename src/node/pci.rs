//! PCI addresses, a device's place in the PCI tree, and the CPUs next to it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{NumaId, NumaNode};
use crate::sys::{CpuSet, Files, files, quoted};

pub(super) const DEVICES: &str = "sys/bus/pci/devices";

/// A PCI function's address. Sorting these gives PCI order.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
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
        format!("{DEVICES}/{self}")
    }

    /// Every function of the machine.
    pub fn all(files: &dyn Files) -> Vec<Self> {
        addresses(&files.list(DEVICES).unwrap_or_default()).collect()
    }

    /// Whether the device at this address is an NVSwitch.
    pub fn is_nvswitch(self, files: &dyn Files) -> bool {
        let has = |name, value: &str| {
            let text = files.text(&format!("{}/{name}", self.sysfs()));
            text.is_ok_and(|text| text == value)
        };
        has("class", "0x068000") && has("vendor", "0x10de")
    }

    /// Its vendor and device ids.
    pub(crate) fn ids(self, files: &dyn Files) -> Option<(u16, u16)> {
        let id = |name| u16::try_from(self.number(files, name)?).ok();
        Some((id("vendor")?, id("device")?))
    }

    /// One of its attributes that the kernel writes in hexadecimal, such as `class`.
    pub(crate) fn number(self, files: &dyn Files, name: &str) -> Option<u32> {
        let text = files.text(&format!("{}/{name}", self.sysfs())).ok()?;
        u32::from_str_radix(text.strip_prefix("0x")?, 16).ok()
    }

    /// The function that this one is a virtual function of.
    pub(crate) fn physical_function(self, files: &dyn Files) -> Option<Self> {
        linked(files, &format!("{}/physfn", self.sysfs()))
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
        // `from_str_radix` would accept a sign.
        if text.contains('+') {
            return None;
        }
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        Some(Self {
            domain: u32::from_str_radix(domain, 16).ok()?,
            bus: byte(bus)?,
            device: byte(device).filter(|&device| device < 32)?,
            function: byte(function).filter(|&function| function < 8)?,
        })
    }
}

impl TryFrom<String> for PciAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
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

/// A device's place in the PCI tree, and its NUMA nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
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
        let pairs = self.bridges.iter().zip(&other.bridges);
        1 + pairs.take_while(|(a, b)| a == b).count()
    }

    /// Whether two devices are under one PCIe switch.
    pub fn shares_switch(&self, other: &Self) -> bool {
        self.common_depth(other) >= Self::SWITCH_DEPTH
    }

    /// Reads a device's ancestors, which its link in `sys/bus/pci/devices` spells out.
    pub fn in_tree(files: &dyn Files, address: PciAddress) -> Self {
        Self::along(&files.link(&address.sysfs()).unwrap_or_default(), address)
    }

    /// Like [`Self::in_tree`], from a path to the device's directory.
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
            } else if let Some(bridge) = PciAddress::read(part)
                && bridge != address
            {
                pci.bridges.push(bridge);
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

/// A device's NUMA node according to the firmware. `None` if that is unknown, which the kernel shows as -1.
pub(super) fn numa_node(files: &dyn Files, address: PciAddress) -> Option<NumaId> {
    let path = format!("{DEVICES}/{address}/numa_node");
    files::value(files, &path).ok().map(NumaId)
}

/// The NUMA nodes with CPUs that a device is next to. `None` if they are unknown.
fn near_nodes(files: &dyn Files, address: PciAddress, numa: &[NumaNode]) -> Option<Vec<NumaId>> {
    if numa.len() <= 1 {
        return numa.first().map(|only| vec![only.id]);
    }
    let with_cpus = || numa.iter().enumerate().filter(|it| !it.1.cpus.is_empty());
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
    let near = with_cpus().filter(|(position, node)| {
        if listed.is_empty() {
            home.distances[*position] == least
        } else {
            node.cpus.intersects(&listed)
        }
    });
    let near: Vec<NumaId> = near.map(|(_, node)| node.id).collect();
    // "Next to every NUMA node" says nothing.
    if near.len() < with_cpus().count() {
        Some(near)
    } else {
        None
    }
}

/// The PCI addresses among a directory's names.
pub(super) fn addresses(names: &[String]) -> impl Iterator<Item = PciAddress> + '_ {
    names.iter().filter_map(|name| PciAddress::read(name))
}

/// The address that a link to a PCI function ends in.
pub(super) fn linked(files: &dyn Files, path: &str) -> Option<PciAddress> {
    files.link(path).ok()?.rsplit('/').next()?.parse().ok()
}

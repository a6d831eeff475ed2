//! What the kernel says of ports beyond their state: their rates, PCIe links and subnets.

use std::collections::BTreeMap;
use std::fmt;

use super::ucx::NET_DEVICES;
use crate::config::NicSettings;
use crate::node::NicIndex;
use crate::node::{Fabric, LinkFile, Nic, Node, PciAddress};
use crate::sys::Files;

/// How the kernel begins an empty entry of a GID table.
const NO_PREFIX: &str = "0000:0000:0000:0000";

/// What is known of a node's network beyond its list of ports. The default knows nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Network {
    pub(super) rates: BTreeMap<NicIndex, Rate>,
    /// What each port's PCIe link can carry.
    pub(super) pcie_rates: BTreeMap<NicIndex, Rate>,
    /// For a port that is faster than its PCIe link, its card's GUID and its connector's name. Ports
    /// that agree in both are halves of one link.
    pub(super) connectors: BTreeMap<NicIndex, (String, String)>,
    /// The first four groups of an InfiniBand port's first GID: `fe80:0000:0000:0000`.
    pub(super) prefixes: BTreeMap<NicIndex, String>,
    /// The ports of the virtual functions that are not among the node's.
    pub(super) virtual_ports: Vec<Nic>,
}

/// A link's speed, in Mb/s.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rate(pub u64);

impl Network {
    /// Reads every fact from the machine under `files`, for a report or a capture.
    pub fn discover(files: &dyn Files, node: &Node) -> Self {
        let mut network = Self::for_step(files, node);
        let is_infiniband = |nic: &Nic| nic.fabric == Fabric::InfiniBand;
        for (port, path) in attributes(files, node, "gids/0", is_infiniband) {
            // The rest of a GID is the adapter's serial number. It is not read, so no capture holds it.
            let start = files.read(&path, NO_PREFIX.len()).unwrap_or_default();
            network.note_gid(port, &String::from_utf8_lossy(&start));
        }
        let functions = Nic::virtual_functions(files, &node.nics).into_iter();
        network.virtual_ports = functions
            .flat_map(|(function, _)| function.ports(files))
            .collect();
        network
    }

    /// Reads only what can change a step's ports.
    pub fn for_step(files: &dyn Files, node: &Node) -> Self {
        let mut network = Self::default();
        // The ports that are faster than their PCIe link.
        let mut pcie_limited = Vec::new();
        for (port, path) in attributes(files, node, "rate", |_| true) {
            let Some(rate) = files.text(&path).ok().and_then(|it| Rate::parse(&it)) else {
                continue;
            };
            network.rates.insert(port, rate);
            if let Some(pcie) = Rate::of_pcie(files, node.nics[port.0].pci.address) {
                network.pcie_rates.insert(port, pcie);
                if pcie < rate {
                    pcie_limited.push(port);
                }
            }
        }
        if pcie_limited.len() > 1 {
            let guid = |port: &NicIndex| node.nics[port.0].device_attribute("sys_image_guid");
            files.ask_ahead(&Vec::from_iter(pcie_limited.iter().map(guid)));
            network
                .connectors
                .extend(pcie_limited.iter().filter_map(|port| {
                    let is_set = |guid: &String| guid.contains(|c| !matches!(c, '0' | ':'));
                    let guid = files.text(&guid(port)).ok().filter(is_set)?;
                    Some((*port, (guid, connector(files, &node.nics[port.0])?)))
                }));
        }
        network
    }

    /// Notes an InfiniBand port's first GID, for a machine that is not read from files.
    pub fn note_gid(&mut self, port: NicIndex, gid: &str) {
        self.prefixes
            .extend(prefix(gid).map(|prefix| (port, prefix)));
    }

    /// The active InfiniBand ports that the settings permit, by their subnet where it is known.
    pub(super) fn subnets<'a>(
        &'a self,
        node: &'a Node,
        site: &NicSettings,
    ) -> BTreeMap<&'a str, Vec<&'a Nic>> {
        let mut subnets: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (port, prefix) in &self.prefixes {
            let nic = &node.nics[port.0];
            if is_on_a_subnet(nic, site) {
                subnets.entry(prefix.as_str()).or_default().push(nic);
            }
        }
        subnets
    }
}

/// Whether the site has a template of its own for `UCX_NET_DEVICES`.
pub(super) fn has_own_devices(site: &NicSettings) -> bool {
    site.env.keys().any(|name| name.0 == NET_DEVICES)
}

fn is_on_a_subnet(nic: &Nic, site: &NicSettings) -> bool {
    nic.active && nic.fabric == Fabric::InfiniBand && site.permits(nic)
}

/// The path of the attribute `name` of each active RDMA port that is `wanted`. The files are requested
/// together, ahead of being read.
fn attributes(
    files: &dyn Files,
    node: &Node,
    name: &str,
    wanted: fn(&Nic) -> bool,
) -> impl Iterator<Item = (NicIndex, String)> + use<> {
    let ports = (0..)
        .map(NicIndex)
        .zip(&node.nics)
        .filter(|(_, nic)| nic.active && wanted(nic));
    let (ports, paths): (Vec<_>, Vec<_>) = ports
        .filter_map(|(port, nic)| Some((port, nic.port_attribute(name)?)))
        .unzip();
    files.ask_ahead(&paths);
    ports.into_iter().zip(paths)
}

/// The name of a port's physical connector, such as `p0` or `p1`. Only an Ethernet interface gives that name.
/// For InfiniBand the PCI function and the port number are used instead, since they too are the same in both
/// halves of a link.
fn connector(files: &dyn Files, nic: &Nic) -> Option<String> {
    if nic.fabric == Fabric::InfiniBand {
        return Some(format!("{}:{}", nic.pci.address.function, nic.port?));
    }
    let net = format!("{}/net", nic.pci.address.sysfs());
    // A card that hosts a switch has an interface for each of its guests' functions too.
    let is_connector = |name: &String| {
        name.strip_prefix('p')
            .is_some_and(|it| it.parse::<u8>().is_ok())
    };
    let interfaces = files.list(&net).ok()?.into_iter();
    let mut names = interfaces.flat_map(|it| files.text(&format!("{net}/{it}/phys_port_name")));
    names.find(is_connector)
}

fn prefix(gid: &str) -> Option<String> {
    let is_valid = |prefix: &&str| {
        *prefix != NO_PREFIX && prefix.chars().all(|c| c == ':' || c.is_ascii_hexdigit())
    };
    gid.get(..NO_PREFIX.len()).filter(is_valid).map(Into::into)
}

impl Rate {
    /// The rate of a device's PCIe link. From 8 GT/s on, a lane carries 128 bits of data in every 130. Below
    /// that it carries 8 in every 10.
    fn of_pcie(files: &dyn Files, address: PciAddress) -> Option<Self> {
        let lanes = LinkFile::Width.read(files, address)?;
        let per_lane = match LinkFile::Speed.read(files, address)? {
            ..5 => 2000,
            5..8 => 4000,
            speed => speed * 1000 * 128 / 130,
        };
        Some(Self((lanes * per_lane).into()))
    }

    /// Parses text such as `2.5 Gb/sec (1X SDR)`. `None` for 0, which a driver reports if it does not know the
    /// speed.
    fn parse(text: &str) -> Option<Self> {
        let (gigabits, _) = text.split_once(" Gb/sec")?;
        let (whole, tenths) = gigabits.split_once('.').unwrap_or((gigabits, "0"));
        let number = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
        let megabits = number(whole)? * 1000 + number(tenths)? * 100;
        (megabits > 0).then_some(Self(megabits))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 % 1000 {
            0 => write!(f, "{} Gb/s", self.0 / 1000),
            rest => write!(f, "{}.{} Gb/s", self.0 / 1000, rest / 100),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Rate, prefix};

    #[test]
    fn rates_are_read_as_the_kernel_spells_them() {
        let read = |text| Rate::parse(text).map(|rate| rate.to_string());
        assert_eq!(read("400 Gb/sec (4X NDR)").unwrap(), "400 Gb/s");
        assert_eq!(read("2.5 Gb/sec (1X SDR)").unwrap(), "2.5 Gb/s");
        for unknown in [
            "",
            "0 Gb/sec (1X SDR)",
            "invalid",
            "99999999999999999999 Gb/sec",
        ] {
            assert_eq!(read(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn an_empty_gid_names_no_subnet() {
        assert_eq!(
            prefix("fec0:0000:0000:0001:b8e9:2403:00ba:a4c0").unwrap(),
            "fec0:0000:0000:0001"
        );
        assert_eq!(prefix("0000:0000:0000:0000:0000:0000:0000:0000"), None);
        assert_eq!(prefix("fe80"), None);
    }
}

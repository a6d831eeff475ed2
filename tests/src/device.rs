//! One PCI function.

use std::fmt;

/// A PCI address. Its order is PCI order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// Five hex digits on some machines.
    pub domain: u32,
    /// The bus.
    pub bus: u8,
    /// The device on the bus.
    pub device: u8,
    /// The function of the device.
    pub function: u8,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (domain, bus) = (self.domain, self.bus);
        write!(
            f,
            "{domain:04x}:{bus:02x}:{:02x}.{}",
            self.device, self.function
        )
    }
}

/// A PCI function and where it sits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// Its own address.
    pub address: Address,
    /// The bridges above it, root port first.
    pub upstream: Vec<Address>,
    /// `None` is the kernel's -1.
    pub numa: Option<u32>,
    /// Class, subclass and interface: `0x030200`.
    pub class: u32,
    /// The vendor id.
    pub vendor: u16,
    /// The device id.
    pub model: u16,
    /// The bound driver. A GPU on any but its own shows none of that driver's files.
    pub driver: Option<String>,
    /// The type of its IOMMU group: `DMA`, `DMA-FQ`, `identity`. `None` has no group.
    pub iommu: Option<String>,
    /// What it is.
    pub kind: Kind,
}

/// What a function is, with what its driver publishes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A root port or a port of a switch.
    Bridge(Bridge),
    /// An NVIDIA GPU.
    Nvidia {
        /// The N of `/dev/nvidiaN`.
        minor: u32,
    },
    /// An AMD GPU.
    Amd(Amd),
    /// An Intel GPU.
    Intel {
        /// The N of `/dev/dri/renderDN`.
        render_minor: u32,
        /// How many tiles it has.
        tiles: u32,
    },
    /// An InfiniBand, RoCE or EFA adapter.
    Rdma {
        /// Its name in `/sys/class/infiniband`.
        name: String,
        /// Its ports, from 1.
        ports: Vec<Port>,
    },
    /// A Slingshot adapter.
    Slingshot {
        /// The N of `cxiN` and `hsnN`.
        index: u32,
        /// Whether the link is up.
        up: bool,
    },
    /// A display chip that is no compute GPU.
    Vga,
    /// Anything else.
    Other,
}

/// A PCI-to-PCI bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bridge {
    /// Its PCI Express port type.
    pub role: Role,
    /// The bus directly beneath it.
    pub secondary: u8,
    /// The last bus beneath it.
    pub subordinate: u8,
    /// The ACS control register. `None` has no such capability.
    pub acs: Option<u16>,
}

/// PCI Express port types, with their values in the capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A port of the host bridge.
    Root = 4,
    /// A switch's port towards the host.
    Upstream = 5,
    /// A switch's port towards devices.
    Downstream = 6,
}

/// What amdgpu and KFD say of a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Amd {
    /// The KFD node of its first partition; the others follow. The CPUs' nodes come first.
    pub kfd_node: u32,
    /// The N of its first partition's `/dev/dri/renderDN`; the others follow.
    pub render_minor: u32,
    /// How many compute partitions it has.
    pub partitions: u32,
    /// Its xGMI hive, or 0.
    pub hive: u64,
    /// `gfx_target_version`: 90010 is gfx90a.
    pub gfx: u32,
    /// The same in every partition, or 0.
    pub unique_id: u64,
}

/// A port of an RDMA adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Active, or down.
    pub up: bool,
    /// `InfiniBand`, `Ethernet` or `Unknown`.
    pub link_layer: String,
    /// As sysfs spells it: `200 Gb/sec (4X HDR)`.
    pub rate: String,
}

impl Device {
    /// Whether it is a compute GPU, whatever its driver.
    pub fn is_gpu(&self) -> bool {
        matches!(
            self.kind,
            Kind::Nvidia { .. } | Kind::Amd(_) | Kind::Intel { .. }
        )
    }

    /// Its name as a NIC: `mlx5_0`, `cxi0`.
    pub fn nic_name(&self) -> Option<String> {
        match &self.kind {
            Kind::Rdma { name, .. } => Some(name.clone()),
            Kind::Slingshot { index, .. } => Some(format!("cxi{index}")),
            _ => None,
        }
    }

    /// A GPU's device file; for a partitioned one, the first.
    pub fn device_file(&self) -> Option<String> {
        match self.kind {
            Kind::Nvidia { minor } => Some(format!("/dev/nvidia{minor}")),
            Kind::Amd(Amd { render_minor, .. }) | Kind::Intel { render_minor, .. } => {
                Some(format!("/dev/dri/renderD{render_minor}"))
            }
            _ => None,
        }
    }

    /// The UUID that the tree gives an NVIDIA GPU at this address.
    pub fn uuid(&self) -> String {
        let Address {
            domain,
            bus,
            device,
            ..
        } = self.address;
        format!(
            "GPU-{bus:02x}{device:02x}{:04x}-5eed-4000-8000-{domain:012x}",
            domain & 0xffff
        )
    }

    /// Its directory, relative to the tree's root.
    pub fn sysfs_path(&self) -> String {
        let top = self.upstream.first().unwrap_or(&self.address);
        let host = format!("sys/devices/pci{:04x}:{:02x}", top.domain, top.bus);
        let steps = self.upstream.iter().chain([&self.address]);
        steps.fold(host, |path, step| format!("{path}/{step}"))
    }
}

//! Builders for what is plugged into a PCI port. They number the buses as firmware does.

use crate::{Address, Amd, Bridge, Device, Kind, Port, Role};

/// What is plugged into one port: a card or a switch.
#[derive(Clone, Debug)]
pub struct Slot {
    bus: Option<u8>,
    content: Content,
}

#[derive(Clone, Debug)]
enum Content {
    Card(Vec<Device>),
    Switch(Vec<Slot>),
}

fn function(class: u32, vendor: u16, model: u16, driver: &str, kind: Kind) -> Device {
    Device {
        address: Address::default(),
        upstream: Vec::new(),
        numa: None,
        class,
        vendor,
        model,
        driver: Some(driver.to_owned()),
        iommu: None,
        kind,
    }
}

fn card(class: u32, vendor: u16, model: u16, driver: &str, kind: Kind) -> Slot {
    let content = Content::Card(vec![function(class, vendor, model, driver, kind)]);
    Slot { bus: None, content }
}

/// A PCIe switch with one downstream port for each slot.
pub fn switch(slots: impl IntoIterator<Item = Slot>) -> Slot {
    Slot {
        bus: None,
        content: Content::Switch(slots.into_iter().collect()),
    }
}

/// One card whose functions are these cards.
pub fn functions(cards: impl IntoIterator<Item = Slot>) -> Slot {
    let all = cards.into_iter().flat_map(|slot| match slot.content {
        Content::Card(functions) => functions,
        Content::Switch(_) => panic!("a switch cannot be a card's function"),
    });
    Slot {
        bus: None,
        content: Content::Card(all.collect()),
    }
}

/// An A100 at `/dev/nvidia{minor}`.
pub fn nvidia(minor: u32) -> Slot {
    card(0x030200, 0x10de, 0x20b2, "nvidia", Kind::Nvidia { minor })
}

/// An unpartitioned MI250 GCD in hive 1.
pub fn amd(kfd_node: u32, render_minor: u32) -> Slot {
    let unique_id = 0x5eed_0000_0000_0000 + u64::from(kfd_node);
    let amd = Amd {
        kfd_node,
        render_minor,
        partitions: 1,
        hive: 1,
        gfx: 90010,
        unique_id,
    };
    card(0x038000, 0x1002, 0x7408, "amdgpu", Kind::Amd(amd))
}

/// An Intel Data Center GPU Max on the xe driver.
pub fn intel(render_minor: u32, tiles: u32) -> Slot {
    card(
        0x038000,
        0x8086,
        0x0bd6,
        "xe",
        Kind::Intel {
            render_minor,
            tiles,
        },
    )
}

/// A ConnectX adapter with one active port.
pub fn rdma(name: &str, link_layer: &str, rate: &str) -> Slot {
    let class = if link_layer == "InfiniBand" {
        0x020700
    } else {
        0x020000
    };
    let ports = vec![Port {
        up: true,
        link_layer: link_layer.into(),
        rate: rate.into(),
    }];
    card(
        class,
        0x15b3,
        0x101b,
        "mlx5_core",
        Kind::Rdma {
            name: name.into(),
            ports,
        },
    )
}

/// An HDR InfiniBand adapter.
pub fn infiniband(name: &str) -> Slot {
    rdma(name, "InfiniBand", "200 Gb/sec (4X HDR)")
}

/// A 100 Gb/s RoCE adapter.
pub fn roce(name: &str) -> Slot {
    rdma(name, "Ethernet", "100 Gb/sec (4X EDR)")
}

/// An AWS Elastic Fabric Adapter.
pub fn efa(name: &str) -> Slot {
    rdma(name, "Unknown", "100 Gb/sec (4X EDR)")
        .driver("efa")
        .with(|device| (device.vendor, device.model) = (0x1d0f, 0xefa1))
}

/// A Slingshot adapter, `cxi{index}`.
pub fn slingshot(index: u32) -> Slot {
    card(
        0x020000,
        0x17db,
        0x0501,
        "cxi_ss1",
        Kind::Slingshot { index, up: true },
    )
}

/// A BMC's ASPEED VGA chip.
pub fn bmc() -> Slot {
    card(0x030000, 0x1a03, 0x2000, "ast", Kind::Vga)
}

/// An NVSwitch.
pub fn nvswitch() -> Slot {
    other(0x068000, 0x10de, 0x1af1, "nvidia-nvswitch")
}

/// Any other card.
pub fn other(class: u32, vendor: u16, model: u16, driver: &str) -> Slot {
    card(class, vendor, model, driver, Kind::Other)
}

impl Slot {
    /// Puts it on this bus, where it would otherwise take the next free one.
    pub fn on_bus(mut self, bus: u8) -> Self {
        self.bus = Some(bus);
        self
    }

    /// Changes every function of a card.
    pub fn with(mut self, change: impl Fn(&mut Device)) -> Self {
        match &mut self.content {
            Content::Card(functions) => functions.iter_mut().for_each(change),
            Content::Switch(_) => panic!("change a switch through Machine::devices"),
        }
        self
    }

    /// Binds a card to another driver, such as `vfio-pci`.
    pub fn driver(self, driver: &str) -> Self {
        self.with(|device| device.driver = Some(driver.to_owned()))
    }

    /// Takes a NIC's links down.
    pub fn down(self) -> Self {
        self.with(|device| match &mut device.kind {
            Kind::Rdma { ports, .. } => ports.iter_mut().for_each(|port| port.up = false),
            Kind::Slingshot { up, .. } => *up = false,
            _ => panic!("only a NIC can be down"),
        })
    }
}

/// Walks the slots of one host bridge depth first.
pub(crate) struct Enumeration<'a> {
    pub devices: &'a mut Vec<Device>,
    pub numa: Option<u32>,
    pub last_bus: u8,
}

impl Enumeration<'_> {
    /// Adds one port of `role` for each slot, on the bus of `first`.
    pub fn ports(&mut self, above: &[Address], first: Address, role: Role, slots: Vec<Slot>) {
        for (device, slot) in (first.device..).zip(slots) {
            let port = Address { device, ..first };
            self.bridge(
                above,
                port,
                role,
                slot.bus,
                |walk, above, address| match slot.content {
                    Content::Card(functions) => walk.card(above, address, functions),
                    Content::Switch(slots) => {
                        walk.bridge(
                            above,
                            address,
                            Role::Upstream,
                            None,
                            |walk, above, first| {
                                walk.ports(above, first, Role::Downstream, slots);
                            },
                        );
                    }
                },
            );
        }
    }

    /// Adds a card's functions.
    fn card(&mut self, above: &[Address], first: Address, functions: Vec<Device>) {
        for (function, device) in (0..).zip(functions) {
            self.add(above, Address { function, ..first }, device);
        }
    }

    /// Adds cards that sit on the root bus itself.
    pub fn integrated(&mut self, first: Address, slots: Vec<Slot>) {
        for (device, slot) in (first.device..).zip(slots) {
            let Content::Card(functions) = slot.content else {
                panic!("a switch needs a root port")
            };
            self.card(&[], Address { device, ..first }, functions);
        }
    }

    fn bridge(
        &mut self,
        above: &[Address],
        address: Address,
        role: Role,
        bus: Option<u8>,
        beneath: impl FnOnce(&mut Self, &[Address], Address),
    ) {
        let secondary = bus.unwrap_or(self.last_bus + 1);
        assert!(secondary > self.last_bus, "bus {secondary:02x} is taken");
        self.last_bus = secondary;
        let first = Address {
            domain: address.domain,
            bus: secondary,
            ..Address::default()
        };
        beneath(self, &[above, &[address]].concat(), first);
        let acs = (role != Role::Upstream).then_some(0);
        let kind = Kind::Bridge(Bridge {
            role,
            secondary,
            subordinate: self.last_bus,
            acs,
        });
        let (vendor, model) = if role == Role::Root {
            (0x1022, 0x1483)
        } else {
            (0x1000, 0xc010)
        };
        self.add(
            above,
            address,
            function(0x060400, vendor, model, "pcieport", kind),
        );
    }

    fn add(&mut self, above: &[Address], address: Address, device: Device) {
        let taken = self.devices.iter().any(|other| other.address == address);
        assert!(!taken, "two devices at {address}");
        self.devices.push(Device {
            address,
            upstream: above.to_vec(),
            numa: self.numa,
            ..device
        });
    }
}

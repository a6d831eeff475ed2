//! A whole machine.

use std::collections::BTreeSet;
use std::path::Path;

use crate::slot::Enumeration;
use crate::{Address, Device, Role, Slot, tree};

/// A regular layout of CPUs, from which [`Machine::new`] starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpus {
    /// Who made them.
    pub vendor: CpuVendor,
    /// How many sockets there are.
    pub sockets: u32,
    /// NUMA nodes in each socket.
    pub numa_per_socket: u32,
    /// Cores in each NUMA node.
    pub cores_per_numa: u32,
    /// Cores that share an L3 cache. `None` is the whole socket.
    pub cores_per_l3: Option<u32>,
    /// Threads in each core.
    pub threads: u32,
    /// A core's threads have consecutive ids (POWER, QEMU). Otherwise all first threads come first.
    pub adjacent_threads: bool,
}

impl Default for Cpus {
    /// One socket of one NUMA node of four cores of two threads.
    fn default() -> Self {
        Self {
            vendor: CpuVendor::Amd,
            sockets: 1,
            numa_per_socket: 1,
            cores_per_numa: 4,
            cores_per_l3: None,
            threads: 2,
            adjacent_threads: false,
        }
    }
}

/// Decides what `/proc/cpuinfo` looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuVendor {
    /// `AuthenticAMD`.
    Amd,
    /// `GenuineIntel`.
    Intel,
    /// Neoverse V2, as in Grace.
    Arm,
    /// POWER9.
    Power,
}

/// A hardware thread. Its core and L3 are numbered over the whole machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    /// The kernel's number.
    pub id: u32,
    /// Its socket.
    pub socket: u32,
    /// Its core.
    pub core: u32,
    /// Its L3 cache.
    pub l3: u32,
    /// The id of its NUMA node.
    pub numa: u32,
    /// An offline CPU is in no list, and has no topology or cache files.
    pub online: bool,
}

/// A NUMA node. It has no CPUs if none names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NumaNode {
    /// The kernel's number.
    pub id: u32,
    /// Decides distances. `None`, for a GPU's memory, is far from everything.
    pub socket: Option<u32>,
    /// Whether it has memory.
    pub memory: bool,
}

/// Everything that a tree is written from. Change any field before writing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// Who made the CPUs.
    pub vendor: CpuVendor,
    /// Whether the CPUs have the `hypervisor` flag.
    pub hypervisor: bool,
    /// By id.
    pub cpus: Vec<Cpu>,
    /// By id.
    pub numa: Vec<NumaNode>,
    /// The distance between two nodes of a socket.
    pub near: u32,
    /// The distance between sockets.
    pub far: u32,
    /// Every PCI function, bridges too, in PCI order.
    pub devices: Vec<Device>,
}

impl Machine {
    /// A machine with these CPUs and no PCI device.
    pub fn new(layout: Cpus) -> Self {
        let per_socket = layout.numa_per_socket * layout.cores_per_numa;
        let cores = layout.sockets * per_socket;
        let cpu = |id| {
            let core = if layout.adjacent_threads {
                id / layout.threads
            } else {
                id % cores
            };
            Cpu {
                id,
                socket: core / per_socket,
                core,
                l3: core / layout.cores_per_l3.unwrap_or(per_socket),
                numa: core / layout.cores_per_numa,
                online: true,
            }
        };
        let node = |id| NumaNode {
            id,
            socket: Some(id / layout.numa_per_socket),
            memory: true,
        };
        Self {
            vendor: layout.vendor,
            hypervisor: false,
            cpus: (0..cores * layout.threads).map(cpu).collect(),
            numa: (0..layout.sockets * layout.numa_per_socket)
                .map(node)
                .collect(),
            near: 12,
            far: 32,
            devices: Vec::new(),
        }
    }

    /// Adds the host bridge of `bus` (`0000:40`), with one root port for each slot.
    pub fn host_bridge(
        self,
        bus: &str,
        numa: Option<u32>,
        slots: impl IntoIterator<Item = Slot>,
    ) -> Self {
        self.enumerate(bus, numa, |walk, first| {
            walk.ports(&[], first, Role::Root, slots.into_iter().collect());
        })
    }

    /// Adds cards straight on a root bus, from device 1, as a virtual machine has them.
    pub fn flat_bus(
        self,
        bus: &str,
        numa: Option<u32>,
        cards: impl IntoIterator<Item = Slot>,
    ) -> Self {
        self.enumerate(bus, numa, |walk, first| {
            walk.integrated(first, cards.into_iter().collect())
        })
    }

    fn enumerate(
        mut self,
        bus: &str,
        numa: Option<u32>,
        add: impl FnOnce(&mut Enumeration, Address),
    ) -> Self {
        let (domain, bus) = bus.split_once(':').expect("a root bus reads DDDD:BB");
        let domain = u32::from_str_radix(domain, 16).expect("a hex domain");
        let bus = u8::from_str_radix(bus, 16).expect("a hex bus");
        let mut walk = Enumeration {
            devices: &mut self.devices,
            numa,
            last_bus: bus,
        };
        add(
            &mut walk,
            Address {
                domain,
                bus,
                device: 1,
                function: 0,
            },
        );
        self.devices.sort_by_key(|device| device.address);
        self
    }

    /// Gives the NUMA nodes these ascending ids, in their CPUs and devices too.
    pub fn numa_ids(mut self, ids: &[u32]) -> Self {
        let of_nodes = self.numa.iter_mut().map(|node| &mut node.id);
        let of_cpus = self.cpus.iter_mut().map(|cpu| &mut cpu.numa);
        let of_devices = self
            .devices
            .iter_mut()
            .filter_map(|device| device.numa.as_mut());
        of_nodes
            .chain(of_cpus)
            .chain(of_devices)
            .for_each(|id| *id = ids[*id as usize]);
        self
    }

    /// Adds a NUMA node without CPUs, such as a GPU's memory.
    pub fn cpuless_node(mut self, id: u32, memory: bool) -> Self {
        self.numa.push(NumaNode {
            id,
            socket: None,
            memory,
        });
        self.numa.sort_by_key(|node| node.id);
        self
    }

    /// Takes these CPUs offline.
    pub fn offline(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        ids.into_iter()
            .for_each(|id| self.cpus[id as usize].online = false);
        self
    }

    /// Gives every device an IOMMU group of this type.
    pub fn iommu(mut self, group_type: &str) -> Self {
        self.devices
            .iter_mut()
            .for_each(|device| device.iommu = Some(group_type.to_owned()));
        self
    }

    /// The GPUs, in PCI order.
    pub fn gpus(&self) -> Vec<&Device> {
        self.devices
            .iter()
            .filter(|device| device.is_gpu())
            .collect()
    }

    /// The GPUs, in PCI order, to change.
    pub fn gpus_mut(&mut self) -> Vec<&mut Device> {
        self.devices
            .iter_mut()
            .filter(|device| device.is_gpu())
            .collect()
    }

    /// The ids of the online CPUs that pass a test.
    pub fn cpus_where(&self, test: impl Fn(&Cpu) -> bool) -> BTreeSet<u32> {
        self.cpus
            .iter()
            .filter(|cpu| cpu.online && test(cpu))
            .map(|cpu| cpu.id)
            .collect()
    }

    /// A device's `local_cpulist`: its NUMA node's CPUs, or all if it has no node.
    pub fn local_cpus(&self, device: &Device) -> BTreeSet<u32> {
        self.cpus_where(|cpu| device.numa.is_none_or(|node| node == cpu.numa))
    }

    /// The SLIT distance between two nodes.
    pub fn distance(&self, a: &NumaNode, b: &NumaNode) -> u32 {
        match (a.socket, b.socket) {
            _ if a.id == b.id => 10,
            (Some(a), Some(b)) if a == b => self.near,
            (Some(_), Some(_)) => self.far,
            _ => 80,
        }
    }

    /// Writes `sys/` and `proc/` under `root`.
    pub fn write(&self, root: &Path) {
        let tree = tree::Tree(root);
        tree::write_cpus(self, &tree);
        tree::write_devices(self, &tree);
    }

    /// Writes only the devices, for laying over a live kernel's CPUs.
    pub fn write_devices(&self, root: &Path) {
        tree::write_devices(self, &tree::Tree(root));
    }

    /// Writes the tree to a temporary directory, which is removed when dropped.
    pub fn tree(&self) -> tempfile::TempDir {
        let root = tempfile::tempdir().expect("a temporary directory");
        self.write(root.path());
        root
    }
}

//! The tree of `<object>` elements, with the differences between the format's versions evened out.

use gpu_affinity_core::node::{Node, PciAddress};
use gpu_affinity_core::sys::{CpuSet, limits, printable, quoted};
use roxmltree::Node as Element;

use crate::input::xml;

const NEWEST_VERSION: u32 = 3;

/// What an object is, as far as placement cares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ObjectType {
    Package,
    L3Cache,
    Core,
    /// A hardware thread, which is one CPU to Linux.
    Pu,
    /// Anything else that groups CPUs: the machine, a die, another cache.
    Group,
    NumaNode,
    Bridge,
    PciDevice,
    /// The kernel's or a library's name for the PCI device above it.
    OsDevice,
    /// A memory-side cache, a memory module or a note.
    Other,
}

/// What identifies a PCI function.
#[derive(Debug, Clone, Copy)]
pub(super) struct Function {
    pub address: PciAddress,
    /// The base class and the subclass.
    pub class: u16,
    pub vendor: u16,
    pub device: u16,
    /// Its subsystem's vendor and device.
    pub subsystem: Option<(u16, u16)>,
}

/// The objects of an export, in the file's order.
pub(super) struct Topology<'a> {
    /// The `<topology>` element.
    pub element: Element<'a, 'a>,
    /// The format's major version.
    pub version: u32,
    entries: Vec<ObjectData<'a>>,
    /// Every CPU and NUMA node that hwloc saw, with those that it left out.
    complete_cpus: CpuSet,
    complete_numa: CpuSet,
}

/// What is stored for one object. `parent` and `children` are positions in [`Topology::entries`].
struct ObjectData<'a> {
    element: Element<'a, 'a>,
    kind: ObjectType,
    parent: Option<usize>,
    children: Vec<usize>,
    /// The object's CPUs. `None` if it has the same CPUs as its parent.
    cpus: Option<CpuSet>,
    pci: Option<Function>,
}

/// One object of a [`Topology`].
#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    topology: &'a Topology<'a>,
    /// Its place in the file, which no other object has.
    pub position: usize,
}

impl<'a> Topology<'a> {
    pub fn read(element: Element<'a, 'a>) -> Result<Self, String> {
        let version = version(element.attribute("version").unwrap_or("1.0"))?;
        let root = xml::children(element, "object")
            .next()
            .ok_or(concat!("it lists no object; ", super::remedy!()))?;
        let mut topology = Self {
            element,
            version,
            entries: Vec::new(),
            complete_cpus: set(root, "complete_cpuset")?.unwrap_or_default(),
            complete_numa: set(root, "complete_nodeset")?.unwrap_or_default(),
        };
        topology.add(root, None)?;
        Ok(topology)
    }

    /// Recurses no deeper than [`xml::parse`] allows.
    fn add(&mut self, element: Element<'a, 'a>, parent: Option<usize>) -> Result<(), String> {
        let kind = kind(element)?;
        let cpus = match kind {
            ObjectType::Package | ObjectType::L3Cache | ObjectType::Core | ObjectType::Pu => {
                Some(set(element, "cpuset")?.ok_or_else(|| xml::lacks(element, "cpuset"))?)
            }
            ObjectType::Group => set(element, "cpuset")?,
            // From version 2 on, a NUMA node hangs off the CPUs next to it. Before, it held them.
            ObjectType::NumaNode if self.version < 2 => set(element, "cpuset")?,
            _ => None,
        };
        let cpus = match parent {
            Some(parent) => cpus.map(|cpus| &cpus & self.object(parent).cpus()),
            None => Some(cpus.ok_or_else(|| xml::lacks(element, "cpuset"))?),
        };
        let is_function = match kind {
            // A host bridge's upstream side, the first number, is 0.
            ObjectType::Bridge => !xml::attribute(element, "bridge_type")?.starts_with('0'),
            kind => kind == ObjectType::PciDevice,
        };
        let position = self.entries.len();
        self.entries.push(ObjectData {
            element,
            kind,
            parent,
            children: Vec::new(),
            cpus,
            pci: if is_function {
                Some(function(element)?)
            } else {
                None
            },
        });
        if let Some(parent) = parent {
            self.entries[parent].children.push(position);
        }
        for child in xml::children(element, "object") {
            self.add(child, Some(position))?;
        }
        Ok(())
    }

    fn object(&self, position: usize) -> Object<'_> {
        Object {
            topology: self,
            position,
        }
    }

    pub fn root(&self) -> Object<'_> {
        self.object(0)
    }

    pub fn objects(&self) -> impl Iterator<Item = Object<'_>> {
        (0..self.entries.len()).map(|position| self.object(position))
    }

    pub fn of_kind(&self, kind: ObjectType) -> impl Iterator<Item = Object<'_>> {
        self.objects().filter(move |object| object.kind() == kind)
    }

    pub fn lists_every_cpu(&self) -> bool {
        self.complete_cpus.is_subset(self.root().cpus())
    }

    pub fn lists_every_numa_node(&self, node: &Node) -> bool {
        let listed = node.numa.iter().map(|numa| numa.id.0).collect();
        self.complete_numa.is_subset(&listed)
    }
}

impl<'a> Object<'a> {
    fn entry(self) -> &'a ObjectData<'a> {
        &self.topology.entries[self.position]
    }

    pub fn element(self) -> Element<'a, 'a> {
        self.entry().element
    }

    pub fn kind(self) -> ObjectType {
        self.entry().kind
    }

    /// Set for a PCI device, and for every bridge but a host bridge.
    pub fn pci(self) -> Option<Function> {
        self.entry().pci
    }

    pub fn parent(self) -> Option<Self> {
        Some(self.topology.object(self.entry().parent?))
    }

    /// From its parent up to the root.
    pub fn ancestors(self) -> impl Iterator<Item = Self> {
        std::iter::successors(self.parent(), |object| object.parent())
    }

    pub fn above(self, kind: ObjectType) -> Option<Self> {
        self.ancestors().find(|object| object.kind() == kind)
    }

    pub fn os_devices(self) -> impl Iterator<Item = Self> {
        let children = self.entry().children.iter();
        children
            .map(move |&position| self.topology.object(position))
            .filter(|child| child.kind() == ObjectType::OsDevice)
    }

    /// The CPUs that it holds, or for memory and devices those next to it.
    pub fn cpus(self) -> &'a CpuSet {
        let mut upwards = [self].into_iter().chain(self.ancestors());
        upwards
            .find_map(|object| object.entry().cpus.as_ref())
            .expect("the root has CPUs")
    }

    pub fn number(self, attribute: &str) -> Option<u64> {
        self.element().attribute(attribute)?.trim().parse().ok()
    }

    pub fn name(self) -> String {
        printable(self.element().attribute("name").unwrap_or(""))
    }

    pub fn info(self, key: &str) -> Option<&'a str> {
        xml::children(self.element(), "info")
            .find(|info| info.attribute("name") == Some(key))?
            .attribute("value")
    }

    pub fn subtype(self) -> Option<&'a str> {
        match self.topology.version {
            ..2 => self.info("Type"),
            _ => self.element().attribute("subtype"),
        }
    }

    /// Whether this OS device is an RDMA device. Version 3 made the type a set of bits.
    pub fn is_openfabrics(self) -> bool {
        let kind = self.number("osdev_type").unwrap_or(0);
        match self.topology.version {
            ..3 => kind == 3,
            _ => kind & (1 << 5) != 0,
        }
    }
}

fn version(text: &str) -> Result<u32, String> {
    let major = text.split('.').next().unwrap_or(text);
    match major.trim().parse() {
        Ok(major @ ..=NEWEST_VERSION) => Ok(major),
        Ok(major) => Err(format!(
            "its XML version, {major}, is too new for this release; export it with `lstopo --export-xml-flags v{NEWEST_VERSION}`"
        )),
        Err(_) => Err(format!("its version, {}, is not a number", quoted(text))),
    }
}

fn kind(element: Element) -> Result<ObjectType, String> {
    let written = xml::attribute(element, "type")?;
    let name = written.to_ascii_lowercase();
    let is = |attribute, value| element.attribute(attribute) == Some(value);
    Ok(match name.strip_suffix("cache").unwrap_or(&name) {
        "package" | "socket" => ObjectType::Package,
        "l3" => ObjectType::L3Cache,
        // Version 1 has one type for all caches. Cache type 2 holds instructions.
        "" if is("depth", "3") && !is("cache_type", "2") => ObjectType::L3Cache,
        "" | "l1" | "l1d" | "l1i" | "l2" | "l2i" | "l3i" | "l4" | "l5" => ObjectType::Group,
        "system" | "machine" | "group" | "die" | "tile" | "module" => ObjectType::Group,
        "core" => ObjectType::Core,
        "pu" => ObjectType::Pu,
        "numanode" | "node" => ObjectType::NumaNode,
        "bridge" => ObjectType::Bridge,
        "pcidev" => ObjectType::PciDevice,
        "osdev" => ObjectType::OsDevice,
        // Version 1 lets a note group CPUs.
        "misc" if element.has_attribute("cpuset") => ObjectType::Group,
        "mem" | "misc" => ObjectType::Other,
        _ => {
            let why = format!("{} is not a type of object", quoted(written));
            return Err(xml::at(element, why));
        }
    })
}

/// From `pci_busid="0000:07:00.0"` and `pci_type="0302 [10de:20b0] [10de:134f] a1"`.
fn function(element: Element) -> Result<Function, String> {
    let address = xml::attribute(element, "pci_busid")?.parse();
    let address = address.map_err(|why| xml::at(element, why))?;
    let text = xml::attribute(element, "pci_type")?;
    let mut ids = text
        .split([' ', '[', ':', ']'])
        .filter(|word| !word.is_empty())
        .map(|word| u16::from_str_radix(word, 16));
    match [ids.next(), ids.next(), ids.next()] {
        [Some(Ok(class)), Some(Ok(vendor)), Some(Ok(device))] => Ok(Function {
            address,
            class,
            vendor,
            device,
            subsystem: (ids.next().and_then(Result::ok)).zip(ids.next().and_then(Result::ok)),
        }),
        _ => Err(xml::at(
            element,
            format!("{} is not a PCI class with ids", quoted(text)),
        )),
    }
}

/// An attribute that holds a set of CPUs or of NUMA nodes, if the element has it.
pub(super) fn set(element: Element, attribute: &str) -> Result<Option<CpuSet>, String> {
    let read = |text| {
        bitmap(text).ok_or_else(|| {
            let why = format!("{attribute} {} is not a hexadecimal mask", quoted(text));
            xml::at(element, why)
        })
    };
    element.attribute(attribute).map(read).transpose()
}

/// hwloc writes 32-bit words, the highest first. An empty word is 0, and a first word of `0xf...f`
/// stands for all higher bits. Bits past the limit are dropped here: no PU may have such a number.
fn bitmap(text: &str) -> Option<CpuSet> {
    const WORDS: usize = limits::CPUS as usize / 32;
    let mut words = Vec::new();
    for word in text.rsplit(',').map(str::trim) {
        match word {
            "0xf...f" => words.resize(WORDS, u32::MAX),
            "" => words.push(0),
            _ => words.push(u32::from_str_radix(word.trim_start_matches("0x"), 16).ok()?),
        }
    }
    words.truncate(WORDS);
    let join = |pair: &[u32]| u64::from(pair[0]) | u64::from(*pair.get(1).unwrap_or(&0)) << 32;
    Some(CpuSet::from_words(words.chunks(2).map(join).collect()))
}

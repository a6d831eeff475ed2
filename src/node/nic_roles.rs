//! What an adapter is for, and how it reaches a GPU, where its place in the PCI tree does not say.

use std::collections::BTreeMap;

use super::link::LinkFile;
use super::{Fabric, Nic, NumaNode, Pci, PciAddress, Vpd, pci};
use crate::sys::{Files, limits};

/// The subsystem ids of the adapter that manages a board's NVSwitches, from one public listing.
const SWITCH_SUBSYSTEM: (u16, u16) = (0x15b3, 0x0087);
/// That adapter has at most this many lanes. A network adapter with a faulty link may have as few.
const SWITCH_LANES: u32 = 4;
/// The only functions that this driver binds itself are the DMA functions of Data Direct.
const DMA_DRIVER: &str = "sys/bus/pci/drivers/mlx5_ib";

/// What is known of a machine's adapters beside their ports.
#[derive(Debug, Default)]
pub struct NicSigns {
    /// The subsystem's vendor and device ids, by function.
    pub subsystems: BTreeMap<PciAddress, (u16, u16)>,
    /// The VPD of the functions whose VPD was read.
    pub vpd: BTreeMap<PciAddress, Vpd>,
    /// The functions through which NICs reach GPU memory. Each is on a GPU's PCIe switch, while its
    /// NIC is elsewhere.
    pub dma_functions: Vec<Pci>,
}

impl NicSigns {
    /// The vendor and device ids of a DMA function.
    pub const DMA_FUNCTION: (u16, u16) = (0x15b3, 0x2100);

    /// Reads the VPD only of the functions for which a cheaper sign says that it matters.
    pub(super) fn read(files: &dyn Files, nics: &[Nic], numa: &[NumaNode]) -> Self {
        let bound = files.list(DMA_DRIVER).unwrap_or_default();
        let locate = |address| Pci::in_tree(files, address).with_numa(files, numa);
        let mut signs = Self {
            dma_functions: (pci::addresses(&bound).take(limits::NICS).map(locate)).collect(),
            ..Self::default()
        };
        let mut wanted = Vec::from_iter(signs.dma_functions.iter().map(|it| it.address));
        for nic in nics.iter().filter(|nic| nic.port.is_some()) {
            let address = nic.pci.address;
            let mut may_manage = false;
            if nic.fabric == Fabric::InfiniBand {
                let id = |name| u16::try_from(address.number(files, name)?).ok();
                let subsystem = id("subsystem_vendor").zip(id("subsystem_device"));
                signs.subsystems.extend(subsystem.map(|it| (address, it)));
                let lanes = LinkFile::Width.read(files, address);
                may_manage = subsystem == Some(SWITCH_SUBSYSTEM)
                    || lanes.is_some_and(|it| it <= SWITCH_LANES);
            }
            if may_manage || !signs.dma_functions.is_empty() {
                wanted.push(address);
            }
        }
        files.ask_ahead(&Vec::from_iter(wanted.iter().copied().map(Vpd::path)));
        for address in wanted {
            if let Ok(bytes) = files.read(&Vpd::path(address), limits::FILE_BYTES) {
                signs.vpd.insert(address, Vpd::parse(&bytes));
            }
        }
        signs
    }

    /// Sorts ports into PCI order, marks those that manage NVSwitches, and finds the DMA functions
    /// of the others.
    pub fn apply(&self, nics: &mut [Nic]) {
        nics.sort_by_key(|nic| (nic.pci.address, nic.port));
        for card in nics.chunk_by_mut(|a, b| a.card() == b.card()) {
            if self.manages_switches(card) {
                for nic in card {
                    nic.fabric = Fabric::NvSwitchManagement;
                }
            }
        }
        let id = |pci: &Pci| self.vpd.get(&pci.address)?.card.as_ref();
        let is_of = |dma: &Pci, nic: &Pci| id(dma).is_some() && id(dma) == id(nic);
        let mut unmatched = self.dma_functions.clone();
        unmatched.retain(|dma| !nics.iter().any(|nic| is_of(dma, &nic.pci)));
        for nic in nics.iter_mut().filter(|nic| nic.port.is_some()) {
            let own = self.dma_functions.iter().filter(|dma| is_of(dma, &nic.pci));
            nic.dma = own.cloned().collect();
            if nic.dma.is_empty() {
                let near = unmatched.iter().filter(|dma| dma.numa == nic.pci.numa);
                nic.dma = near.cloned().collect();
                nic.dma_is_a_guess = !nic.dma.is_empty();
            }
        }
    }

    /// Whether this card manages NVSwitches.
    ///
    /// On bare metal its shape is enough: four InfiniBand functions, where a network adapter has one or
    /// two. A guest sees the functions as separate cards, so the VPD's mark and the subsystem ids count
    /// too. Only some functions have the mark. So a VPD without the mark overrules the ids only if no
    /// function of the machine has the mark.
    fn manages_switches(&self, card: &[Nic]) -> bool {
        let functions = card.iter().map(|it| (it.pci.address.function, it.fabric));
        let any_is_marked = self.vpd.values().any(|vpd| vpd.manages_switches);
        let is_marked = |nic: &Nic| {
            let mark = self.vpd.get(&nic.pci.address).map(|it| it.manages_switches);
            let has_ids = self.subsystems.get(&nic.pci.address) == Some(&SWITCH_SUBSYSTEM);
            mark == Some(true) || (has_ids && (mark.is_none() || any_is_marked))
        };
        functions.eq((0..4).map(|it| (it, Fabric::InfiniBand))) || card.iter().any(is_marked)
    }
}

//! Data Direct, as on GB200 and GB300: an adapter reaches a GPU's memory through a DMA function of its
//! own, on that GPU's PCIe switch. The rules are those that rdma-core's `rdma_topo check` applies.
//!
//! ```text
//! root port - switch +- port - DMA function
//!                    +- port - switch - port - GPU
//! ```
//!
//! Unlike on x86, these ports need most ACS bits on. No remedy here may advise clearing them.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::acs::unknown_ports;
use super::finding::{NodeRepair, some_of};
use super::{Evidence, Function, HealthFinding, PciRole};
use crate::config::HealthCheck;
use crate::node::{Acs, PciAddress};

/// What a port's ACS control register must hold, as the kernel's `pci=config_acs=` spells it: bit 6
/// comes first, and `x` is either value. Bit 4 is upstream forwarding, 3 completion redirect, 2 request
/// redirect and 0 source validation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct AcsBits(&'static str);

impl AcsBits {
    const KERNEL_DEFAULT: Self = Self("xx111x1");
    /// These root ports cannot redirect completions.
    const VERA_DEFAULT: Self = Self("xx101x1");
    const ABOVE_DMA_FUNCTION: Self = Self("xx110x1");
    const ABOVE_GPU: Self = Self("xx101x1");
    /// Without source validation, the kernel puts all that is beneath into one IOMMU group.
    const SHARED_ROOT_PORT: Self = Self("xx111x0");

    fn allows(self, control: u16) -> bool {
        let mut bits = self.0.chars().rev().enumerate();
        bits.all(|(bit, wanted)| match wanted {
            '1' => control & (1 << bit) != 0,
            '0' => control & (1 << bit) == 0,
            _ => true,
        })
    }
}

/// A DMA function and its GPU.
struct Branch<'a> {
    dma: &'a Function,
    gpu: &'a Function,
    /// The ports that need other bits than the kernel gives them.
    ports: [(PciAddress, AcsBits); 3],
}

pub(super) fn findings(evidence: &Evidence) -> Vec<HealthFinding> {
    let all = &evidence.data_direct;
    let dma_functions = all.iter().filter(|it| it.role == PciRole::Dma);
    let (branches, strange): (Vec<_>, Vec<_>) = dma_functions
        .map(|dma| branch(all, dma).map_err(|why| (dma.pci.address, why)))
        .partition_result();
    // In a tree of an unknown shape, nothing says which ACS bits the ports need.
    if !strange.is_empty() {
        return vec![strange_tree(&strange)];
    }
    let mut findings = unknown_ports(&Vec::from_iter(
        all.iter().map(|it| (it.pci.address, it.acs)),
    ));
    findings.extend(wrong_settings(all, &branches));
    findings
}

/// Finds a DMA function's GPU and the ports above both. The error says how the tree differs from the known one.
fn branch<'a>(all: &'a [Function], dma: &'a Function) -> Result<Branch<'a>, &'static str> {
    let is = |address, role| (all.iter()).any(|it| (it.pci.address, it.role) == (address, role));
    let are_switch_ports = |ports: &[_]| ports.iter().all(|&it| is(it, PciRole::ConnectXPort));
    if lacks_adapter(all, dma) {
        return Err("its VPD matches no adapter's");
    }
    let [root, upstream, above_dma] = dma.pci.bridges[..] else {
        return Err("it is not beneath exactly one switch");
    };
    if !is(root, PciRole::GraceRootPort) || !are_switch_ports(&[upstream, above_dma]) {
        return Err("it is not beneath a ConnectX switch on a Grace root port");
    }
    let beneath = Vec::from_iter(all.iter().filter(|it| it.pci.bridges.contains(&root)));
    let Ok(&gpu) = beneath
        .iter()
        .filter(|it| it.role == PciRole::Gpu)
        .exactly_one()
    else {
        return Err("its root port does not have exactly one GPU");
    };
    let above_gpu = match gpu.pci.bridges[..] {
        [_, shared, port, _, _]
            if shared == upstream && are_switch_ports(&gpu.pci.bridges[1..]) =>
        {
            port
        }
        _ => return Err("its GPU is not beneath a second ConnectX switch"),
    };
    // The DMA function, the GPU, and the five switch ports above them.
    if beneath.len() != 7 {
        return Err("its root port has other devices too");
    }
    let ports = [
        (root, AcsBits::SHARED_ROOT_PORT),
        (above_dma, AcsBits::ABOVE_DMA_FUNCTION),
        (above_gpu, AcsBits::ABOVE_GPU),
    ];
    Ok(Branch { dma, gpu, ports })
}

/// Whether no adapter's VPD matches this DMA function's. Only root can read VPD, so for other users the
/// answer is false.
fn lacks_adapter(all: &[Function], dma: &Function) -> bool {
    let Some(own) = &dma.vpd else {
        return false;
    };
    let mut adapters = all.iter().filter(|it| it.role == PciRole::Adapter);
    own.card.is_none() || adapters.all(|it| it.vpd.as_ref().is_some_and(|it| it.card != own.card))
}

fn strange_tree(strange: &[(PciAddress, &str)]) -> HealthFinding {
    let each = strange.iter().map(|(dma, why)| format!("{dma} ({why})"));
    let message = format!(
        "The PCI tree is not one that Data Direct is known to work in, so its ACS is not judged. DMA functions: {}.",
        some_of(each),
    );
    let remedy = NodeRepair::new(
        "run rdma_topo check",
        "A device may be missing. Leave ACS as it is, and ask rdma-core's own tool, as root:\n    rdma_topo check",
    );
    let devices = strange.iter().map(|&(dma, _)| dma);
    HealthFinding::new(HealthCheck::DataDirect, devices, message, remedy)
}

fn wrong_settings(all: &[Function], branches: &[Branch]) -> Option<HealthFinding> {
    let special: BTreeMap<PciAddress, AcsBits> = branches.iter().flat_map(|it| it.ports).collect();
    let mut devices = Vec::new();
    let mut faults = Vec::new();
    for port in all {
        let address = port.pci.address;
        let wanted = match (special.get(&address), port.role) {
            (Some(&bits), _) => bits,
            (None, PciRole::VeraRootPort) => AcsBits::VERA_DEFAULT,
            (None, _) => AcsBits::KERNEL_DEFAULT,
        };
        let found = match port.acs {
            Acs::Control(control) if !wanted.allows(control) => format!("ACS {control:07b}"),
            Acs::Absent if special.contains_key(&address) => "no ACS".into(),
            _ => continue,
        };
        devices.push(address);
        faults.push(format!("port {address} has {found} and needs {}", wanted.0));
    }
    for Branch { dma, gpu, .. } in branches {
        if dma.iommu_group.is_none() || dma.iommu_group != gpu.iommu_group {
            let (dma, gpu) = (dma.pci.address, gpu.pci.address);
            devices.extend([dma, gpu]);
            faults.push(format!(
                "DMA function {dma} is not in the IOMMU group of GPU {gpu}"
            ));
        }
    }
    if faults.is_empty() {
        return None;
    }
    let message = format!(
        "Data Direct, through which adapters reach GPU memory, is not set up as it needs: {}.",
        some_of(faults),
    );
    let argument = special
        .iter()
        .map(|(port, bits)| format!("{}@{port}", bits.0))
        .join(";");
    let remedy = format!(
        "Keep ACS and the IOMMU on, and remove any script that changes ACS at boot. \
         Then boot with pci=config_acs=\"{argument}\", which needs Linux 6.11 or a backport. \
         On Debian and Ubuntu, rdma-core's own tool sets that. As root, then reboot:\n    \
         rdma_topo write-grub-acs"
    );
    let remedy = NodeRepair::new("boot with pci=config_acs", remedy);
    Some(HealthFinding::new(
        HealthCheck::DataDirect,
        devices,
        message,
        remedy,
    ))
}

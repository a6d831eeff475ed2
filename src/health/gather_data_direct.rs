//! Reads the evidence on Data Direct, which is about every PCI function of the machine.

use std::io::ErrorKind;

use super::{Function, PciRole};
use crate::node::{Acs, NicSigns, Pci, PciAddress, Vpd};
use crate::sys::{Files, limits};

const NVIDIA: u16 = 0x10de;
const MELLANOX: u16 = 0x15b3;
const DISPLAY_CLASS: u32 = 0x03;

/// Every function, or none if the machine has no DMA function.
pub(super) fn functions(files: &dyn Files) -> Vec<Function> {
    let all = PciAddress::all(files).into_iter();
    let roles = Vec::from_iter(all.map(|address| (address, role(files, address))));
    let having = |wanted: &[PciRole]| -> Vec<PciAddress> {
        let found = roles.iter().filter(|(_, role)| wanted.contains(role));
        found.map(|&(address, _)| address).collect()
    };
    if having(&[PciRole::Dma]).is_empty() {
        return Vec::new();
    }
    let ports = having(&[
        PciRole::GraceRootPort,
        PciRole::VeraRootPort,
        PciRole::ConnectXPort,
        PciRole::BlueFieldPort,
    ]);
    let acs = Acs::read_all(files, &ports);
    let with_vpd = having(&[PciRole::Adapter, PciRole::Dma]).into_iter();
    files.ask_ahead(&Vec::from_iter(with_vpd.map(Vpd::path)));
    let function = |&(address, role): &(PciAddress, PciRole)| Function {
        pci: Pci::in_tree(files, address),
        role,
        acs: acs.get(&address).copied().unwrap_or(Acs::Absent),
        iommu_group: match role {
            PciRole::Gpu | PciRole::Dma => iommu_group(files, address),
            _ => None,
        },
        vpd: match role {
            PciRole::Adapter | PciRole::Dma => vpd(files, address),
            _ => None,
        },
    };
    roles.iter().map(function).collect()
}

/// A function's role, going by the ids that rdma-core's `rdma_topo` knows.
fn role(files: &dyn Files, address: PciAddress) -> PciRole {
    let is_display = || address.number(files, "class").map(|it| it >> 16) == Some(DISPLAY_CLASS);
    match address.ids(files) {
        Some((NVIDIA, 0x22b1 | 0x22b2 | 0x22b8)) => PciRole::GraceRootPort,
        Some((NVIDIA, 0x2f95 | 0x2f96)) => PciRole::VeraRootPort,
        Some((NVIDIA, _)) if is_display() => PciRole::Gpu,
        Some((MELLANOX, 0x1979 | 0x197c)) => PciRole::ConnectXPort,
        Some((MELLANOX, 0x197b)) => PciRole::BlueFieldPort,
        Some((MELLANOX, 0x1021 | 0x1023 | 0x1025)) => PciRole::Adapter,
        Some(NicSigns::DMA_FUNCTION) => PciRole::Dma,
        _ => PciRole::Other,
    }
}

fn iommu_group(files: &dyn Files, address: PciAddress) -> Option<String> {
    let link = files.link(&format!("{}/iommu_group", address.sysfs()));
    Some(link.ok()?.rsplit('/').next()?.to_owned())
}

fn vpd(files: &dyn Files, address: PciAddress) -> Option<Vpd> {
    match files.read(&Vpd::path(address), limits::FILE_BYTES) {
        Ok(bytes) => Some(Vpd::parse(&bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Some(Vpd::default()),
        Err(_) => None,
    }
}

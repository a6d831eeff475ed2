//! Finds the GPUs of every vendor.

use std::collections::BTreeSet;

use super::{Gpu, NumaNode, Pci, PciAddress, Vendor, amd, intel, nvidia, pci};
use crate::sys::{FileError, Files, files, limits};

pub(super) fn discover(files: &dyn Files, numa: &[NumaNode]) -> Result<Vec<Gpu>, FileError> {
    let [nvidia, amd, intel] = match files.list("sys/bus/pci/drivers") {
        Ok(loaded) => by_driver(files, &loaded)?,
        Err(_) => by_class(files)?,
    };
    let mut found = nvidia::discover(files, nvidia)?;
    found.extend(amd::discover(files, amd)?);
    found.extend(intel::discover(files, intel)?);
    if found.len() > limits::GPUS {
        return Err(FileError::bad(
            "sys/bus/pci",
            format!("over {} GPUs", limits::GPUS),
        ));
    }
    found.sort_by_key(|&(address, partition, _)| (address, partition));
    let mut gpus: Vec<Gpu> = Vec::new();
    for (address, partition, driver) in found {
        let pci = match gpus.last() {
            Some(sibling) if sibling.pci.address == address => sibling.pci.clone(),
            _ => Pci::in_tree(files, address).with_numa(files, numa),
        };
        gpus.push(Gpu {
            pci,
            partition,
            driver,
            slice: None,
        });
    }
    Ok(gpus)
}

/// The functions bound to each vendor's GPU driver. This spares reading every device's class, and
/// leaves out GPUs that are handed to virtual machines.
fn by_driver(files: &dyn Files, loaded: &[String]) -> Result<[BTreeSet<PciAddress>; 3], FileError> {
    let mut bound = <[BTreeSet<PciAddress>; 3]>::default();
    for (vendor, bound) in Vendor::ALL.into_iter().zip(&mut bound) {
        for driver in loaded
            .iter()
            .filter(|name| vendor.drivers().contains(&name.as_str()))
        {
            let names = files::list_if_present(files, &format!("sys/bus/pci/drivers/{driver}"))?;
            bound.extend(pci::addresses(&names));
        }
    }
    Ok(bound)
}

/// Like [`by_driver`], for a copy of sysfs that lacks the drivers' directories.
fn by_class(files: &dyn Files) -> Result<[BTreeSet<PciAddress>; 3], FileError> {
    let mut bound = <[BTreeSet<PciAddress>; 3]>::default();
    for address in pci::addresses(&files::list_if_present(files, pci::DEVICES)?) {
        let hex = |name: &str| {
            let text = files.text(&format!("{}/{name}", address.sysfs())).ok()?;
            u32::from_str_radix(text.strip_prefix("0x")?, 16).ok()
        };
        let Some(vendor) = hex("vendor").and_then(|id| Vendor::of_gpu(address, id, hex("class")?))
        else {
            continue;
        };
        let driver = files.link(&format!("{}/driver", address.sysfs())).ok();
        if driver.is_none_or(|link| {
            vendor
                .drivers()
                .contains(&link.rsplit('/').next().unwrap_or(""))
        }) {
            bound[vendor as usize].insert(address);
        }
    }
    Ok(bound)
}

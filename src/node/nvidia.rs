//! NVIDIA GPUs, from the driver's files in procfs. They list every GPU, whatever the job holds.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::gpu::Found;
use super::{DeviceMinor, Driver, PciAddress, pci};
use crate::sys::{Directory, FileError, Files, files};

const ROOT: &str = "proc/driver/nvidia/gpus";
const BOUND_GPUS: &str = "sys/bus/pci/drivers/nvidia";
const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";

pub(super) fn discover(
    files: &dyn Files,
    mut bound: BTreeSet<PciAddress>,
) -> Result<Vec<Found>, FileError> {
    let listed: BTreeSet<_> = pci::addresses(&files::list_if_present(files, ROOT)?).collect();
    // On a vGPU host the driver also binds each GPU's virtual functions, which CUDA does not count.
    let has_listed_parent = |it: &PciAddress| {
        it.physical_function(files)
            .is_some_and(|it| listed.contains(&it))
    };
    bound.retain(|address| listed.contains(address) || !has_listed_parent(address));
    bound.extend(listed);
    let information = |address: &PciAddress| format!("{ROOT}/{address}/information");
    let paths: Vec<String> = bound.iter().map(information).collect();
    files.ask_ahead(&paths);
    // A GPU whose file is empty or withheld is still there, with nothing known of it.
    let read = |(address, path): (PciAddress, String)| {
        let text = files.text(&path).unwrap_or_default();
        Some((address, None, parse_information(&text)?))
    };
    let mut found: Vec<Found> = bound.into_iter().zip(paths).filter_map(read).collect();
    name_unread_models(files, &mut found);
    Ok(found)
}

/// Whether this is one of the driver's files about a GPU. Reading one waits while that GPU is being started.
pub(super) fn is_gpu_file(path: &str) -> bool {
    path.starts_with(ROOT)
}

/// The facts that change whenever NVML's answer about NVLinks may have. Reading them does not call the driver.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct DriverState {
    /// The inode of the driver's link to each GPU. sysfs never gives a number out twice.
    bindings: Vec<u64>,
    minors_with_mig: Vec<u32>,
}

impl DriverState {
    /// Reads the state as it is now.
    pub fn read(root: &Directory) -> Self {
        let names = root.list(BOUND_GPUS).unwrap_or_default();
        let links = pci::addresses(&names)
            .flat_map(|gpu| fs::symlink_metadata(root.0.join(format!("{BOUND_GPUS}/{gpu}"))));
        Self {
            bindings: links.map(|link| link.ino()).collect(),
            minors_with_mig: minors_with_mig(root),
        }
    }
}

/// The device files' numbers of all GPUs that are cut into MIG instances.
pub(super) fn minors_with_mig(files: &dyn Files) -> Vec<u32> {
    let mut minors = files::numbered(&files.list(CAPABILITIES).unwrap_or_default(), "gpu");
    minors.retain(|minor| {
        let instances = files.list(&format!("{CAPABILITIES}/gpu{minor}/mig"));
        instances.is_ok_and(|names| !names.is_empty())
    });
    minors
}

/// If this is a GPU's `information` file, the link that the kernel makes when the driver binds it.
pub(super) fn binding_of(path: &str) -> Option<String> {
    let address = path.strip_prefix(ROOT)?.strip_suffix("/information")?;
    Some(format!("sys/bus/pci/drivers/nvidia{address}"))
}

/// Whether an `information` file says all that it ever will.
pub(super) fn is_complete(text: &str) -> bool {
    match parse_information(text) {
        Some(Driver::Nvidia { minor, uuid, .. }) => minor.is_some() && uuid.is_some(),
        _ => true,
    }
}

/// Gives a GPU whose model could not be read the model of another GPU with the same three PCI ids, by
/// which the driver looks a model up. CUDA's default order depends on the models, so one unknown model
/// would leave every GPU's number in doubt.
fn name_unread_models(files: &dyn Files, found: &mut [Found]) {
    let ids = |address: PciAddress| {
        ["device", "subsystem_vendor", "subsystem_device"]
            .map(|name| files.text(&format!("{}/{name}", address.sysfs())).ok())
    };
    for position in 0..found.len() {
        let (address, _, Driver::Nvidia { model: None, .. }) = found[position] else {
            continue;
        };
        let own = ids(address);
        let known = found.iter().find_map(|(other, _, driver)| match driver {
            Driver::Nvidia {
                model: Some(model), ..
            } if !own.contains(&None) && ids(*other) == own => Some(model.clone()),
            _ => None,
        });
        if let Driver::Nvidia { model, .. } = &mut found[position].2 {
            *model = known;
        }
    }
}

/// `None` for a GPU that the admin has excluded, which CUDA does not count.
fn parse_information<'a>(text: &'a str) -> Option<Driver> {
    let lines: Vec<&str> = text.split('\n').map(str::trim_ascii_start).collect();
    let field = |name: &str| {
        let value = |line: &&'a str| {
            line.strip_prefix(name)?
                .trim_ascii_start()
                .strip_prefix(':')
        };
        lines.iter().find_map(value).map(str::trim)
    };
    if field("GPU Excluded").or_else(|| field("Blacklisted")) == Some("Yes") {
        return None;
    }
    Some(Driver::Nvidia {
        minor: field("Device Minor")
            .and_then(|minor| minor.parse().ok())
            .map(DeviceMinor),
        // Until a client has opened the GPU, some drivers print question marks.
        uuid: field("GPU UUID")
            .filter(|uuid| uuid.starts_with("GPU-") && !uuid.contains('?'))
            .map(str::to_owned),
        model: field("Model").map(str::to_owned),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unread_uuid_is_none_and_an_excluded_gpu_is_dropped() {
        let text = "Model: \t\t NVIDIA A100\nGPU UUID: \t GPU-????????-????\nDevice Minor: \t 4\n";
        let expected = Driver::Nvidia {
            minor: Some(DeviceMinor(4)),
            uuid: None,
            model: Some("NVIDIA A100".into()),
        };
        assert_eq!(parse_information(text), Some(expected));
        assert_eq!(
            parse_information(&format!("{text}GPU Excluded:\t Yes\n")),
            None
        );
    }
}

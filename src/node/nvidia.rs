//! NVIDIA GPUs, from the driver's files in procfs. They list every GPU, whatever the job holds.

use std::collections::BTreeSet;

use super::files::{self, FileError, Files};
use super::gpu::Found;
use super::{DeviceMinor, Driver, PciAddress, pci};

const ROOT: &str = "proc/driver/nvidia/gpus";

pub(super) fn discover(
    files: &dyn Files,
    mut bound: BTreeSet<PciAddress>,
) -> Result<Vec<Found>, FileError> {
    let listed: BTreeSet<_> = pci::addresses(&files::list_if_present(files, ROOT)?).collect();
    // On a vGPU host the driver also binds each GPU's virtual functions, which CUDA does not count.
    bound.retain(|address| {
        listed.contains(address)
            || pci::linked(files, &format!("{}/physfn", address.sysfs()))
                .is_none_or(|parent| !listed.contains(&parent))
    });
    bound.extend(listed);
    let read = |address| {
        let text = files
            .text(&format!("{ROOT}/{address}/information"))
            .unwrap_or_default();
        Some((address, None, parse_information(&text)?))
    };
    Ok(bound.into_iter().filter_map(read).collect())
}

/// `None` for a GPU that the admin has excluded, which CUDA does not count.
fn parse_information(text: &str) -> Option<Driver> {
    let field = |name: &str| {
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields
            .find(|(key, _)| key.trim() == name)
            .map(|(_, value)| value.trim())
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

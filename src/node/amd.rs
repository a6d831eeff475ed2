//! AMD GPUs: counted from PCI, and numbered by KFD, which hides those of other jobs.

use std::collections::{BTreeMap, BTreeSet};

use super::gpu::Found;
use super::{Driver, Kfd, PciAddress, RenderMinor};
use crate::sys::{FileError, Files, files};

const ROOT: &str = "sys/class/kfd/kfd/topology/nodes";

pub(super) fn discover(
    files: &dyn Files,
    bound: BTreeSet<PciAddress>,
) -> Result<Vec<Found>, FileError> {
    let mut functions: BTreeMap<PciAddress, Vec<(u8, Kfd)>> =
        bound.iter().map(|&address| (address, Vec::new())).collect();
    let nodes = files::numbered(&files::list_if_present(files, ROOT)?, "");
    let properties = |node| format!("{ROOT}/{node}/properties");
    let paths: Vec<String> = nodes.iter().map(properties).collect();
    files.ask_ahead(&paths);
    for (node, path) in nodes.into_iter().zip(paths) {
        let text = match files.text(&path) {
            Err(error) if error.source.raw_os_error() == Some(libc::EPERM) => continue,
            other => other?,
        };
        // Skipping a KFD node that makes no sense would shift the numbers of all that follow.
        let parsed = parse_properties(node, &text)
            .map_err(|key| FileError::bad(&path, format!("no valid {key}")))?;
        if let Some((location, kfd)) = parsed {
            // A partition's number is in the function bits, and names no real function.
            let address = if bound.contains(&location) {
                location
            } else {
                location.first_function()
            };
            if !bound.is_empty() && !bound.contains(&address) {
                return Err(FileError::bad(
                    &path,
                    format!("amdgpu has no device at {address}"),
                ));
            }
            functions
                .entry(address)
                .or_default()
                .push((location.function - address.function, kfd));
        }
    }
    let mut found = Vec::new();
    for (address, nodes) in functions {
        if nodes.is_empty() {
            found.push((address, None, Driver::Amd(None)));
        }
        let partitioned = nodes.len() > 1 || nodes.iter().any(|(bits, _)| *bits > 0);
        let mut next = 0;
        for (bits, kfd) in nodes {
            // Some kernels give every partition the same location; then KFD's order counts them.
            let partition = u32::from(bits).max(next);
            next = partition + 1;
            found.push((
                address,
                partitioned.then_some(partition),
                Driver::Amd(Some(kfd)),
            ));
        }
    }
    Ok(found)
}

/// `Ok(None)` for a KFD node that is a CPU. The error is the key that is missing.
fn parse_properties(node: u32, text: &str) -> Result<Option<(PciAddress, Kfd)>, &'static str> {
    let number = |name: &'static str| {
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value
            .and_then(|value| value.trim().parse::<u64>().ok())
            .ok_or(name)
    };
    if number("simd_count")? == 0 {
        return Ok(None);
    }
    let [bus, slot] = u16::try_from(number("location_id")?)
        .map_err(|_| "location_id")?
        .to_be_bytes();
    let domain = u32::try_from(number("domain").unwrap_or(0)).map_err(|_| "domain")?;
    let render = u32::try_from(number("drm_render_minor")?).map_err(|_| "drm_render_minor")?;
    let kfd = Kfd {
        node,
        render: Some(RenderMinor(render)),
        unique_id: number("unique_id").unwrap_or(0),
        hive_id: number("hive_id").unwrap_or(0),
        gfx_target_version: number("gfx_target_version").unwrap_or(0),
    };
    Ok(Some((
        PciAddress {
            domain,
            bus,
            device: slot >> 3,
            function: slot & 7,
        },
        kfd,
    )))
}

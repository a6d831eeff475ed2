//! The GPU masks, read as CUDA, ROCm and Level Zero read them.

use std::fmt;

use super::table::{CUDA, CUDA_ORDER, HIP, ROCR, ZE};
use crate::node::{Driver, GpuIndex, Node, Vendor};
use crate::sys::Env;

/// What `cudaSetDevice` or `hipSetDevice` takes, after every mask is applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceNumber(pub usize);

impl fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A vendor's GPUs among `openable`, as its runtime counts them with no mask. `None` if unknown.
pub fn runtime_order(node: &Node, openable: &[GpuIndex], vendor: Vendor) -> Option<Vec<GpuIndex>> {
    let keyed = |&gpu: &GpuIndex| match &node.gpu(gpu).driver {
        Driver::Amd(kfd) => Some((kfd.as_ref()?.node, gpu)),
        _ => Some((0, gpu)),
    };
    let mut order: Vec<_> = openable
        .iter()
        .filter(|&&gpu| node.gpu(gpu).vendor() == vendor)
        .map(keyed)
        .collect::<Option<_>>()?;
    order.sort_unstable();
    Some(order.into_iter().map(|(_, gpu)| gpu).collect())
}

/// The GPUs that a vendor's runtime shows under these variables, by device number. `None` if that
/// cannot be told.
pub fn runtime_view(
    node: &Node,
    openable: &[GpuIndex],
    env: &Env,
    vendor: Vendor,
) -> Option<Vec<GpuIndex>> {
    let order = runtime_order(node, openable, vendor)?;
    let mask = |name: &str| env.get(name).map(String::as_str);
    match vendor {
        Vendor::Nvidia if in_pci_order(node, &order, env) => cuda(node, order, mask(CUDA)),
        Vendor::Nvidia => None,
        Vendor::Amd => Some(hip(
            node,
            rocr(node, order, mask(ROCR)),
            mask(HIP).or(mask(CUDA)),
        )),
        Vendor::Intel => Some(level_zero(order, mask(ZE))),
    }
}

/// The device numbers that lead to these GPUs. `None` if one is hidden, or that cannot be told.
pub fn device_numbers(
    node: &Node,
    openable: &[GpuIndex],
    env: &Env,
    gpus: &[GpuIndex],
) -> Option<Vec<DeviceNumber>> {
    let mut numbers = vec![None; node.gpus.len()];
    for vendor in Vendor::ALL {
        let view = runtime_view(node, openable, env, vendor).unwrap_or_default();
        for (number, gpu) in view.into_iter().enumerate() {
            numbers[gpu.0] = Some(DeviceNumber(number));
        }
    }
    gpus.iter().map(|gpu| numbers[gpu.0]).collect()
}

/// Whether CUDA counts in PCI order. By default it puts the fastest model first.
pub(super) fn in_pci_order(node: &Node, order: &[GpuIndex], env: &Env) -> bool {
    let model = |gpu: GpuIndex| match &node.gpu(gpu).driver {
        Driver::Nvidia { model, .. } => model.as_deref(),
        _ => None,
    };
    env.get(CUDA_ORDER)
        .is_some_and(|order| order == "PCI_BUS_ID")
        || env.get(CUDA).is_some_and(|mask| mask.starts_with("GPU-"))
        || order
            .windows(2)
            .all(|pair| model(pair[0]) == model(pair[1]))
}

/// Applies CUDA's GPU mask. A bad entry ends the list, and a repeated entry empties it. `None` if the mask has
/// UUIDs that cannot be resolved: only the driver's library can resolve those of MIG.
pub(super) fn cuda(node: &Node, order: Vec<GpuIndex>, mask: Option<&str>) -> Option<Vec<GpuIndex>> {
    let Some(mask) = mask.map(str::trim) else {
        return Some(order);
    };
    if mask.starts_with("MIG-") {
        return None;
    }
    let uuid = |gpu| node.gpu(gpu).uuid();
    if mask.starts_with("GPU-") && order.iter().any(|&gpu| uuid(gpu).is_none()) {
        return None;
    }
    let entry = |entry: &str| {
        let entry = entry.trim();
        if mask.starts_with("GPU-") {
            return by_prefix(&order, entry, uuid);
        }
        let digits = entry.split(|c: char| !c.is_ascii_digit()).next()?;
        order.get(digits.parse::<usize>().ok()?).copied()
    };
    let shown: Vec<GpuIndex> = mask.split(',').map_while(entry).collect();
    let has_repeat = !shown.iter().all(first_mention(node));
    if has_repeat {
        Some(Vec::new())
    } else {
        Some(shown)
    }
}

/// Applies ROCr's GPU mask. A bad or repeated entry ends the list, and an empty entry keeps ROCr from starting.
/// ROCr reads no more entries than there are GPUs, and accepts octal and hexadecimal numbers, as C does.
pub(super) fn rocr(node: &Node, order: Vec<GpuIndex>, mask: Option<&str>) -> Vec<GpuIndex> {
    let Some(mask) = mask.map(str::to_ascii_lowercase) else {
        return order;
    };
    let entry = |entry: &str| {
        let entry = entry.trim();
        if let Some(hex) = entry.strip_prefix("gpu-") {
            return by_prefix(&order, &format!("GPU-{hex}"), |gpu| node.gpu(gpu).uuid());
        }
        let (digits, radix) = match entry.strip_prefix("0x") {
            Some(digits) => (digits, 16),
            None if entry.starts_with('0') => (entry, 8),
            None => (entry, 10),
        };
        order
            .get(usize::from_str_radix(digits, radix).ok()?)
            .copied()
    };
    let mut shown = Vec::new();
    let mut is_new = first_mention(node);
    for text in mask.split_terminator(',').take(order.len()) {
        if text.trim().is_empty() {
            return Vec::new();
        }
        match entry(text).filter(&mut is_new) {
            Some(gpu) => shown.push(gpu),
            None => break,
        }
    }
    shown
}

/// Applies HIP's GPU mask. A bad entry ends the list, and a repeated entry is skipped. A number must be a plain
/// decimal.
pub(super) fn hip(node: &Node, order: Vec<GpuIndex>, mask: Option<&str>) -> Vec<GpuIndex> {
    let Some(mask) = mask else {
        return order;
    };
    let entry = |entry: &str| match entry.parse::<usize>() {
        Ok(number) if number.to_string() == entry => order.get(number).copied(),
        _ => by_prefix(&order, entry, |gpu| node.gpu(gpu).uuid()),
    };
    let named = mask.split(',').map_while(entry);
    named.filter(first_mention(node)).collect()
}

/// Applies Level Zero's GPU mask, which hides GPUs but does not reorder them. An empty mask hides nothing.
/// `N.T` names a tile of card N.
pub(super) fn level_zero(order: Vec<GpuIndex>, mask: Option<&str>) -> Vec<GpuIndex> {
    let Some(mask) = mask.filter(|mask| !mask.is_empty()) else {
        return order;
    };
    let entry = |entry: &str| entry.trim().split('.').next()?.parse::<usize>().ok();
    let mut named: Vec<usize> = mask.split(',').filter_map(entry).collect();
    named.sort_unstable();
    named.dedup();
    let gpus = named.into_iter().filter_map(|number| order.get(number));
    gpus.copied().collect()
}

/// A test that is true only the first time that it is given each GPU.
fn first_mention(node: &Node) -> impl FnMut(&GpuIndex) -> bool {
    let mut seen = vec![false; node.gpus.len()];
    move |gpu| !std::mem::replace(&mut seen[gpu.0], true)
}

/// The GPU whose UUID starts with `prefix`. `None` unless exactly one matches.
pub(super) fn by_prefix(
    order: &[GpuIndex],
    prefix: &str,
    uuid: impl Fn(GpuIndex) -> Option<String>,
) -> Option<GpuIndex> {
    let mut matching = order.iter().copied().filter(|&gpu| {
        prefix.len() > "GPU-".len() && uuid(gpu).is_some_and(|uuid| uuid.starts_with(prefix))
    });
    let first = matching.next()?;
    if matching.next().is_some() {
        None
    } else {
        Some(first)
    }
}

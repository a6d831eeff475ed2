//! Device numbering: the variables that make device N the Nth GPU in PCI order.

use super::{Changes, Context, list, unset};
use crate::config::{AmdMask, Visible};
use crate::node::{GpuIndex, Vendor};
use crate::step::{device_numbers, runtime_order};

/// CUDA's mask. HIP reads it too, when it has none of its own.
pub const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// What CUDA's numbers count in.
pub const CUDA_ORDER: &str = "CUDA_DEVICE_ORDER";
/// ROCm's lower mask, which counts in KFD order.
pub const ROCR: &str = "ROCR_VISIBLE_DEVICES";
/// HIP's mask, which counts in what [`ROCR`] leaves.
pub const HIP: &str = "HIP_VISIBLE_DEVICES";
/// OpenCL's mask on ROCm, in the place of [`HIP`].
pub const ORDINAL: &str = "GPU_DEVICE_ORDINAL";
/// Level Zero's mask. It filters, and does not reorder.
pub const ZE: &str = "ZE_AFFINITY_MASK";
/// Whether Level Zero counts tiles or cards.
pub const ZE_HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";

pub(super) fn variables(context: Context, own: &[GpuIndex]) -> Changes {
    let Context {
        node,
        selection,
        policy,
        ..
    } = context;
    let shown = if policy.visible == Visible::Own {
        own
    } else {
        &selection.gpus
    };
    let renumbers = selection.may_renumber && policy.visible != Visible::Keep;
    let mut changes = renumbers
        .then(|| masks(context, shown))
        .flatten()
        .unwrap_or_default();

    let mut after = context.env.clone();
    super::apply(&mut after, &changes);
    if let Some(numbers) =
        device_numbers(node, &selection.openable, &after, own).filter(|numbers| !numbers.is_empty())
    {
        changes.insert("GPU_AFFINITY_DEVICES".into(), Some(list(numbers)));
    }
    changes
}

/// `None` if some runtime's own order is not known.
fn masks(context: Context, shown: &[GpuIndex]) -> Option<Changes> {
    let Context {
        node,
        selection,
        policy,
        ..
    } = context;
    let has = |gpus: &[GpuIndex], vendor| gpus.iter().any(|&gpu| node.gpu(gpu).vendor() == vendor);
    // Slurm writes every vendor's mask. Frameworks trip over a foreign one that disagrees.
    let foreign = |vendor| !node.gpus.iter().any(|gpu| gpu.vendor() == vendor);
    let foreign_masks = [
        (CUDA, Vendor::Nvidia),
        (ROCR, Vendor::Amd),
        (ORDINAL, Vendor::Amd),
        (ZE, Vendor::Intel),
    ];
    let mut changes = unset(
        foreign_masks
            .into_iter()
            .filter(|(_, vendor)| foreign(*vendor))
            .map(|(name, _)| name),
    );
    let mut set =
        |name: &str, value: Option<&str>| changes.insert(name.to_owned(), value.map(str::to_owned));

    let with_nvidia = has(&selection.gpus, Vendor::Nvidia);
    for vendor in Vendor::ALL
        .into_iter()
        .filter(|&vendor| has(&selection.gpus, vendor))
    {
        let order = runtime_order(node, &selection.openable, vendor)?;
        let numbers: Vec<usize> = shown
            .iter()
            .filter_map(|gpu| order.iter().position(|other| other == gpu))
            .collect();
        let mask = list(&numbers);
        match vendor {
            Vendor::Nvidia => {
                set(CUDA, Some(&mask));
                set(CUDA_ORDER, Some("PCI_BUS_ID"));
            }
            Vendor::Amd => {
                // ROCm's masks stack, so one holds the list and the others go. Beside NVIDIA GPUs,
                // HIP needs a mask of its own, or it would read CUDA's.
                let every = list(0..numbers.len());
                let (rocr, hip) = match policy.amd {
                    AmdMask::Rocr => (Some(mask.as_str()), with_nvidia.then_some(every.as_str())),
                    AmdMask::Hip => (None, Some(mask.as_str())),
                };
                set(ROCR, rocr);
                set(HIP, hip);
                set(ORDINAL, None);
                if !with_nvidia {
                    set(CUDA, hip);
                }
            }
            // An empty mask would show every device, so one that names none stands in for it.
            Vendor::Intel => {
                set(
                    ZE,
                    Some(&if numbers.is_empty() {
                        order.len().to_string()
                    } else {
                        mask
                    }),
                );
                set("ZE_ENABLE_PCI_ID_DEVICE_ORDER", Some("1"));
            }
        }
    }
    Some(changes)
}

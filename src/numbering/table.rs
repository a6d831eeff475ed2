//! The variables that decide which GPUs each vendor's runtime shows, and in what order.

use crate::node::Vendor;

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
/// Whether Level Zero sorts an integrated GPU among the others, and not after them. It sorts by PCI
/// address either way, so this is never set: an integrated GPU would become device 0.
const ZE_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";

/// One vendor's variables.
pub(super) struct Table {
    /// The GPU masks that Slurm writes for it. The first is the runtime's own, lowest mask.
    pub slurms_masks: &'static [&'static str],
    /// The other variables that its numbering depends on.
    pub others: &'static [&'static str],
}

pub(super) fn table(vendor: Vendor) -> Table {
    match vendor {
        Vendor::Nvidia => Table {
            slurms_masks: &[CUDA],
            others: &[CUDA_ORDER],
        },
        Vendor::Amd => Table {
            slurms_masks: &[ROCR, ORDINAL],
            others: &[HIP],
        },
        Vendor::Intel => Table {
            slurms_masks: &[ZE],
            others: &[ZE_ORDER, ZE_HIERARCHY],
        },
    }
}

/// The lowest GPU mask of a vendor's runtime.
pub fn own_mask(vendor: Vendor) -> &'static str {
    table(vendor).slurms_masks[0]
}

/// The GPU masks that Slurm writes anew for each step.
pub fn slurms_masks() -> impl Iterator<Item = &'static str> {
    Vendor::ALL
        .into_iter()
        .flat_map(|vendor| table(vendor).slurms_masks)
        .copied()
}

/// Every variable that some runtime's numbering depends on.
pub fn variables() -> impl Iterator<Item = &'static str> {
    let others = Vendor::ALL
        .into_iter()
        .flat_map(|vendor| table(vendor).others);
    slurms_masks().chain(others.copied())
}

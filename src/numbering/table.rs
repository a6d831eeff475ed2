//! The variables that decide which GPUs each vendor's runtime shows, and in what order.

use crate::node::Vendor;

/// CUDA's GPU mask. HIP reads it too, if [`HIP`] is not set.
pub const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// The order in which CUDA numbers the GPUs.
pub const CUDA_ORDER: &str = "CUDA_DEVICE_ORDER";
/// The GPU mask that ROCm applies first. It numbers the GPUs in KFD's order.
pub const ROCR: &str = "ROCR_VISIBLE_DEVICES";
/// HIP's GPU mask. It numbers only the GPUs that [`ROCR`] leaves visible.
pub const HIP: &str = "HIP_VISIBLE_DEVICES";
/// The GPU mask that OpenCL on ROCm reads in place of [`HIP`].
pub const ORDINAL: &str = "GPU_DEVICE_ORDINAL";
/// Level Zero's GPU mask. It filters, and does not reorder.
pub const ZE: &str = "ZE_AFFINITY_MASK";
/// Whether Level Zero counts tiles or cards.
pub const ZE_HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";
/// Whether Level Zero sorts an integrated GPU among the others, and not after them. It sorts by PCI
/// address either way, so this is never set: an integrated GPU would become device 0.
const ZE_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";

/// One vendor's variables.
pub(super) struct VendorVariables {
    /// The GPU masks that Slurm writes for this vendor. The first is the one that the runtime applies first.
    pub slurms_masks: &'static [&'static str],
    /// The other variables that its numbering depends on.
    pub others: &'static [&'static str],
}

pub(super) fn table(vendor: Vendor) -> VendorVariables {
    match vendor {
        Vendor::Nvidia => VendorVariables {
            slurms_masks: &[CUDA],
            others: &[CUDA_ORDER],
        },
        Vendor::Amd => VendorVariables {
            slurms_masks: &[ROCR, ORDINAL],
            others: &[HIP],
        },
        Vendor::Intel => VendorVariables {
            slurms_masks: &[ZE],
            others: &[ZE_ORDER, ZE_HIERARCHY],
        },
    }
}

/// The GPU mask that a vendor's runtime applies first.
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

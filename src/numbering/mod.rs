//! Which GPUs a variable selects, and what to write in it.
#![forbid(unsafe_code)]

mod openable;
mod ranks;
mod runtime;
mod table;
mod visible;
mod write;

pub use openable::openable;
pub use ranks::{SpareGpus, deal, gpus_of_rank};
pub use runtime::{DeviceNumber, device_numbers, runtime_order, runtime_view};
pub use table::{
    CUDA, CUDA_ORDER, HIP, ORDINAL, ROCR, ZE, ZE_HIERARCHY, own_mask, slurms_masks, variables,
};
pub use visible::{Masks, VisibleGpus, counts_cards};
pub use write::{OWN_DEVICES, Order};

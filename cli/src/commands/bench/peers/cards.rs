//! The devices to copy between: one for each card, since its partitions share its links.

use gpu_affinity_core::node::{Driver, FarEnd, Gpu, NvidiaPeers};
use itertools::Itertools;

use crate::commands::bench::devices::{Bench, identify};
use crate::commands::bench::runtime::Api;

/// A physical GPU. If it has several partitions, the first that the runtime lists represents it.
#[derive(Debug, Clone)]
pub struct Card {
    /// Its number in the runtime's list.
    pub device: usize,
    /// Its PCI address, as the runtime gives it.
    pub address: String,
    pub name: String,
    /// `None` if the machine's files have no GPU at that address.
    pub gpu: Option<Gpu>,
    /// The chip's model. GPUs of the same model are expected to be peers, and to be equally fast.
    pub model: Option<String>,
    /// Its active NVLinks to NVSwitches, if NVML counted them.
    pub switch_links: Option<u32>,
}

/// The cards behind the devices that a runtime has `listed`.
pub fn of(bench: &Bench, api: Api, listed: &[String], nvml: Option<&NvidiaPeers>) -> Vec<Card> {
    let expected = bench.expected(api, &bench.usual_changes(api));
    let switch_links = |gpu: &Gpu| {
        // MIG turns a GPU's NVLinks off.
        let has_mig = bench.with_mig.iter().any(|&it| bench.node.gpu(it) == gpu);
        if has_mig {
            return None;
        }
        nvml?.links_to(gpu.pci.address, FarEnd::Switch)
    };
    let card = |(device, address): (usize, &String)| {
        let gpu = identify(&bench.node, listed, expected.as_deref(), device);
        Card {
            device,
            address: address.clone(),
            name: gpu.map_or(address.clone(), Gpu::to_string),
            gpu: gpu.cloned(),
            model: gpu.and_then(model),
            switch_links: gpu.and_then(switch_links),
        }
    };
    let function = |card: &Card| match &card.gpu {
        Some(gpu) => gpu.pci.address.to_string(),
        None => card.address.clone(),
    };
    let devices = listed.iter().enumerate().map(card);
    devices.unique_by(function).collect()
}

fn model(gpu: &Gpu) -> Option<String> {
    match &gpu.driver {
        Driver::Nvidia { model, .. } => model.clone(),
        Driver::Amd(kfd) => Some(format!("gfx {}", kfd.as_ref()?.gfx_target_version)),
        Driver::Intel(_) => None,
    }
}

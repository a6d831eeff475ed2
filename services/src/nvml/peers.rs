//! Asking NVML for the NVLinks, and for which GPUs may be peers.
//!
//! A sick driver can hang or crash whoever calls it, so only a forked child loads the library.

use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use gpu_affinity_core::node::{FarEnd, NvidiaPeers, PciAddress, PeersAnswer, PeersError};
use gpu_affinity_core::sys::Files;
use gpu_affinity_core::sys::child::{self, Child};
use itertools::Itertools;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError as Code;
use nvml_wrapper::{Device, Nvml};

use super::LIBRARY;

/// How many link numbers are tried: twice as many as Blackwell has. NVML rejects the numbers that a GPU does not have.
const LINKS: u32 = 36;

/// Asks this machine's NVML in a child, which is killed at the limit.
pub fn ask(files: &dyn Files, limit: Duration) -> PeersAnswer {
    let child = Child::fork(&[], || child::answer(&ask_in_this_process(files)));
    wait_for_answer(&mut child.map_err(failed)?, Instant::now() + limit)
        .unwrap_or_else(|| Err(failed(format!("there was no answer in {limit:?}"))))
}

/// `None` if the child is still at work at the deadline. The child's exit is not waited for, since
/// stopping the GPUs can take the driver as long as starting them.
pub(super) fn wait_for_answer(child: &mut Child, deadline: Instant) -> Option<PeersAnswer> {
    loop {
        let ended = child.wait(Duration::from_millis(10));
        if let Some(answer) = child.answers().pop() {
            return Some(answer);
        } else if let Ok(status) = ended {
            return Some(Err(failed(format!("it ended with {status}"))));
        } else if Instant::now() >= deadline {
            return None;
        }
    }
}

/// Only for a child, which ends afterwards. A GPU that cannot be asked is left out, and the other GPUs
/// are still reported.
pub(super) fn ask_in_this_process(files: &dyn Files) -> PeersAnswer {
    let started = Nvml::builder().lib_path(LIBRARY.as_ref()).init();
    // Shutting NVML down would stop the GPUs before the answer is given.
    let nvml = ManuallyDrop::new(started.map_err(why_not_started)?);
    let count = nvml.device_count().map_err(failed)?;
    let gpus: Vec<(PciAddress, Device)> = (0..count)
        .flat_map(|index| nvml.device_by_index(index))
        .filter_map(|gpu| Some((gpu.pci_info().ok()?.bus_id.parse().ok()?, gpu)))
        .collect();
    let links = gpus
        .iter()
        .filter_map(|(address, gpu)| Some((*address, active_links(files, gpu)?)));
    let access = gpus.iter().tuple_combinations().filter_map(|(a, b)| {
        let either_way = may_access(&a.1, &b.1)? || may_access(&b.1, &a.1)?;
        Some((a.0, b.0, either_way))
    });
    Ok(NvidiaPeers {
        links: links.collect(),
        access: Some(access.collect()),
    })
}

pub(super) fn failed(why: impl ToString) -> PeersError {
    PeersError::Failed(why.to_string())
}

/// A library that is damaged, or does not match the driver, is still installed. Both happen in the
/// middle of an upgrade. Only the text of the loader's error tells them from a missing library.
fn why_not_started(code: Code) -> PeersError {
    let missing = format!("{LIBRARY}: cannot open shared object file: No such file");
    match code {
        Code::LibloadingError(error) if error.to_string().starts_with(&missing) => {
            PeersError::NoLibrary
        }
        other => failed(other),
    }
}

fn active_links(files: &dyn Files, gpu: &Device) -> Option<Vec<FarEnd>> {
    // A far end that is not on this machine's PCI bus is an NVSwitch out of sight, as in a guest.
    let is_device = |it: &PciAddress| files.link(&it.sysfs()).is_ok() && !it.is_nvswitch(files);
    let mut ends = Vec::new();
    for link in (0..LINKS).map(|number| gpu.link_wrapper_for(number)) {
        match link.is_active() {
            Ok(true) => {}
            Ok(false) | Err(Code::NotSupported | Code::InvalidArg) => continue,
            Err(_) => return None,
        }
        let address = match link.remote_pci_info() {
            Err(Code::NotSupported) => None,
            other => other.ok()?.bus_id.parse().ok().filter(is_device),
        };
        ends.push(address.map_or(FarEnd::Switch, FarEnd::Device));
    }
    Some(ends)
}

/// NCCL's test: the driver allows both reads and writes. A card's model does not tell, since
/// on the same card some drivers have allowed access and others deny it.
fn may_access(from: &Device, to: &Device) -> Option<bool> {
    let allows = |kind| match from.p2p_status(to, kind) {
        Ok(P2pStatus::Ok) => Some(true),
        Ok(P2pStatus::Unknown) | Err(_) => None,
        Ok(_) => Some(false),
    };
    Some(allows(P2pCapabilitiesIndex::Read)? && allows(P2pCapabilitiesIndex::Write)?)
}

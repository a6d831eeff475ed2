//! Whether NICs can reach GPU memory. Without that, traffic is copied through the host: slower,
//! but correct.

use super::finding::{NodeRepair, some_of};
use super::{Evidence, Family, HealthFinding, PeerMemory, remedy};
use crate::config::HealthCheck;

pub(super) fn findings(evidence: &Evidence) -> Vec<HealthFinding> {
    let findings = peer_memory(evidence).into_iter();
    findings.chain(translated_nics(evidence)).collect()
}

fn peer_memory(evidence: &Evidence) -> Option<HealthFinding> {
    let consequence = match evidence.peer_memory? {
        PeerMemory::Module => return None,
        PeerMemory::DmaBuf => "GPUDirect RDMA serves only libraries that use DMA-BUF, as NCCL does",
        PeerMemory::Missing => {
            "DMA-BUF needs NVIDIA's open driver and Linux 5.12 or a backport, \
             so GPUDirect RDMA is probably unavailable"
        }
    };
    let gpus = (evidence.gpus.iter()).filter(|gpu| gpu.family == Family::Nvidia);
    Some(HealthFinding::new(
        HealthCheck::GpudirectRdma,
        gpus.map(|gpu| gpu.pci.address),
        format!("nvidia_peermem is not loaded. {consequence}."),
        NodeRepair::new(
            "load nvidia_peermem",
            "Load the module, which needs NVIDIA's OFED, now and at each boot. As root:\n    \
             modprobe nvidia_peermem && echo nvidia_peermem > /etc/modules-load.d/nvidia-peermem.conf",
        ),
    ))
}

/// AMD's IOMMU can give GPUs pass-through unasked while it translates for the NICs beside them.
/// Where a GPU is translated too, `iommu::findings` has already reported it.
fn translated_nics(evidence: &Evidence) -> Option<HealthFinding> {
    let gpus = &evidence.gpus;
    if !evidence.platform.is_bare_x86() || gpus.iter().any(|gpu| gpu.mode.translates()) {
        return None;
    }
    let nics = evidence.nics.iter().filter(|nic| nic.mode.translates());
    // Without a translated NIC there is no finding.
    nics.clone().next()?;
    let message = format!(
        "The IOMMU translates DMA for {}, though not for the GPUs, so GPUDirect RDMA can fail.",
        some_of(nics.clone().map(|nic| &nic.name)),
    );
    let devices = nics.map(|nic| nic.pci.address);
    let remedy = remedy::passthrough(evidence);
    Some(HealthFinding::new(
        HealthCheck::GpudirectRdma,
        devices,
        message,
        remedy,
    ))
}

//! What this boot's kernel log says of the IOMMU.

use super::finding::{NodeRepair, some_of};
use super::{Evidence, HealthFinding, remedy};
use crate::config::HealthCheck;
use crate::node::{KernelLog, Requester};

pub(super) fn findings(evidence: &Evidence) -> Vec<HealthFinding> {
    match &evidence.kernel_log {
        None => Vec::new(),
        Some(Ok(log)) => {
            let findings = [faults(evidence, log), stalls(evidence, log)];
            findings.into_iter().flatten().collect()
        }
        Some(Err(why)) => vec![HealthFinding::new(
            HealthCheck::KernelLogUnknown,
            [],
            format!("Whether the IOMMU has logged faults is unknown: {why}."),
            NodeRepair::new(
                "run gpu-affinity check as root",
                "Run gpu-affinity check on the node as root.",
            ),
        )],
    }
}

fn faults(evidence: &Evidence, log: &KernelLog) -> Option<HealthFinding> {
    let named = evidence.gpus.iter().filter_map(|gpu| {
        let fault = log.faults.get(&Requester::Exact(gpu.pci.address))?;
        Some((gpu, fault))
    });
    let (first, fault) = named.clone().next()?;
    let counts =
        (named.clone()).map(|(gpu, fault)| format!("{} ({})", gpu.pci.address, fault.count));
    let message = format!(
        "Since boot, the kernel has logged IOMMU faults for GPUs {}, such as \"{}\".",
        some_of(counts),
        fault.latest,
    );
    let remedy = if named.clone().any(|(gpu, _)| gpu.mode.translates()) {
        remedy::passthrough(evidence)
    } else {
        NodeRepair::new(
            "check the GPU, then reboot",
            format!(
                "Translation is not the cause, so suspect the GPU, its driver or the firmware. \
                 A reboot clears the log. Read it first:\n    dmesg -T | grep -e AMD-Vi -e DMAR -e {}",
                first.pci.address
            ),
        )
    };
    let devices = named.map(|(gpu, _)| gpu.pci.address);
    Some(HealthFinding::new(
        HealthCheck::IommuFaults,
        devices,
        message,
        remedy,
    ))
}

fn stalls(evidence: &Evidence, log: &KernelLog) -> Option<HealthFinding> {
    let count = log.stalls;
    if count == 0 {
        return None;
    }
    let message = format!(
        "Since boot, the kernel has logged \"AMD-Vi: Completion-Wait loop timed out\" ({count}): \
         the IOMMU stopped answering. The message names no device."
    );
    let remedy = if evidence.gpus.iter().any(|gpu| gpu.mode.translates()) {
        remedy::passthrough(evidence)
    } else {
        NodeRepair::new("reboot", "Reboot. If it comes back, update the firmware.")
    };
    Some(HealthFinding::new(
        HealthCheck::IommuStalls,
        [],
        message,
        remedy,
    ))
}

//! The decision table: what translation means for this node's GPUs.

use std::collections::{BTreeMap, BTreeSet};

use super::finding::{NodeRepair, some_of};
use super::pairs::{self, Route};
use super::{Card, Evidence, Family, HealthFinding, IommuMode, Platform, remedy};
use crate::config::{HealthCheck, Level, PrologSettings};

pub(super) fn findings(evidence: &Evidence) -> Vec<HealthFinding> {
    if matches!(evidence.platform, Platform::Guest | Platform::NotX86) {
        return Vec::new();
    }
    let judge = |gpus: Vec<&Card>| {
        if gpus.iter().any(|gpu| gpu.mode.translates()) {
            translated(evidence, &gpus)
        } else {
            unreadable(&gpus)
        }
    };
    families(evidence).into_values().filter_map(judge).collect()
}

/// Whether NVML's answer could change the verdict. If not, the driver is left alone.
pub fn needs_nvml(evidence: &Evidence, settings: &PrologSettings) -> bool {
    let gpus = families(evidence).remove(&Family::Nvidia);
    let checks = [HealthCheck::IommuPeers, joined_check(evidence)];
    evidence.platform.is_bare_x86()
        && !evidence.nvswitch
        && gpus.is_some_and(|gpus| gpus.len() > 1 && gpus.iter().any(|gpu| gpu.mode.translates()))
        && checks.iter().any(|&it| settings.level(it) != Level::Off)
}

fn families(evidence: &Evidence) -> BTreeMap<Family, Vec<&Card>> {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for gpu in &evidence.gpus {
        families.entry(gpu.family).or_default().push(gpu);
    }
    families
}

/// Judges a family of GPUs of which at least one is translated. The first case that matches decides.
fn translated(evidence: &Evidence, gpus: &[&Card]) -> Option<HealthFinding> {
    let family = gpus[0].family;
    let finding = |check, why: &str| {
        let message = format!("The IOMMU translates DMA for {}. {why}", modes(gpus));
        let devices = gpus.iter().map(|gpu| gpu.pci.address);
        let remedy = match check {
            HealthCheck::IommuUnknown => remedy::if_confirmed(evidence),
            HealthCheck::IommuRadeon => remedy::if_jobs_hang(evidence),
            _ => remedy::passthrough(evidence),
        };
        Some(HealthFinding::new(check, devices, message, remedy))
    };
    let is_amd = |gpu: &&Card| !matches!(gpu.family, Family::Nvidia | Family::Intel);
    if family == Family::HiddenAmd && evidence.gpus.iter().filter(is_amd).count() > 1 {
        let why = "KFD does not show them to this process, so their links are unknown.";
        return finding(HealthCheck::IommuUnknown, why);
    }
    let without_peers = |why: &str| {
        if evidence.nics.is_empty() {
            return None;
        }
        let nics = some_of(evidence.nics.iter().map(|nic| &nic.name));
        let why = format!("{why}, but GPUDirect RDMA with {nics} can fail.");
        finding(HealthCheck::IommuNic, &why)
    };
    if gpus.len() == 1 {
        return without_peers("It has no peer GPU");
    }
    if evidence.platform == Platform::Unknown {
        let why = "/proc/cpuinfo cannot be read, so this may be a virtual machine.";
        return finding(HealthCheck::IommuUnknown, why);
    }
    if family == Family::Radeon {
        let why = "AMD both advises translation for Radeon peers and blames it for hangs.";
        return finding(HealthCheck::IommuRadeon, why);
    }
    let pairs = pairs::of(evidence, gpus);
    let taking = |route| pairs.iter().filter(move |pair| pair.route == route);
    if let Some(pair) = taking(Route::Pcie).next() {
        let why = format!(
            "Peer traffic over PCIe can then hang or corrupt data in silence. \
             Pairs not known to be joined by NVLink, NVSwitch or xGMI: {} of {}, such as {pair}.{}",
            taking(Route::Pcie).count(),
            pairs.len(),
            what_the_driver_said(evidence, family),
        );
        return finding(HealthCheck::IommuPeers, &why);
    }
    if let Some(pair) = taking(Route::Unknown).next() {
        let why = match &evidence.nvidia_peers {
            Some(Err(error)) => format!("Whether they are peers over PCIe is unknown. {error}."),
            _ => format!("Whether {pair} are peers over PCIe is unknown: NVML does not say."),
        };
        return finding(HealthCheck::IommuUnknown, &why);
    }
    if taking(Route::Joined).next().is_none() {
        return without_peers("The driver lets no translated GPU be a peer");
    }
    let link = match family {
        Family::Nvidia if evidence.nvswitch => "NVSwitch",
        Family::Nvidia => "NVLink",
        _ => "xGMI",
    };
    let consequence = match (joined_check(evidence), family) {
        (HealthCheck::IommuAmdHost, _) => {
            "but multi-GPU jobs have been reported to deadlock on AMD CPUs in this mode"
        }
        (_, Family::Instinct) => {
            "but AMD advises pass-through for Instinct GPUs on any CPU, and RCCL warns of hangs without it"
        }
        _ => "so only GPUDirect RDMA is at risk",
    };
    let why = format!("{link} joins every pair of peers, {consequence}.");
    finding(joined_check(evidence), &why)
}

/// The check that applies where NVLink, NVSwitch or xGMI joins all peers.
fn joined_check(evidence: &Evidence) -> HealthCheck {
    match evidence.platform {
        Platform::Amd => HealthCheck::IommuAmdHost,
        _ => HealthCheck::IommuNic,
    }
}

/// Says whether the pairs are known to be peers over PCIe, or only taken to be.
fn what_the_driver_said(evidence: &Evidence, family: Family) -> String {
    const ASSUMED: &str = "so they are taken to have peer access";
    match (family, &evidence.nvidia_peers) {
        (Family::Nvidia, Some(Ok(peers))) if peers.access.is_some() => {
            " The driver gives them peer access.".into()
        }
        (Family::Nvidia, Some(Ok(_))) => format!(" NVML was asked only for NVLinks, {ASSUMED}."),
        (Family::Nvidia, Some(Err(error))) => format!(" {error}, {ASSUMED} and no NVLink bridge."),
        (Family::Nvidia, None) => format!(" NVML was not asked, {ASSUMED} and no NVLink bridge."),
        (Family::Intel, _) => " Xe Link is not looked for.".into(),
        _ => String::new(),
    }
}

/// Names the translated GPUs: `0000:07:00.0, 0000:0f:00.0 (iommu_group/type is DMA-FQ)`.
fn modes(gpus: &[&Card]) -> String {
    let mut addresses = Vec::new();
    let mut kinds = BTreeSet::new();
    for gpu in gpus {
        if let IommuMode::Translated(kind) = gpu.mode {
            addresses.push(gpu.pci.address);
            kinds.insert(kind);
        }
    }
    let (addresses, kinds) = (some_of(addresses), some_of(kinds));
    format!("{addresses} (iommu_group/type is {kinds})")
}

fn unreadable(gpus: &[&Card]) -> Option<HealthFinding> {
    let unknown = (gpus.iter()).filter(|gpu| matches!(gpu.mode, IommuMode::Unknown(_)));
    let first = unknown.clone().next()?;
    let devices = unknown.map(|gpu| gpu.pci.address);
    let message = format!(
        "The IOMMU mode of {} is {}.",
        some_of(devices.clone()),
        first.mode
    );
    let remedy = NodeRepair::new(
        "read the mode by hand",
        format!(
            "Read the mode by hand; identity and Passthrough are safe:\n    \
             cat /{}/iommu_group/type; dmesg | grep -i 'default domain type'",
            first.pci.address.sysfs()
        ),
    );
    Some(HealthFinding::new(
        HealthCheck::IommuUnknown,
        devices,
        message,
        remedy,
    ))
}

//! The checks, their levels, and what they find.

use std::fmt::{self, Display};

use serde::Deserialize;

use crate::node::PciAddress;

/// How much a finding counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Dropped.
    Off,
    /// Shown by `gpu-affinity check` only.
    Note,
    /// Logged by the prolog.
    Warn,
    /// Drains the node.
    Refuse,
}

impl Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Note => "note",
            Self::Warn => "warn",
            Self::Refuse => "refuse",
        })
    }
}

/// A condition that is looked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// Translated GPUs reach each other over PCIe.
    IommuPeers,
    /// Translated GPUs, all joined by their own links, on an AMD CPU.
    IommuAmdHost,
    /// Several translated Radeons.
    IommuRadeon,
    /// Translation touches only the traffic between GPUs and NICs.
    IommuNic,
    /// The evidence for the checks above could not be had.
    IommuUnknown,
    /// A switch port between two peers sends their traffic to the CPU.
    AcsRedirect,
    /// Such a port could not be read.
    AcsUnknown,
    /// Such a port's capability list makes no sense.
    AcsCorrupt,
    /// The IOMMU has stopped a GPU's DMA since boot.
    IommuFaults,
    /// The IOMMU has failed to complete a command since boot.
    IommuStalls,
    /// The kernel log could not be read.
    KernelLogUnknown,
    /// A NIC may be unable to reach GPU memory.
    GpudirectRdma,
}

impl Check {
    /// Its name, its built-in level, and its drain reason. `sinfo -R` shows a reason's first 20
    /// characters, so each starts with what is wrong.
    fn row(self) -> (&'static str, Level, &'static str) {
        use Level::{Note, Refuse, Warn};
        const TRANSLATES: &str = "IOMMU translates GPU DMA";
        match self {
            Self::IommuPeers => ("iommu-peers", Refuse, TRANSLATES),
            Self::IommuAmdHost => ("iommu-amd-host", Refuse, TRANSLATES),
            Self::IommuRadeon => ("iommu-radeon", Warn, TRANSLATES),
            Self::IommuNic => ("iommu-nic", Warn, TRANSLATES),
            Self::IommuUnknown => ("iommu-unknown", Warn, "IOMMU risk unknown"),
            Self::AcsRedirect => ("acs-redirect", Warn, "ACS redirects GPU peer traffic"),
            Self::AcsUnknown => ("acs-unknown", Note, "ACS state unknown"),
            Self::AcsCorrupt => ("acs-corrupt", Warn, "PCIe switch port reads wrong"),
            Self::IommuFaults => ("iommu-faults", Warn, "IOMMU faults name a GPU"),
            Self::IommuStalls => ("iommu-stalls", Note, "IOMMU commands time out"),
            Self::KernelLogUnknown => ("kernel-log-unknown", Note, "Kernel log unreadable"),
            Self::GpudirectRdma => ("gpudirect-rdma", Note, "GPUDirect RDMA not ready"),
        }
    }

    pub(crate) fn level(self) -> Level {
        self.row().1
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().0)
    }
}

/// What one check found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    /// The check.
    pub check: Check,
    /// Its level at this site.
    pub level: Level,
    /// The devices concerned, in PCI order.
    pub devices: Vec<PciAddress>,
    /// The evidence and why it matters, on one line.
    pub message: String,
    /// What to do. Each command is an indented line of its own.
    pub remedy: String,
    cure: String,
}

/// What to do about a finding.
pub(super) struct Remedy {
    /// A few words, for the drain reason.
    pub brief: String,
    pub full: String,
}

impl Remedy {
    pub fn new(brief: impl Into<String>, full: impl Into<String>) -> Self {
        Self {
            brief: brief.into(),
            full: full.into(),
        }
    }
}

impl Finding {
    pub(super) fn new(
        check: Check,
        devices: impl IntoIterator<Item = PciAddress>,
        message: String,
        remedy: Remedy,
    ) -> Self {
        let mut devices: Vec<PciAddress> = devices.into_iter().collect();
        devices.sort_unstable();
        devices.dedup();
        Self {
            check,
            level: check.level(),
            devices,
            message,
            remedy: remedy.full,
            cure: remedy.brief,
        }
    }
}

/// What all the checks found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    /// The gravest first.
    pub findings: Vec<Finding>,
}

impl Report {
    /// `pass`, `warn` or `refuse`. Notes do not count.
    pub fn verdict(&self) -> &'static str {
        match self.findings.first().map(|finding| finding.level) {
            Some(Level::Refuse) => "refuse",
            Some(Level::Warn) => "warn",
            _ => "pass",
        }
    }

    /// If the node is refused, the line to drain it with.
    pub fn refusal(&self) -> Option<String> {
        let gravest = self.findings.first();
        let Finding { check, cure, .. } = gravest.filter(|it| it.level == Level::Refuse)?;
        Some(format!("{}: {cure} (gpu-affinity {check})", check.row().2))
    }
}

/// Names the first few of a list, so that a message stays one readable line.
pub(super) fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<String> = (items.by_ref().take(SHOWN))
        .map(|item| item.to_string())
        .collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

//! The `[prolog]` table: the health checks, and the level that a site gives to each.

use std::collections::BTreeMap;

use serde::Deserialize;

/// The `[prolog]` table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PrologSettings {
    /// What a finding at the level `refuse` does.
    pub action: Action,
    /// The levels that differ from the built-in ones.
    pub levels: BTreeMap<HealthCheck, Level>,
}

/// The value of `action`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Drains the node and fails the job.
    #[default]
    Refuse,
    /// Only warns.
    Report,
}

impl PrologSettings {
    /// A check's level at this site, before `action` is applied.
    pub fn level(&self, check: HealthCheck) -> Level {
        self.levels.get(&check).copied().unwrap_or(check.level())
    }
}

/// How serious a finding is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// Not reported.
    Off,
    /// Shown by `gpu-affinity check` only.
    Note,
    /// Logged by the prolog.
    Warn,
    /// Drains the node.
    Refuse,
}

/// A problem that the prolog looks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum HealthCheck {
    /// The IOMMU translates the DMA of GPUs that reach each other over PCIe.
    IommuPeers,
    /// The IOMMU of an AMD CPU translates the DMA of GPUs that are all joined by their own links.
    IommuAmdHost,
    /// The IOMMU translates the DMA of several Radeon GPUs.
    IommuRadeon,
    /// Translation does not touch the traffic between GPUs, but may still do harm.
    IommuNic,
    /// The facts that the IOMMU checks above need could not be read.
    IommuUnknown,
    /// A switch port between two peers sends their traffic to the CPU.
    AcsRedirect,
    /// A switch port between two peers could not be read.
    AcsUnknown,
    /// A switch port between two peers has a corrupt capability list.
    AcsCorrupt,
    /// The ports or IOMMU groups of a Data Direct machine are not as it needs them.
    DataDirect,
    /// The IOMMU has stopped a GPU's DMA since boot.
    IommuFaults,
    /// The IOMMU has failed to complete a command since boot.
    IommuStalls,
    /// The kernel log could not be read.
    KernelLogUnknown,
    /// A NIC may be unable to reach GPU memory.
    GpudirectRdma,
    /// The network port that is nearest to a GPU is down.
    NicDown,
    /// A PCIe link above a GPU or a rail has fewer lanes than both its ends have.
    PcieWidth,
    /// Automatic NUMA balancing is on, against the advice of the GPUs' vendor.
    NumaBalancing,
}

impl HealthCheck {
    /// The check's built-in level and its drain reason. `sinfo -R` shows only the first 20 characters of a
    /// reason, so each reason starts with what is wrong.
    fn level_and_reason(self) -> (Level, &'static str) {
        use Level::{Note, Refuse, Warn};
        const TRANSLATES: &str = "IOMMU translates GPU DMA";
        match self {
            Self::IommuPeers => (Refuse, TRANSLATES),
            Self::IommuAmdHost => (Refuse, TRANSLATES),
            Self::IommuRadeon => (Warn, TRANSLATES),
            Self::IommuNic => (Warn, TRANSLATES),
            Self::IommuUnknown => (Warn, "IOMMU risk unknown"),
            Self::AcsRedirect => (Warn, "ACS redirects GPU peer traffic"),
            Self::AcsUnknown => (Note, "ACS state unknown"),
            Self::AcsCorrupt => (Warn, "PCIe switch port reads wrong"),
            Self::DataDirect => (Warn, "Data Direct is set up wrongly"),
            Self::IommuFaults => (Warn, "IOMMU faults name a GPU"),
            Self::IommuStalls => (Note, "IOMMU commands time out"),
            Self::KernelLogUnknown => (Note, "Kernel log unreadable"),
            Self::GpudirectRdma => (Note, "GPUDirect RDMA not ready"),
            Self::NicDown => (Warn, "A GPU's network port is down"),
            Self::PcieWidth => (Warn, "PCIe link is too narrow"),
            Self::NumaBalancing => (Note, "NUMA balancing is on"),
        }
    }

    pub(crate) fn drain_reason(self) -> &'static str {
        self.level_and_reason().1
    }

    pub(crate) fn level(self) -> Level {
        self.level_and_reason().0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Site;

    #[test]
    fn a_level_replaces_only_its_own_check() {
        let site = Site::parse("[prolog.levels]\nacs-redirect = \"refuse\"\n").unwrap();
        assert_eq!(site.prolog.level(HealthCheck::AcsRedirect), Level::Refuse);
        assert_eq!(site.prolog.level(HealthCheck::IommuFaults), Level::Warn);
        assert_eq!(site.prolog.action, Action::Refuse);
    }

    #[test]
    fn every_check_is_set_by_the_name_that_it_prints_and_the_manual_gives() {
        let set = |name: &str| Site::parse(&format!("prolog.levels.{name} = 'off'"));
        let error = set("x").unwrap_err();
        let names: Vec<&str> = error.split('`').skip(3).step_by(2).collect();
        assert!(names.contains(&"iommu-peers"), "{error}");
        for name in names {
            let (check, _) = set(name).unwrap().prolog.levels.pop_first().unwrap();
            assert_eq!(check.to_string(), name);
            let manual = include_str!("../../docs/prolog.md");
            assert!(manual.contains(&format!("| `{name}` |")), "{name}");
        }
    }

    #[test]
    fn a_misspelt_word_names_its_line_and_the_valid_words() {
        for (text, valid) in [
            ("[prolog]\naction = \"repotr\"\n", "report"),
            ("[prolog.levels]\niommu-peer = \"warn\"\n", "iommu-peers"),
            ("[prolog.levels]\niommu-peers = \"fail\"\n", "refuse"),
        ] {
            let error = Site::parse(text).unwrap_err();
            assert!(error.starts_with("line 2: "), "{error}");
            assert!(error.contains(valid), "{error}");
        }
    }
}

//! Whether a node shows the conditions under which GPUs deadlock: evidence in, findings out.
//!
//! [`gather`] reads the evidence, and [`judge`] is a pure function of it. The checks' names and levels are
//! listed in [`HealthCheck`](crate::config::HealthCheck). A check that needs new evidence also needs a new
//! version of the rules, in `gather.rs`.
#![forbid(unsafe_code)]

mod acs;
mod data_direct;
mod evidence;
mod faults;
mod finding;
mod gather;
mod gather_data_direct;
mod gpudirect;
mod iommu;
mod pairs;
mod platform;
mod remedy;
mod speed;

pub use evidence::{
    Adapter, Card, DownPort, Evidence, Family, Function, IommuMode, PciRole, PcieLink, PeerMemory,
};
pub use finding::{HealthFinding, HealthReport};
pub use gather::{Rules, gather};
pub use iommu::needs_nvml;
pub use platform::{Distribution, Platform, asks_passthrough};

use crate::config::{Action, Level, PrologSettings};

/// Runs every check, and gives each finding the site's level for it.
pub fn judge(evidence: &Evidence, settings: &PrologSettings) -> HealthReport {
    let mut findings = iommu::findings(evidence);
    findings.extend(acs::findings(evidence));
    findings.extend(data_direct::findings(evidence));
    findings.extend(faults::findings(evidence));
    findings.extend(gpudirect::findings(evidence));
    findings.extend(speed::findings(evidence));
    for finding in &mut findings {
        finding.level = settings.level(finding.check).min(finding.highest_level);
        if finding.level == Level::Refuse && settings.action == Action::Report {
            finding.level = Level::Warn;
            finding.message += " Without action = \"report\", this would refuse the node.";
        }
    }
    findings.retain(|finding| finding.level != Level::Off);
    findings.sort_by_key(|finding| (std::cmp::Reverse(finding.level), finding.check));
    HealthReport { findings }
}

//! Whether a node shows the conditions under which GPUs deadlock: evidence in, findings out.
//!
//! Nothing here reads the machine. The prolog and `gpu-affinity check` both call [`judge`].
#![forbid(unsafe_code)]

mod acs;
mod capability;
mod evidence;
mod faults;
mod finding;
mod gpudirect;
mod iommu;
mod kernel_log;
mod nvlink;
mod platform;
mod remedy;
mod settings;

pub use acs::peer_ports;
pub use capability::Acs;
pub use evidence::{Adapter, Card, Evidence, Family, IommuMode, PeerMemory};
pub use finding::{Check, Finding, Level, Report};
pub use iommu::needs_nvlinks;
pub use kernel_log::{Fault, KernelLog, Requester};
pub use nvlink::{FarEnd, NvLinks, NvmlError};
pub use platform::{Distribution, Platform, asks_passthrough};
pub use settings::{Action, PrologSettings};

/// Runs every check, and gives each finding the site's level for it.
pub fn judge(evidence: &Evidence, settings: &PrologSettings) -> Report {
    let mut findings = iommu::findings(evidence);
    findings.extend(acs::findings(evidence));
    findings.extend(faults::findings(evidence));
    findings.extend(gpudirect::findings(evidence));
    for finding in &mut findings {
        finding.level = settings.level(finding.check);
        if finding.level == Level::Refuse && settings.action == Action::Report {
            finding.level = Level::Warn;
            finding.message += " Without action = \"report\", this would refuse the node.";
        }
    }
    findings.retain(|finding| finding.level != Level::Off);
    findings.sort_by_key(|finding| (std::cmp::Reverse(finding.level), finding.check));
    Report { findings }
}

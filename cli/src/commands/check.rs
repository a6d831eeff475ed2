//! `gpu-affinity check`: the prolog's verdict, with no side effects.

use gpu_affinity_core::config::Site;
use gpu_affinity_core::health::{
    self, Evidence, HealthFinding, HealthReport, IommuMode, PciRole, PeerMemory,
};
use gpu_affinity_core::place::report::table;
use itertools::Itertools;
use serde_json::json;

use crate::input::source::Source;
use crate::outcome::{self, Failure};

#[derive(Debug, clap::Args)]
pub struct CheckArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl CheckArgs {
    pub fn run(&self, source: &Source) -> Result<(), Failure> {
        let site = source.prolog_site()?;
        let mut evidence = evidence_in_files(source, &site)?;
        if health::needs_nvml(&evidence, &site.prolog) {
            evidence.nvidia_peers = source.nvidia_peers()?;
        }
        let report = health::judge(&evidence, &site.prolog);
        let text = if self.json {
            as_json(&report)
        } else {
            as_text(&evidence, &report)
        };
        outcome::print(&text)?;
        if report.refusal().is_some() {
            return Err(Failure::refused(""));
        }
        Ok(())
    }
}

/// Gathers all the evidence for the verdict on a machine, except NVML's answer.
pub fn evidence_in_files(source: &Source, site: &Site) -> Result<Evidence, Failure> {
    let evidence = health::gather(source.files()?, site, source.rules());
    source.warn_of_timeout();
    evidence.map_err(|error| source.bad(error))
}

/// The JSON is one line, so that the answers of many nodes can be collected and told apart.
fn as_json(report: &HealthReport) -> String {
    let finding = |finding: &HealthFinding| {
        let devices: Vec<String> = finding.devices.iter().map(ToString::to_string).collect();
        json!({
            "check": finding.check.to_string(),
            "verdict": finding.level.to_string(),
            "devices": devices,
            "message": finding.message,
            "remedy": finding.remedy,
        })
    };
    let findings: Vec<_> = report.findings.iter().map(finding).collect();
    let document = json!({"format": 1, "verdict": report.verdict(), "findings": findings});
    format!("{document}\n")
}

fn as_text(evidence: &Evidence, report: &HealthReport) -> String {
    let mut rows = examined(evidence);
    rows.push(("verdict", report.verdict().into()));
    let mut text = table(
        "",
        rows.into_iter().map(|(name, value)| [name.into(), value]),
    );
    for it in &report.findings {
        text += &format!(
            "\n{}: {}: {}\n{}\n",
            it.level, it.check, it.message, it.remedy
        );
    }
    text
}

/// The table rows that say what was examined, so that a passing verdict shows its evidence.
fn examined(evidence: &Evidence) -> Vec<(&'static str, String)> {
    let mut rows = vec![("platform", evidence.platform.to_string())];
    if evidence.gpus.is_empty() {
        rows.push(("GPUs", "none on a host driver".into()));
        return rows;
    }
    rows.push(("GPUs", tally(evidence.gpus.iter().map(|gpu| &gpu.mode))));
    rows.push((
        "RDMA NICs",
        tally(evidence.nics.iter().map(|nic| &nic.mode)),
    ));
    if let Some(Ok(peers)) = &evidence.nvidia_peers
        && let Some(pairs) = &peers.access
    {
        let with_access = pairs.iter().filter(|pair| pair.2).count();
        let text = format!(
            "NVIDIA pairs that have it: {with_access} of {}",
            pairs.len()
        );
        rows.push(("peer access", text));
    }
    if !evidence.data_direct.is_empty() {
        let functions = evidence.data_direct.iter();
        let count = functions.filter(|it| it.role == PciRole::Dma).count();
        rows.push(("Data Direct", format!("DMA functions: {count}")));
    }
    if evidence.platform.is_bare_x86() {
        let ports = evidence.acs.values();
        let redirect = ports.clone().filter(|acs| acs.redirects()).count();
        let unknown = ports.filter(|acs| !acs.is_known()).count();
        let all = evidence.acs.len();
        let text = format!(
            "switch ports between peers: {all}; redirecting: {redirect}; unknown: {unknown}"
        );
        rows.push(("ACS", text));
    }
    if let Some(log) = &evidence.kernel_log {
        let text = match log {
            Ok(log) => {
                let faults: usize = log.faults.values().map(|it| it.count).sum();
                format!("IOMMU faults, of any device: {faults}")
            }
            Err(_) => "unknown".into(),
        };
        rows.push(("kernel log", text));
    }
    if let Some(way) = evidence.peer_memory {
        let text = match way {
            PeerMemory::Module => "through a peer-memory module",
            PeerMemory::DmaBuf => "through DMA-BUF only",
            PeerMemory::Missing => "no way found",
        };
        rows.push(("GPUDirect RDMA", text.into()));
    }
    rows
}

/// Counts the devices in each IOMMU mode, as in `pass-through (identity): 7; translated (DMA): 1`.
fn tally<'a>(modes: impl Iterator<Item = &'a IommuMode>) -> String {
    let counted = modes.sorted().dedup_with_count();
    let text = counted
        .map(|(count, mode)| format!("{mode}: {count}"))
        .join("; ");
    if text.is_empty() { "none".into() } else { text }
}

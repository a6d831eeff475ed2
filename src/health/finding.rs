//! What the checks find.

use std::fmt::Display;

use crate::config::{HealthCheck, Level};
use crate::node::PciAddress;

/// What one check found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HealthFinding {
    /// The check.
    pub check: HealthCheck,
    /// Its level at this site.
    pub level: Level,
    /// The devices concerned, in PCI order.
    pub devices: Vec<PciAddress>,
    /// The evidence and why it matters, on one line.
    pub message: String,
    /// What to do. Each command is an indented line of its own.
    pub remedy: String,
    /// The remedy in a few words, for the drain reason.
    brief_remedy: String,
    /// The highest level that this finding can get, whatever level the site has set for its check.
    pub(super) highest_level: Level,
}

/// What to do about a finding.
pub(super) struct NodeRepair {
    /// A few words, for the drain reason.
    pub brief: String,
    pub full: String,
}

impl NodeRepair {
    pub fn new(brief: impl Into<String>, full: impl Into<String>) -> Self {
        Self {
            brief: brief.into(),
            full: full.into(),
        }
    }
}

impl HealthFinding {
    pub(super) fn new(
        check: HealthCheck,
        devices: impl IntoIterator<Item = PciAddress>,
        message: String,
        remedy: NodeRepair,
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
            brief_remedy: remedy.brief,
            highest_level: Level::Refuse,
        }
    }
}

/// What all the checks found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HealthReport {
    /// The gravest first.
    pub findings: Vec<HealthFinding>,
}

impl HealthReport {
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
        let HealthFinding {
            check,
            brief_remedy,
            ..
        } = gravest.filter(|it| it.level == Level::Refuse)?;
        Some(format!(
            "{}: {brief_remedy} (gpu-affinity {check})",
            check.drain_reason()
        ))
    }
}

/// Names the first few of a list.
pub(super) fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    crate::sys::some_of(items, 8)
}

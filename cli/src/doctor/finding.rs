//! What the doctor found, as text and as JSON.

use std::fmt::Display;

use clap::ValueEnum;
use serde::Serialize;

/// The name of a check, for `--ignore` and for scripts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Plugstack,
    Required,
    Release,
    Permissions,
    Toml,
    Prolog,
    Confinement,
    StrictShared,
    GresOrder,
    GresCores,
    Locality,
}

impl Check {
    pub fn is_cured_by_lines(self) -> bool {
        matches!(self, Self::GresOrder | Self::GresCores)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// The plugin does not work, or jobs or nodes are at risk.
    Fault,
    /// It works, and could do better.
    Advice,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: Check,
    pub level: Level,
    pub message: String,
    pub remedy: String,
}

impl Finding {
    pub fn fault(check: Check, message: impl Display, remedy: impl Display) -> Self {
        Self {
            check,
            level: Level::Fault,
            message: message.to_string(),
            remedy: remedy.to_string(),
        }
    }

    pub fn advice(check: Check, message: impl Display, remedy: impl Display) -> Self {
        Self {
            level: Level::Advice,
            ..Self::fault(check, message, remedy)
        }
    }
}

pub fn as_text(findings: &[Finding], lines: Option<&str>) -> String {
    let paragraphs = findings.iter().map(|finding| {
        let level = if finding.level == Level::Fault {
            "fault"
        } else {
            "advice"
        };
        let check = finding.check.to_possible_value().unwrap_or_default();
        format!(
            "{level}: {}: {}\n  {}\n",
            check.get_name(),
            finding.message,
            finding.remedy
        )
    });
    paragraphs
        .chain(lines.map(|lines| format!("\n{lines}")))
        .collect()
}

/// One line, so that a fleet's answers can be gathered.
pub fn as_json(findings: &[Finding], lines: Option<&str>) -> String {
    format!(
        "{}\n",
        serde_json::json!({"format": 1, "findings": findings, "lines": lines})
    )
}

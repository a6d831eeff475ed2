//! What the doctor found, as text and as JSON.

use std::fmt::Display;

use clap::ValueEnum;
use gpu_affinity_core::sys::printable;
use serde::Serialize;

/// The remedy of a finding that the offered lines cure.
pub const USE_LINES: &str = "use the lines below";

/// The name of a check, for `--ignore` and for scripts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum DoctorCheck {
    Plugstack,
    Required,
    Release,
    Watcher,
    Pyxis,
    Permissions,
    Toml,
    Log,
    Prolog,
    Syntax,
    Confinement,
    StrictShared,
    Sockets,
    GresConf,
    GresOrder,
    GresCores,
    Locality,
    Nic,
    Unjudged,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// The plugin does not work, or jobs or nodes are at risk.
    Fault,
    /// It works, and could do better.
    Advice,
}

/// One finding: what is wrong, how serious it is, and what to do about it.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub check: DoctorCheck,
    pub level: Level,
    pub message: String,
    pub remedy: String,
}

impl Diagnosis {
    pub fn fault(check: DoctorCheck, message: impl Display, remedy: impl Display) -> Self {
        Self {
            check,
            level: Level::Fault,
            message: printable(&message.to_string()),
            remedy: printable(&remedy.to_string()),
        }
    }

    pub fn advice(check: DoctorCheck, message: impl Display, remedy: impl Display) -> Self {
        Self {
            level: Level::Advice,
            ..Self::fault(check, message, remedy)
        }
    }

    /// Reports something that could not be checked, so that the admin does not take silence for a pass.
    pub fn unjudged(message: impl Display, remedy: impl Display) -> Self {
        Self::advice(DoctorCheck::Unjudged, message, remedy)
    }

    pub fn is_fault(&self) -> bool {
        self.level == Level::Fault
    }

    pub fn wants_lines(&self) -> bool {
        self.remedy == USE_LINES
    }
}

/// All that one run has to say.
pub struct DoctorReport {
    pub findings: Vec<Diagnosis>,
    /// Facts that need no action.
    pub notes: Vec<String>,
    /// The suggested configuration lines, for the findings whose remedy is [`USE_LINES`].
    pub lines: Option<String>,
}

impl DoctorReport {
    pub fn as_text(&self, with_notes: bool) -> String {
        let paragraph = |it: &Diagnosis| {
            format!(
                "{}: {}: {}\n  {}\n",
                it.level, it.check, it.message, it.remedy
            )
        };
        let mut text: String = self.findings.iter().map(paragraph).collect();
        if with_notes {
            for note in &self.notes {
                text += &format!("note: {note}\n");
            }
        }
        if let Some(lines) = &self.lines {
            text += &format!("\n{lines}");
        }
        text
    }

    /// The JSON is one line, so that the answers of many nodes can be collected.
    pub fn as_json(&self) -> String {
        let json = serde_json::json!({"format": 1, "findings": self.findings, "notes": self.notes, "lines": self.lines});
        format!("{json}\n")
    }
}

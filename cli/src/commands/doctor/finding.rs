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

    /// Something that could not be checked, so that silence never passes for a verdict.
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
    /// Facts that call for nothing.
    pub notes: Vec<String>,
    /// The lines that cure the findings which point to them.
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
        let paragraphs = self.findings.iter().map(paragraph);
        let notes = self.notes.iter().filter(|_| with_notes);
        paragraphs
            .chain(notes.map(|note| format!("note: {note}\n")))
            .chain(self.lines.iter().map(|lines| format!("\n{lines}")))
            .collect()
    }

    /// One line, so that a fleet's answers can be gathered.
    pub fn as_json(&self) -> String {
        let json = serde_json::json!({"format": 1, "findings": self.findings, "notes": self.notes, "lines": self.lines});
        format!("{json}\n")
    }
}

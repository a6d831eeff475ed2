//! One line of the report.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "lowercase")]
pub enum TrialResult {
    Confirmed,
    Contradicted,
    #[strum(to_string = "not tried")]
    NotTried,
}

/// One assumption. No text in it may name a host, a user or a serial number.
#[derive(Debug, Serialize)]
pub struct Line {
    pub assumption: &'static str,
    pub outcome: TrialResult,
    /// What was seen, or why nothing could be.
    pub detail: String,
}

/// Whether an assumption holds, and what was seen. The error says why it was not tried.
pub type Trial = Result<(bool, String), String>;

impl Line {
    pub fn new(assumption: &'static str, trial: Trial) -> Self {
        let (outcome, detail) = match trial {
            Ok((true, detail)) => (TrialResult::Confirmed, detail),
            Ok((false, detail)) => (TrialResult::Contradicted, detail),
            Err(why) => (TrialResult::NotTried, why),
        };
        Self {
            assumption,
            outcome,
            detail,
        }
    }
}

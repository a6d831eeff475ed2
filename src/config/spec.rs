//! The value of `--gpu-affinity`.

use std::fmt;
use std::str::FromStr;

use super::Mode;
use super::words::{self, Word};
use crate::sys::{limits, quoted};

/// The words that someone wrote. Of two that conflict, the later wins.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Spec(pub(super) Vec<Word>);

/// A SPEC that cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    /// A word is not known.
    #[error(
        "unknown word {word}; did you mean {nearest}? The words are: {}",
        words::names()
    )]
    Unknown {
        /// The word, quoted.
        word: String,
        /// The valid word that is spelt most like it.
        nearest: &'static str,
    },
    /// The SPEC is longer than the limit.
    #[error("{0} is longer than {max} bytes", max = limits::SPEC_BYTES)]
    TooLong(String),
}

impl FromStr for Spec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        if text.len() > limits::SPEC_BYTES {
            return Err(SpecError::TooLong(quoted(text)));
        }
        let text: String = text.split_whitespace().collect();
        let items = text.split(',').filter(|item| !item.is_empty());
        items.map(parse_word).collect::<Result<_, _>>().map(Self)
    }
}

/// Prints the words in their usual spelling.
impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::sys::list(self.0.iter().copied().map(words::name)))
    }
}

fn parse_word(item: &str) -> Result<Word, SpecError> {
    let lower = item.to_ascii_lowercase();
    words::find(&lower).ok_or_else(|| SpecError::Unknown {
        word: quoted(item),
        nearest: words::hint(&lower),
    })
}

impl Spec {
    /// The help text, if `help` is one of the words in `text`.
    pub fn help(text: &str) -> Option<String> {
        text.split(',')
            .any(|item| item.trim().eq_ignore_ascii_case("help"))
            .then(words::help)
    }

    /// The mode that it names, if any.
    pub fn mode(&self) -> Option<Mode> {
        self.0.iter().rev().find_map(|word| match word {
            Word::Mode(mode) => Some(*mode),
            _ => None,
        })
    }

    /// Gives a step's SPEC the mode of its job's SPEC, unless it names a mode itself. `job_spec` is the job's
    /// SPEC as text.
    pub fn with_mode_of(mut self, job_spec: Option<&String>) -> Self {
        let job_mode = job_spec.and_then(|text| text.parse::<Self>().ok()?.mode());
        if let (None, Some(mode)) = (self.mode(), job_mode) {
            self.0.insert(0, Word::Mode(mode));
        }
        self
    }

    /// These words, followed by the other's, which win.
    pub fn then(&self, other: &Self) -> Self {
        Self([self.0.as_slice(), &other.0].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use crate::config::Visible;

    #[test]
    fn order_case_spaces_and_empty_items_do_not_matter() {
        let settings = Settings::of(&" Visible = OWN,, STRICT ,".parse::<Spec>().unwrap());
        assert_eq!(
            (settings.mode, settings.visible),
            (Mode::Strict, Visible::Own)
        );
    }

    #[test]
    fn a_wrong_word_gets_the_nearest_and_the_list() {
        for (wrong, right) in [
            ("stirct", "strict"),
            ("socket", "within=socket"),
            ("mem=bnd", "mem=bind"),
        ] {
            let message = wrong.parse::<Spec>().unwrap_err().to_string();
            assert!(
                message.contains(&format!("\"{wrong}\"; did you mean {right}?")),
                "{message}"
            );
            assert!(message.contains("workers=off, verbose, recap, help"));
        }
    }
}

//! The value of `--gpu-affinity`: its words, and the policy that they add up to.

use std::fmt;
use std::str::FromStr;

use crate::limits::{self, quoted};

/// How hard to try, weakest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// Places nothing.
    Off,
    /// Changes nothing, and logs what `auto` would change.
    Report,
    /// Never cuts a task below its share, and never refuses.
    #[default]
    Auto,
    /// Never gives a task a far CPU.
    Strict,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Report => "report",
            Self::Auto => "auto",
            Self::Strict => "strict",
        })
    }
}

/// Which GPUs a task's variables show.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Visible {
    /// All the step's, in PCI order.
    #[default]
    All,
    /// Only the task's own.
    Own,
    /// What Slurm wrote.
    Keep,
}

/// Which of ROCm's stacked masks holds the list.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AmdMask {
    /// `ROCR_VISIBLE_DEVICES`.
    #[default]
    Rocr,
    /// `HIP_VISIBLE_DEVICES` and `CUDA_VISIBLE_DEVICES`.
    Hip,
}

/// The memory policy to set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mem {
    /// Near memory first, then any.
    #[default]
    Preferred,
    /// Near memory only.
    Bind,
    /// None.
    Off,
}

/// What counts as local.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Within {
    /// The GPU's NUMA node.
    #[default]
    Numa,
    /// The GPU's socket.
    Socket,
}

/// One word of a SPEC.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Word {
    Mode(Mode),
    Visible(Visible),
    Amd(AmdMask),
    Mem(Mem),
    Nic(bool),
    Within(Within),
    Trade(bool),
    Verbose,
}

const WORDS: [(&str, Word); 19] = [
    ("strict", Word::Mode(Mode::Strict)),
    ("auto", Word::Mode(Mode::Auto)),
    ("report", Word::Mode(Mode::Report)),
    ("off", Word::Mode(Mode::Off)),
    ("visible=all", Word::Visible(Visible::All)),
    ("visible=own", Word::Visible(Visible::Own)),
    ("visible=keep", Word::Visible(Visible::Keep)),
    ("amd=rocr", Word::Amd(AmdMask::Rocr)),
    ("amd=hip", Word::Amd(AmdMask::Hip)),
    ("mem=preferred", Word::Mem(Mem::Preferred)),
    ("mem=bind", Word::Mem(Mem::Bind)),
    ("mem=off", Word::Mem(Mem::Off)),
    ("nic=on", Word::Nic(true)),
    ("nic=off", Word::Nic(false)),
    ("within=numa", Word::Within(Within::Numa)),
    ("within=socket", Word::Within(Within::Socket)),
    ("trade=yes", Word::Trade(true)),
    ("trade=no", Word::Trade(false)),
    ("verbose", Word::Verbose),
];

/// The words that someone wrote. Of two that conflict, the later wins.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Spec(Vec<Word>);

/// A SPEC that cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    /// A word is not known.
    #[error("unknown word {word}; did you mean {nearest}? The words are: {}", WORDS.map(|(name, _)| name).join(", "))]
    Unknown {
        /// The word, quoted.
        word: String,
        /// The valid word that is spelt most like it.
        nearest: &'static str,
    },
    /// It is past the limit.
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
        text.split(',')
            .filter(|item| !item.is_empty())
            .map(parse_word)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl TryFrom<String> for Spec {
    type Error = SpecError;

    fn try_from(text: String) -> Result<Self, SpecError> {
        text.parse()
    }
}

fn parse_word(item: &str) -> Result<Word, SpecError> {
    let lower = item.to_ascii_lowercase();
    if let Some(&(_, word)) = WORDS.iter().find(|(name, _)| *name == lower) {
        return Ok(word);
    }
    // A bare `own` or `socket` is nearest to the word that it is the value of.
    let distance = |name: &&str| {
        let value = name.rsplit('=').next().unwrap_or(name);
        edit_distance(&lower, name).min(edit_distance(&lower, value) + 1)
    };
    let nearest = WORDS
        .iter()
        .map(|(name, _)| *name)
        .min_by_key(distance)
        .unwrap_or("auto");
    Err(SpecError::Unknown {
        word: quoted(item),
        nearest,
    })
}

fn edit_distance(from: &str, to: &str) -> usize {
    let mut row: Vec<usize> = (0..=to.len()).collect();
    for a in from.bytes() {
        let mut diagonal = row[0];
        row[0] += 1;
        for (column, b) in to.bytes().enumerate() {
            let best = (diagonal + usize::from(a != b))
                .min(row[column] + 1)
                .min(row[column + 1] + 1);
            diagonal = std::mem::replace(&mut row[column + 1], best);
        }
    }
    row[to.len()]
}

impl Spec {
    /// The mode that it names, if any.
    pub fn mode(&self) -> Option<Mode> {
        self.0.iter().rev().find_map(|word| match word {
            Word::Mode(mode) => Some(*mode),
            _ => None,
        })
    }

    /// The policy that results when these words are laid over `base`.
    pub fn over(&self, base: Policy) -> Policy {
        self.0.iter().fold(base, |policy, word| match *word {
            Word::Mode(mode) => Policy { mode, ..policy },
            Word::Visible(visible) => Policy { visible, ..policy },
            Word::Amd(amd) => Policy { amd, ..policy },
            Word::Mem(mem) => Policy { mem, ..policy },
            Word::Nic(nic) => Policy { nic, ..policy },
            Word::Within(within) => Policy { within, ..policy },
            Word::Trade(trade) => Policy { trade, ..policy },
            Word::Verbose => Policy {
                verbose: true,
                ..policy
            },
        })
    }
}

/// A value for every word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    /// `strict`, `auto`, `report` or `off`.
    pub mode: Mode,
    /// `visible=`.
    pub visible: Visible,
    /// `amd=`.
    pub amd: AmdMask,
    /// `mem=`.
    pub mem: Mem,
    /// `nic=`.
    pub nic: bool,
    /// `within=`.
    pub within: Within,
    /// `trade=`.
    pub trade: bool,
    /// `verbose`.
    pub verbose: bool,
    /// The weakest mode that the site lets a user choose.
    pub floor: Mode,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            visible: Visible::default(),
            amd: AmdMask::default(),
            mem: Mem::default(),
            nic: true,
            within: Within::default(),
            trade: true,
            verbose: false,
            floor: Mode::Off,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_case_spaces_and_empty_items_do_not_matter() {
        let policy = " Visible = OWN,, STRICT ,"
            .parse::<Spec>()
            .unwrap()
            .over(Policy::default());
        assert_eq!(
            policy,
            Policy {
                mode: Mode::Strict,
                visible: Visible::Own,
                ..Policy::default()
            }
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
            assert!(message.contains("trade=no, verbose"));
        }
    }
}

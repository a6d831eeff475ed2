//! The words of a SPEC: their spellings, their meanings, and the hint for a wrong one.

use strsim::levenshtein;

use super::{AmdMask, Mem, Mode, Visible, Within};

/// One parsed word of a SPEC.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Word {
    Mode(Mode),
    Visible(Visible),
    Amd(AmdMask),
    Mem(Mem),
    Nic(bool),
    Within(Within),
    Trade(bool),
    Workers(bool),
    Verbose(bool),
    Recap(bool),
}

/// Each word's usual spelling, its value and its line of help.
#[rustfmt::skip]
const WORDS: [(&str, Word, &str); 24] = [
    ("strict", Word::Mode(Mode::Strict), "only CPUs next to each task's GPU, or refuse the step"),
    ("near", Word::Mode(Mode::Near), "as strict where that is possible, and otherwise as auto"),
    ("auto", Word::Mode(Mode::Auto), "as near as can be, without taking a CPU from a running process"),
    ("report", Word::Mode(Mode::Report), "change nothing, and say what auto would do"),
    ("off", Word::Mode(Mode::Off), "place nothing"),
    ("visible=all", Word::Visible(Visible::All), "a task sees all the step's GPUs, in PCI order (default)"),
    ("visible=own", Word::Visible(Visible::Own), "a task sees only its own GPUs"),
    ("visible=keep", Word::Visible(Visible::Keep), "leave the device variables as they are"),
    ("amd=rocr", Word::Amd(AmdMask::Rocr), "list AMD GPUs only in ROCR_VISIBLE_DEVICES (default under near and strict)"),
    ("amd=hip", Word::Amd(AmdMask::Hip), "list AMD GPUs in HIP_VISIBLE_DEVICES"),
    ("mem=preferred", Word::Mem(Mem::Preferred), "memory next to the task first, then any (default under near and strict)"),
    ("mem=bind", Word::Mem(Mem::Bind), "only memory next to the task"),
    ("mem=local", Word::Mem(Mem::Local), "memory from wherever a thread runs"),
    ("mem=off", Word::Mem(Mem::Off), "set no memory policy (default under auto)"),
    ("nic=on", Word::Nic(true), "restrict UCX to the network port next to the GPU (default under near and strict)"),
    ("nic=off", Word::Nic(false), "name no port in any variable"),
    ("within=numa", Word::Within(Within::Numa), "the GPU's NUMA node counts as next to it (default)"),
    ("within=socket", Word::Within(Within::Socket), "the GPU's whole socket counts as next to it"),
    ("trade=yes", Word::Trade(true), "a step may take nearer cores of its job (default)"),
    ("trade=no", Word::Trade(false), "a step keeps to the cores that Slurm gave it"),
    ("workers=on", Word::Workers(true), "also place the workers of torchrun, mpirun and the like (default)"),
    ("workers=off", Word::Workers(false), "leave such workers alone, and keep no record of them"),
    ("verbose", Word::Verbose(true), "print what was done"),
    ("recap", Word::Recap(true), "at a step's end, say in one line how it ran"),
];

/// What a word means as a yes or a no.
pub(super) fn yes_or_no(lower: &str) -> Option<bool> {
    match lower {
        "on" | "yes" | "true" => Some(true),
        "off" | "no" | "none" | "false" => Some(false),
        _ => None,
    }
}

/// Parses one word, given in lower case. Any spelling of yes or no is accepted.
pub(super) fn find(lower: &str) -> Option<Word> {
    if let Some(&(_, word, _)) = WORDS.iter().find(|(name, ..)| *name == lower) {
        return Some(word);
    }
    let (key, value) = lower.split_once('=').unzip();
    Some(match (key, yes_or_no(value.unwrap_or(lower))?) {
        (None, true) => Word::Mode(Mode::Auto),
        (None, false) => Word::Mode(Mode::Off),
        (Some("mem"), true) => Word::Mem(Mem::Preferred),
        (Some("mem"), false) => Word::Mem(Mem::Off),
        (Some("nic"), yes) => Word::Nic(yes),
        (Some("trade"), yes) => Word::Trade(yes),
        (Some("workers"), yes) => Word::Workers(yes),
        (Some("verbose"), yes) => Word::Verbose(yes),
        (Some("recap"), yes) => Word::Recap(yes),
        _ => return None,
    })
}

/// What to suggest for an unknown word. The most similar spelling is often that of the opposite word, so in
/// case of doubt the hint names both words, or only `help`.
pub(super) fn hint(lower: &str) -> &'static str {
    // A bare `own` or `socket` is nearest to the word that it is the value of.
    let distance = |name: &str| {
        let value = name.rsplit('=').next().unwrap_or(name);
        levenshtein(lower, name).min(levenshtein(lower, value) + 1)
    };
    let names = WORDS.iter().map(|(name, ..)| *name).chain(["help"]);
    let nearest = names.min_by_key(|name| distance(name)).unwrap_or("help");
    let value = lower.split_once('=').map(|(_, value)| value);
    let negated = ["no", "un", "dis"]
        .iter()
        .any(|not| lower.starts_with(not) || value.is_some_and(|value| value.starts_with(not)))
        || value.is_some_and(|value| value == "0" || yes_or_no(value) == Some(false));
    match nearest.split('=').next() {
        _ if distance(nearest) * 2 > lower.len() => "help",
        Some("nic") => "nic=on or nic=off",
        Some("trade") => "trade=yes or trade=no",
        Some("workers") => "workers=on or workers=off",
        // A word that turns something off is no hint for a typed one without an `f`, which may have meant `on`.
        _ if negated || (nearest.ends_with("off") && !lower.contains('f')) => "help",
        _ => nearest,
    }
}

/// The usual spelling of a word.
pub(super) fn name(word: Word) -> &'static str {
    let listed = WORDS.iter().find(|(_, listed, _)| *listed == word);
    match (listed, word) {
        (Some((name, ..)), _) => name,
        (None, Word::Recap(_)) => "recap=no",
        // Only these two words are not listed. Any new word belongs in `WORDS`.
        (None, _) => "verbose=no",
    }
}

/// Every word, as a list.
pub(super) fn names() -> String {
    WORDS.map(|(name, ..)| name).join(", ") + ", help"
}

pub(super) fn help() -> String {
    let rows = WORDS.map(|(name, _, meaning)| format!("  {name:<15} {meaning}\n"));
    "--gpu-affinity takes a comma list of these words. A word that is left out is the site's choice.\n"
        .to_owned()
        + &rows.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_yes_and_no_is_taken() {
        for (typed, meant) in [
            ("nic=no", "nic=off"),
            ("nic=none", "nic=off"),
            ("nic=yes", "nic=on"),
            ("trade=off", "trade=no"),
            ("trade=on", "trade=yes"),
            ("workers=no", "workers=off"),
            ("mem=none", "mem=off"),
            ("verbose=yes", "verbose"),
            ("none", "off"),
            ("no", "off"),
            ("on", "auto"),
        ] {
            assert!(
                find(typed).is_some() && find(typed) == find(meant),
                "{typed}"
            );
        }
        assert_eq!(find("visible=none"), None);
    }

    #[test]
    fn a_hint_never_means_the_opposite() {
        for (typed, expected) in [
            ("nic=of", "nic=on or nic=off"),
            ("nic=0", "nic=on or nic=off"),
            ("trade=nope", "trade=yes or trade=no"),
            ("nostrict", "help"),
            ("strict=no", "help"),
            ("noverbose", "help"),
            ("visible=none", "help"),
            ("mem=onn", "help"),
            ("mem=nobind", "help"),
            ("disable", "help"),
            ("of", "off"),
            ("naer", "near"),
        ] {
            assert_eq!(hint(typed), expected, "{typed}");
        }
    }
}

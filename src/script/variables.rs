//! The variables that a script is known to have, and their expansion in its words.

use std::collections::BTreeSet;

use super::statements::UNKNOWN;
use crate::sys::Env;

/// A longer value is taken for unknown, so that a script cannot double one on each line.
const VALUE_BYTES: usize = 16 << 10;
const MOST_ASSIGNED: usize = 1024;

/// The variables in which the plugin tells a task its CPUs.
pub(super) const OUR_CPUS: [&str; 2] = ["GPU_AFFINITY_CPUS", "GPU_AFFINITY_NUMA"];
/// The variables in which the plugin tells a task its GPUs and ports. Only a plain task has them.
pub(super) const OUR_DEVICES: [&str; 3] = [
    "GPU_AFFINITY_DEVICES",
    "GPU_AFFINITY_GPUS",
    "GPU_AFFINITY_NICS",
];

/// A script's variables: those that the step starts with, overridden by those that its scripts have assigned so far.
pub(super) struct Variables<'a> {
    inherited: &'a Env,
    pub assigned: Env,
    /// The variables that a script has computed from the plugin's. Like the plugin's own, they are never expanded.
    derived: BTreeSet<String>,
    /// How many more bytes all expansions together may give.
    room: usize,
}

impl<'a> Variables<'a> {
    pub fn new(inherited: &'a Env, room: usize) -> Self {
        Self {
            inherited,
            assigned: Env::new(),
            derived: BTreeSet::new(),
            room,
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.assigned.get(name).or(self.inherited.get(name));
        value.map(String::as_str)
    }

    /// Whether a text names one of the plugin's variables, or one that was computed from those.
    pub fn uses_ours(&self, text: &str) -> bool {
        names(text).any(|name| {
            OUR_CPUS.contains(&name) || OUR_DEVICES.contains(&name) || self.derived.contains(name)
        })
    }

    /// Notes whether a variable's new value comes from the plugin's variables.
    pub fn derive(&mut self, name: &str, value: &str) {
        if self.uses_ours(value) && !value.contains(char::is_whitespace) {
            self.derived.insert(name.into());
        } else {
            self.derived.remove(name);
        }
    }

    /// Notes an expanded word, if it is `NAME=value` or `NAME+=value`.
    pub fn assign(&mut self, word: &str) {
        let Some((name, value)) = assignment(word) else {
            return;
        };
        let appends = word[name.len()..].starts_with('+');
        let before = if appends {
            self.get(name).unwrap_or("")
        } else {
            ""
        };
        let value = match before.len() + value.len() {
            // `NAME=(a b)` is cut after the `=`, so an empty value may be an array.
            1..=VALUE_BYTES => format!("{before}{value}"),
            _ => UNKNOWN.into(),
        };
        if self.assigned.len() < MOST_ASSIGNED || self.assigned.contains_key(name) {
            self.assigned.insert(name.into(), value);
        }
    }

    /// A statement's words, expanded. A word that is just a variable may expand to several words, such as a command
    /// and its options.
    pub fn expand_all(&mut self, words: &[String]) -> Vec<String> {
        let mut all = Vec::new();
        for word in words {
            let expanded = self.expand(word);
            if word.starts_with('$') && !word.contains(['/', ' ']) {
                all.extend(expanded.split_whitespace().map(String::from));
            } else {
                all.push(expanded);
            }
        }
        all
    }

    /// The word with `~`, `$NAME`, `${NAME}` and `${NAME:-default}` replaced where they are known.
    fn expand(&mut self, word: &str) -> String {
        let word = match word.strip_prefix("~/") {
            Some(rest) => format!("$HOME/{rest}"),
            None => word.into(),
        };
        let mut parts = word.split('$');
        let mut expanded = parts.next().unwrap_or("").to_owned();
        for part in parts {
            let known = self.value_at_start(part);
            match known.filter(|(value, _)| value.len() <= self.room.min(VALUE_BYTES)) {
                Some((value, rest)) => {
                    let used = value.len();
                    expanded.extend([value, rest]);
                    self.room -= used;
                }
                None => expanded.extend(["$", part]),
            }
        }
        expanded
    }

    /// For the text after a dollar sign: its variable's value, and what follows the name.
    fn value_at_start<'t>(&'t self, text: &'t str) -> Option<(&'t str, &'t str)> {
        let Some(braced) = text.strip_prefix('{') else {
            let (name, rest) = text.split_at(name_length(text));
            if self.uses_ours(name) {
                return None;
            }
            return Some((self.get(name)?, rest));
        };
        let (inside, rest) = braced.split_once('}')?;
        let (name, modifier) = inside.split_at(name_length(inside));
        let default = [":-", ":=", "-"]
            .iter()
            .find_map(|it| modifier.strip_prefix(it));
        let is_understood = ["", "[@]", "[*]"].contains(&modifier) || default.is_some();
        if !is_understood || self.uses_ours(name) {
            return None;
        }
        Some((self.get(name).or(default)?, rest))
    }
}

/// The name and the value of `NAME=value`.
pub(super) fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, rest) = word.split_at(name_length(word));
    let value = rest.strip_prefix('=').or(rest.strip_prefix("+="))?;
    (!name.is_empty()).then_some((name, value))
}

/// The names in a text of any language.
pub(super) fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| !is_in_a_name(c))
}

pub(super) fn is_in_a_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn name_length(text: &str) -> usize {
    text.find(|c| !is_in_a_name(c)).unwrap_or(text.len())
}

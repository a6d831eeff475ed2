//! Changes to Slurm's files, as text that tells an admin where each goes.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use gpu_affinity_core::slurm::{ConfLine, conf_pairs};

use crate::commands::doctor::cluster::{Cluster, setting};

/// The `Key=value` pairs of a line that is being written.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pairs(Vec<(String, String)>);

impl Pairs {
    pub fn of(line: &ConfLine) -> Self {
        let pairs = conf_pairs(&line.text).map(|(key, value)| (key.into(), value.into()));
        Self(pairs.collect())
    }

    /// Changes the value of a key in place, or adds the key at the end.
    pub fn set(&mut self, key: &str, value: impl ToString) {
        match self
            .0
            .iter_mut()
            .rfind(|(own, _)| own.eq_ignore_ascii_case(key))
        {
            Some((_, old)) => *old = value.to_string(),
            None => self.0.push((key.into(), value.to_string())),
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(own, _)| !own.eq_ignore_ascii_case(key));
    }

    /// The same line of gres.conf, for these nodes.
    pub fn for_nodes(mut self, nodes: &str) -> Self {
        self.remove("NodeName");
        self.0.insert(0, ("NodeName".into(), nodes.into()));
        self
    }

    /// The text that Slurm reads back as these pairs.
    pub fn to_line(&self) -> String {
        let pair = |(key, value): &(String, String)| {
            let value = value.replace('\\', "\\\\").replace('#', "\\#");
            if value.is_empty() || value.contains([' ', '\t']) {
                format!("{key}=\"{value}\"")
            } else {
                format!("{key}={value}")
            }
        };
        self.0.iter().map(pair).collect::<Vec<_>>().join(" ")
    }
}

/// New lines for one place in one file.
#[derive(Debug)]
pub struct Edit {
    file: PathBuf,
    /// The numbers of the lines to replace. With `None`, the new lines go at the end of the file.
    replaced: Option<RangeInclusive<usize>>,
    lines: Vec<String>,
}

impl Edit {
    pub fn replace(old: &ConfLine, lines: Vec<String>) -> Self {
        Self {
            file: old.file.clone(),
            replaced: Some(old.numbers.clone()),
            lines,
        }
    }

    pub fn append(file: PathBuf, lines: Vec<String>) -> Self {
        Self {
            file,
            replaced: None,
            lines,
        }
    }

    /// Gives a key of slurm.conf or cgroup.conf a value. An empty one takes the key out.
    pub fn set(file: PathBuf, lines: &[ConfLine], key: &str, value: &str) -> Self {
        let mut pairs = Pairs::default();
        pairs.set(key, value);
        let new = if value.is_empty() {
            Vec::new()
        } else {
            vec![pairs.to_line()]
        };
        match setting(lines, key) {
            Some((old, _)) => Self::replace(old, new),
            None => Self::append(file, new),
        }
    }

    /// Adds words to a comma list in slurm.conf.
    pub fn add_to_list(cluster: &Cluster, key: &str, words: &str) -> Self {
        let list = cluster
            .value(key)
            .map_or(words.into(), |old| format!("{old},{words}"));
        Self::set(cluster.conf.clone(), &cluster.slurm, key, &list)
    }

    /// Merges the next edit into this one if it begins where this one ends, and returns whether it did.
    fn absorb(&mut self, next: &mut Self) -> bool {
        if self.file != next.file {
            return false;
        }
        match (&mut self.replaced, &next.replaced) {
            (None, None) => {}
            (Some(own), Some(other)) if own.end() + 1 == *other.start() => {
                *own = *own.start()..=*other.end();
            }
            _ => return false,
        }
        self.lines.append(&mut next.lines);
        true
    }
}

/// Each edit under a comment that names its place. Line numbers are those before any edit.
pub fn as_lines(cluster: &Cluster, mut edits: Vec<Edit>) -> Vec<String> {
    let files: Vec<PathBuf> = edits.iter().map(|edit| edit.file.clone()).collect();
    edits.sort_by_cached_key(|edit| {
        let start = edit.replaced.as_ref().map_or(usize::MAX, |it| *it.start());
        (files.iter().position(|file| *file == edit.file), start)
    });
    edits.dedup_by(|next, kept| kept.absorb(next));
    let mut text = Vec::new();
    for Edit {
        file,
        replaced,
        lines,
    } in edits
    {
        let numbers = replaced.map(|range| match range.into_inner() {
            (first, last) if first == last => format!("line {first}"),
            (first, last) => format!("lines {first}-{last}"),
        });
        let place = match numbers {
            Some(numbers) if lines.is_empty() => format!("delete {numbers}."),
            Some(numbers) => format!("in place of {numbers}:"),
            None => "at the end:".into(),
        };
        text.push(format!("# {}, {place}", cluster.short_name(&file)));
        text.extend(lines);
    }
    text
}

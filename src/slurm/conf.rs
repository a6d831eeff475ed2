//! Slurm's configuration files, read by the rules of Slurm's own `parse_config.c`.

use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::{env, fs, io, iter};

/// The most bytes in a file together with all that it includes. A large cluster's slurm.conf has a few MiB.
const MOST_BYTES: u64 = 16 << 20;
/// The most files that one file may include, directly or not. This also ends a loop of includes.
const MOST_INCLUDES: usize = 16_384;
/// How deep includes may nest.
const DEEPEST: usize = 16;

/// Finds slurm.conf, trying its places in the order that Slurm does. The first three are where distributions,
/// a build from source and AWS put it. The last two are a configless node's copies.
pub fn conf_path() -> Option<PathBuf> {
    let usual = [
        "/etc/slurm/slurm.conf",
        "/usr/local/etc/slurm.conf",
        "/opt/slurm/etc/slurm.conf",
        "/run/slurm/conf/slurm.conf",
        "/var/spool/slurmd/conf-cache/slurm.conf",
    ];
    let named = env::var_os("SLURM_CONF").map(PathBuf::from);
    named
        .into_iter()
        .chain(usual.map(PathBuf::from))
        .find(|path| path.is_file())
}

/// One line as Slurm's parser gets it: joined with those that continue it, and without its comment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfLine {
    /// The file that has it.
    pub file: PathBuf,
    /// The lines of that file that it spans, counted from 1.
    pub numbers: RangeInclusive<usize>,
    /// What it says.
    pub text: String,
    /// Why the file that it names was not read, if it is an `Include` line.
    pub failed_include: Option<String>,
}

/// The lines of a Slurm configuration file, without comments, with continued lines joined and
/// `Include` lines replaced by the files that they name.
pub fn conf_lines(path: &Path) -> io::Result<Vec<String>> {
    let lines = read_conf(path)?;
    Ok(lines.into_iter().map(|line| line.text).collect())
}

/// [`conf_lines`], each with the place that it came from.
pub fn read_conf(path: &Path) -> io::Result<Vec<ConfLine>> {
    let mut reader = Reader {
        top: path,
        lines: Vec::new(),
        cluster: None,
        bytes_left: MOST_BYTES,
        includes_left: MOST_INCLUDES,
    };
    reader.add(path, 0)?;
    Ok(reader.lines)
}

/// The state of reading one configuration file and the files that it includes.
struct Reader<'a> {
    top: &'a Path,
    lines: Vec<ConfLine>,
    /// `ClusterName` so far, in lower case, for `%c`.
    cluster: Option<String>,
    bytes_left: u64,
    includes_left: usize,
}

impl Reader<'_> {
    fn add(&mut self, file: &Path, depth: usize) -> io::Result<()> {
        for (numbers, text) in logical_lines(&self.text_of(file)?) {
            let failed_include = match included_name(&text) {
                Some(name) => match self.include(name, file, depth + 1) {
                    Ok(()) => continue,
                    Err(error) => Some(error.to_string()),
                },
                None => None,
            };
            if let Some((key, name, _)) = conf_pair(&text)
                && key.eq_ignore_ascii_case("ClusterName")
            {
                self.cluster = Some(name.to_lowercase());
            }
            self.lines.push(ConfLine {
                file: file.to_owned(),
                numbers,
                text: text.trim_ascii().to_owned(),
                failed_include,
            });
        }
        Ok(())
    }

    fn include(&mut self, name: &str, from: &Path, depth: usize) -> io::Result<()> {
        if depth > DEEPEST || self.includes_left == 0 {
            return Err(io::Error::other("the files include each other without end"));
        }
        self.includes_left -= 1;
        if name.contains('*') {
            return Err(io::Error::other("Slurm expands no * here"));
        }
        let name = match &self.cluster {
            Some(cluster) => name.replace("%c", cluster),
            None if name.contains("%c") => {
                return Err(io::Error::other("%c needs a ClusterName= line before it"));
            }
            None => name.to_owned(),
        };
        // Slurm 22.05 looks beside the including file, and later releases beside slurm.conf.
        let [usual, old] = [self.top, from].map(|file| file.with_file_name("").join(&name));
        self.add(if usual.exists() { &usual } else { &old }, depth)
    }

    fn text_of(&mut self, file: &Path) -> io::Result<String> {
        // As in Slurm, the size decides how much is read. So a pipe or a device is never opened.
        let size = fs::metadata(file)?.len();
        self.bytes_left = self.bytes_left.checked_sub(size).ok_or_else(|| {
            io::Error::other(format!("over the limit of {} MiB", MOST_BYTES >> 20))
        })?;
        let mut bytes = Vec::new();
        if size > 0 {
            fs::File::open(file)?.take(size).read_to_end(&mut bytes)?;
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// The lines that are not empty or comments, each with the numbers of the lines that it spans. A backslash makes
/// the next character plain text, or continues a line that ends with it.
fn logical_lines(text: &str) -> Vec<(RangeInclusive<usize>, String)> {
    let mut lines = Vec::new();
    let mut first = 1;
    let mut joined = String::new();
    let mut physical = (1..).zip(text.lines()).peekable();
    while let Some((number, line)) = physical.next() {
        let mut characters = line.chars();
        let mut continues = false;
        while let Some(character) = characters.next().filter(|&it| it != '#') {
            match character {
                '\\' if ends_line(characters.as_str()) => {
                    continues = true;
                    break;
                }
                '\\' => joined.extend(characters.next()),
                plain => joined.push(plain),
            }
        }
        if !continues || physical.peek().is_none() {
            lines.push((first..=number, std::mem::take(&mut joined)));
            first = number + 1;
        }
    }
    lines.retain(|(_, line)| !line.trim_ascii().is_empty());
    lines
}

/// Whether nothing but spaces and a comment follows a backslash.
fn ends_line(rest: &str) -> bool {
    let next = rest.trim_ascii_start();
    next.is_empty() || (next.starts_with('#') && !rest.starts_with('#'))
}

/// The file that an `Include` line names. The word counts only at the very start of a line.
fn included_name(line: &str) -> Option<&str> {
    let (word, name) = line.split_once(|it: char| it.is_ascii_whitespace())?;
    word.eq_ignore_ascii_case("include")
        .then(|| name.trim_ascii())
}

/// The key and the value that a text starts with, and the rest of the text. Spaces may surround the `=`,
/// and a value in double quotes may hold spaces.
pub fn conf_pair(text: &str) -> Option<(&str, &str, &str)> {
    let is_space = |character: char| character.is_ascii_whitespace();
    let text = text.trim_ascii_start();
    let end = text.find(|it: char| !it.is_ascii_alphanumeric() && !"_.".contains(it))?;
    let (key, rest) = text.split_at(end);
    let rest = rest.trim_ascii_start().strip_prefix('=')?;
    let rest = rest.trim_ascii_start();
    let quoted = (rest.strip_prefix('"').and_then(|it| it.split_once('"')))
        .filter(|(_, after)| after.is_empty() || after.starts_with(is_space));
    let (value, after) =
        quoted.unwrap_or_else(|| rest.split_at(rest.find(is_space).unwrap_or(rest.len())));
    (!key.is_empty() && !rest.is_empty()).then_some((key, value, after))
}

/// Every `Key=value` of a line, up to the first text that is not one.
pub fn conf_pairs(mut line: &str) -> impl Iterator<Item = (&str, &str)> {
    iter::from_fn(move || {
        let (key, value, rest) = conf_pair(line)?;
        line = rest;
        Some((key, value))
    })
}

/// The last value of `Key=value` in these lines. Keys ignore case.
pub fn conf_value<'a>(lines: &'a [String], key: &str) -> Option<&'a str> {
    let pairs = lines.iter().flat_map(|line| conf_pairs(line));
    let named = pairs.filter(|(name, _)| name.eq_ignore_ascii_case(key));
    named.last().map(|(_, value)| value)
}

/// The uid of SlurmUser.
pub fn user_id() -> Option<u32> {
    let lines = conf_lines(&conf_path()?).ok()?;
    let user = conf_value(&lines, "SlurmUser")?;
    user.parse()
        .ok()
        .or_else(|| Some(uzers::get_user_by_name(user)?.uid()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes the files, and reads the first.
    fn read(files: &[(&str, &str)]) -> Vec<ConfLine> {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("sub")).unwrap();
        for (name, text) in files {
            fs::write(directory.path().join(name), text).unwrap();
        }
        read_conf(&directory.path().join(files[0].0)).unwrap()
    }

    fn texts(files: &[(&str, &str)]) -> Vec<String> {
        read(files).into_iter().map(|line| line.text).collect()
    }

    #[test]
    fn values_are_found_through_includes_comments_and_continued_lines() {
        let top = "#SlurmUser=nobody\nInclude more.conf\nTaskPlugin=a,\\\nb # c\n";
        let lines = texts(&[("slurm.conf", top), ("more.conf", "slurmuser=slurm\n")]);
        assert_eq!(conf_value(&lines, "SlurmUser"), Some("slurm"));
        assert_eq!(conf_value(&lines, "TaskPlugin"), Some("a,b"));
    }

    #[test]
    fn a_backslash_escapes_or_continues() {
        let text = "\r\nA=x\\#1 # one\r\nB=1 \\ # two\r\n C=2\\\\\r\nD=\\\\# three\nE=5\\";
        let lines = read(&[("slurm.conf", text)]);
        let found: Vec<_> = lines
            .iter()
            .map(|it| (it.numbers.clone(), &*it.text))
            .collect();
        let expected = [
            (2..=2, "A=x#1"),
            (3..=4, "B=1  C=2\\"),
            (5..=5, "D=\\"),
            (6..=6, "E=5"),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn spaces_may_surround_the_sign_and_stand_in_quotes() {
        let line = "NodeName = n1\tReason=\"no Gres=gpu here\" Weight= 5 junk Port=1";
        let expected = [
            ("NodeName", "n1"),
            ("Reason", "no Gres=gpu here"),
            ("Weight", "5"),
        ];
        assert_eq!(conf_pairs(line).collect::<Vec<_>>(), expected);
        assert_eq!(conf_pair("Prolog="), None);
    }

    #[test]
    fn an_include_takes_the_clusters_name_and_starts_from_slurm_conf() {
        let lines = texts(&[
            ("slurm.conf", "ClusterName=Big\nINCLUDE sub/%c.conf\n"),
            ("sub/big.conf", "Include nodes.conf"),
            ("sub/nodes.conf", "NodeName=wrong"),
            ("nodes.conf", "NodeName=right"),
        ]);
        assert_eq!(lines, ["ClusterName=Big", "NodeName=right"]);
    }

    #[test]
    fn an_include_that_fails_says_why() {
        for (name, why) in [
            ("none.conf", "No such file"),
            ("*.conf", "expands no *"),
            ("%c.conf", "ClusterName"),
            ("slurm.conf\nInclude slurm.conf", "without end"),
        ] {
            let lines = read(&[("slurm.conf", &format!("Include {name}"))]);
            let said = lines[0].failed_include.as_ref().unwrap();
            assert!(said.contains(why), "{said}");
        }
    }
}

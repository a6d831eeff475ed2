//! plugstack.conf and the files that it includes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{conf_lines, conf_path, conf_value};
use crate::config::Arguments;
use crate::sys::calls;

/// How deep includes may nest. This also ends a loop of includes.
const DEEPEST: u32 = 4;

/// A line that loads a plugin.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The file that has the line.
    pub file: PathBuf,
    /// Whether it says `required`, and not `optional`.
    pub required: bool,
    /// The shared object as the line names it. Slurm looks for a relative one in `PluginDir`.
    pub plugin: PathBuf,
    /// The words after it.
    pub arguments: Vec<String>,
}

impl Entry {
    /// Whether it loads this product's plugin.
    pub fn is_ours(&self) -> bool {
        let name = self.plugin.file_name().unwrap_or_default();
        name.to_string_lossy().contains("gpu_affinity")
    }
}

/// The contents of plugstack.conf and of the files that it includes.
#[derive(Debug, Default)]
pub struct Plugstack {
    /// The top file.
    pub path: PathBuf,
    /// The lines, in the order that Slurm loads them.
    pub entries: Vec<Entry>,
    /// The patterns of the `include` lines.
    pub includes: Vec<PathBuf>,
    /// The files that exist and cannot be read.
    pub unreadable: Vec<(PathBuf, io::Error)>,
}

impl Plugstack {
    /// Reads the plugstack.conf of the Slurm on this host. The result is empty if there is none.
    pub fn of_this_host() -> Self {
        let Some(conf) = conf_path() else {
            return Self::default();
        };
        let lines = conf_lines(&conf).unwrap_or_default();
        let name = conf_value(&lines, "PlugStackConfig").unwrap_or("plugstack.conf");
        Self::read(&conf.with_file_name("").join(name))
    }

    /// Reads from this top file.
    pub fn read(path: &Path) -> Self {
        let mut stack = Self {
            path: path.to_owned(),
            ..Self::default()
        };
        stack.add(path, 0);
        stack
    }

    /// The arguments that the plugin would follow. A bad argument disables the plugin, but the other programs
    /// still take the TOML's path from the line.
    pub fn arguments(&self) -> Arguments {
        let Some(entry) = self.entries.iter().find(|entry| entry.is_ours()) else {
            return Arguments::default();
        };
        Arguments::parse(&entry.arguments).unwrap_or_else(|_| {
            let config = |word: &String| Arguments::parse(&[word]).ok()?.config;
            Arguments {
                config: entry.arguments.iter().rev().find_map(config),
                disable: true,
                ..Arguments::default()
            }
        })
    }

    fn add(&mut self, file: &Path, depth: u32) {
        let text = match fs::read(file) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            Err(error) => {
                self.unreadable.push((file.to_owned(), error));
                return;
            }
        };
        for line in text.lines() {
            let uncommented = line.split('#').next().unwrap_or("");
            let words: Vec<&str> = uncommented.split_whitespace().collect();
            match words[..] {
                ["include", pattern, ..] if depth < DEEPEST => {
                    let pattern = file.with_file_name("").join(pattern);
                    for included in calls::glob(&pattern) {
                        self.add(&included, depth + 1);
                    }
                    self.includes.push(pattern);
                }
                [kind @ ("optional" | "required"), plugin, ref arguments @ ..] => {
                    self.entries.push(Entry {
                        file: file.to_owned(),
                        required: kind == "required",
                        plugin: plugin.into(),
                        arguments: arguments.iter().map(|&word| word.to_owned()).collect(),
                    });
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_line_is_found_through_an_include_and_a_bad_argument_keeps_the_path() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().join("plugstack.conf");
        fs::create_dir(directory.path().join("d")).unwrap();
        fs::write(&top, "optional other.so config=/no\r\ninclude d/*.conf\r\n").unwrap();
        let arguments = |words: &str| {
            let line = format!("optional /lib/gpu_affinity.so {words} # disable=yes\n");
            fs::write(directory.path().join("d/a.conf"), line).unwrap();
            let arguments = Plugstack::read(&top).arguments();
            (arguments.config, arguments.disable)
        };
        assert_eq!(arguments("config=/a.toml"), (Some("/a.toml".into()), false));
        assert_eq!(
            arguments("config=/a.toml junk"),
            (Some("/a.toml".into()), true)
        );
    }
}

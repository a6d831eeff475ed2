//! The plugin's lines in plugstack.conf and the files that it includes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use gpu_affinity_core::config::Arguments;

use super::cluster::Cluster;

/// Where distributions and a source build put `PluginDir`.
const PLUGIN_DIRS: &str = "/usr/lib/x86_64-linux-gnu/slurm-wlm:/usr/lib/aarch64-linux-gnu/slurm-wlm:\
    /usr/lib/x86_64-linux-gnu/slurm:/usr/lib/aarch64-linux-gnu/slurm:/usr/lib64/slurm:/usr/local/lib/slurm";
/// Ends a loop of includes.
const DEEPEST: u32 = 4;

/// A line that loads this plugin.
#[derive(Debug)]
pub struct Entry {
    /// The file that has the line.
    pub file: PathBuf,
    pub required: bool,
    /// The shared object, which may not exist.
    pub plugin: PathBuf,
    pub arguments: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Stack {
    /// The top file.
    pub path: PathBuf,
    pub entries: Vec<Entry>,
    /// The patterns of its `include` lines.
    pub includes: Vec<PathBuf>,
    pub unreadable: Vec<(PathBuf, io::Error)>,
}

/// The files that a pattern in Slurm's configuration matches.
pub fn matches(pattern: &Path) -> Vec<PathBuf> {
    glob::glob(&pattern.to_string_lossy())
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}

impl Stack {
    pub fn read(cluster: &Cluster) -> Self {
        let path = cluster
            .directory
            .join(cluster.value("PlugStackConfig").unwrap_or("plugstack.conf"));
        let mut stack = Self {
            path: path.clone(),
            ..Self::default()
        };
        stack.add(&path, cluster.value("PluginDir").unwrap_or(PLUGIN_DIRS), 0);
        stack
    }

    /// The arguments in force. Bad ones are reported with the line.
    pub fn arguments(&self) -> Arguments {
        let parsed = self
            .entries
            .first()
            .and_then(|entry| Arguments::parse(&entry.arguments).ok());
        parsed.unwrap_or_default()
    }

    fn add(&mut self, file: &Path, plugin_dirs: &str, depth: u32) {
        let text = match fs::read(file) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            Err(error) => return self.unreadable.push((file.to_owned(), error)),
        };
        for line in text.lines() {
            let words: Vec<&str> = line
                .split('#')
                .next()
                .unwrap_or("")
                .split_whitespace()
                .collect();
            match words[..] {
                ["include", pattern, ..] if depth < DEEPEST => {
                    let pattern = file.with_file_name("").join(pattern);
                    for included in matches(&pattern) {
                        self.add(&included, plugin_dirs, depth + 1);
                    }
                    self.includes.push(pattern);
                }
                [kind @ ("optional" | "required"), plugin, ref arguments @ ..]
                    if is_ours(plugin) =>
                {
                    let mut places = plugin_dirs
                        .split(':')
                        .map(|dir| Path::new(dir).join(plugin));
                    self.entries.push(Entry {
                        file: file.to_owned(),
                        required: kind == "required",
                        plugin: places.find(|path| path.exists()).unwrap_or(plugin.into()),
                        arguments: arguments.iter().map(|&word| word.to_owned()).collect(),
                    });
                }
                _ => {}
            }
        }
    }
}

fn is_ours(plugin: &str) -> bool {
    plugin
        .rsplit('/')
        .next()
        .is_some_and(|name| name.contains("gpu_affinity"))
}

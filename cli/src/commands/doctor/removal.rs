//! `doctor --removing`: whether Slurm would be left pointing at a missing file.
//!
//! The packages ask before they remove anything. They never edit Slurm's files themselves, which
//! are often shared by the whole cluster.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu_affinity_core::config::Site;
use gpu_affinity_core::slurm;
use gpu_affinity_core::slurm::plugstack::Plugstack;
use gpu_affinity_core::sys::calls::glob;
use gpu_affinity_core::sys::{limits, printable};
use itertools::Itertools;

use super::cluster::Cluster;
use super::install::{node_programs, plugin_file};
use crate::outcome::Failure;

/// The most scripts that are read when following scripts that name other scripts.
const MOST_SCRIPTS: usize = 1000;

/// Fails, with a line for each use, if Slurm still loads or runs any of these files.
pub fn check(
    files: &[PathBuf],
    cluster: &Cluster,
    stack: &Plugstack,
    site: &Site,
) -> Result<(), Failure> {
    let being_removed: Vec<PathBuf> = files.iter().flat_map(fs::canonicalize).collect();
    let is_being_removed =
        |path: &Path| fs::canonicalize(path).is_ok_and(|real| being_removed.contains(&real));
    let mut uses = Vec::new();
    for entry in stack
        .entries
        .iter()
        .filter(|entry| is_being_removed(&plugin_file(cluster, entry)))
    {
        let (file, plugin) = (entry.file.display(), entry.plugin.display());
        uses.push(format!("{file} still loads {plugin}; take that line out"));
    }
    for program in node_programs(cluster, None) {
        let shown = program.display();
        if is_being_removed(&program) {
            uses.push(format!(
                "slurm.conf still names {shown}; take it out and run `scontrol reconfigure`"
            ));
        } else if let Some(file) = called_by(&program, &being_removed, cluster) {
            uses.push(format!(
                "{shown}, which slurmd runs, still calls {}",
                file.display()
            ));
        }
    }
    if uses.is_empty() {
        // An edit of slurm.conf counts only once the daemons have read it.
        let limit = Duration::from_secs(10);
        let live =
            slurm::run(&site.slurm, "scontrol", &["show", "config"], limit).unwrap_or_default();
        let values = live
            .lines()
            .filter_map(|line| Some(line.split_once("= ")?.1.trim()));
        for value in values.filter(|it| it.starts_with('/') && is_being_removed(Path::new(it))) {
            uses.push(format!(
                "the running Slurm still names {value}; run `scontrol reconfigure`"
            ));
        }
    }
    if uses.is_empty() {
        Ok(())
    } else {
        Err(Failure::refused(
            uses.iter().map(|it| printable(it)).join("\n"),
        ))
    }
}

/// The file to be removed that a script calls, by its path or by its bare name. The search follows the scripts and
/// directories that the script names, if they lie under slurm.conf's directory or the script's own.
fn called_by<'a>(
    script: &Path,
    being_removed: &'a [PathBuf],
    cluster: &Cluster,
) -> Option<&'a PathBuf> {
    let home = script.with_file_name("");
    let belongs_to_site = |path: &PathBuf| {
        let holds = |top: &PathBuf| path.starts_with(top) && path != top;
        [cluster.path(""), home.clone()].iter().any(holds)
    };
    let mut scripts = vec![script.to_owned()];
    let mut next = 0;
    while next < scripts.len() && next < MOST_SCRIPTS {
        let is_run_by_slurm = next == 0;
        let real = fs::canonicalize(&scripts[next]).unwrap_or_default();
        next += 1;
        if let Some(file) = being_removed.iter().find(|&file| *file == real) {
            return Some(file);
        }
        for word in words(&real, is_run_by_slurm) {
            if let Some(file) = being_removed.iter().find(|file| file.ends_with(&word)) {
                return Some(file);
            }
            if !word.contains('/') {
                continue;
            }
            // The second path finds a directory that is written like "$(dirname "$0")/prolog.d".
            let named = [
                PathBuf::from(&word),
                home.join(word.trim_start_matches('/')),
            ];
            for path in named.into_iter().filter(belongs_to_site) {
                let mut found = glob(&if path.is_dir() { path.join("*") } else { path });
                found.retain(|it| !scripts.contains(it));
                scripts.extend(found);
            }
        }
    }
    None
}

/// The words of a script, less its comments. A file that is not known to be run must start with `#!`.
fn words(script: &Path, is_run: bool) -> Vec<String> {
    let is_small =
        fs::metadata(script).is_ok_and(|it| it.is_file() && it.len() <= limits::FILE_BYTES as u64);
    if !is_small {
        return Vec::new();
    }
    let bytes = fs::read(script).unwrap_or_default();
    if !is_run && !bytes.starts_with(b"#!") {
        return Vec::new();
    }
    let text = String::from_utf8_lossy(&bytes);
    let code = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let words =
        code.flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'`;|&()=".contains(c)));
    words
        .filter(|word| !word.is_empty())
        .map(Into::into)
        .collect()
}

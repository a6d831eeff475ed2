//! `doctor --removing`: whether Slurm would be left pointing at a missing file.
//!
//! The packages ask before they remove anything. They never edit Slurm's files themselves, which
//! are often shared by the whole cluster.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu_affinity_core::config::Site;
use gpu_affinity_core::slurm;

use super::cluster::Cluster;
use super::install::node_programs;
use super::plugstack::Stack;
use crate::outcome::Failure;

pub fn check(
    files: &[PathBuf],
    cluster: &Cluster,
    stack: &Stack,
    site: &Site,
) -> Result<(), Failure> {
    let doomed: Vec<PathBuf> = files.iter().flat_map(fs::canonicalize).collect();
    let is_doomed = |path: &Path| fs::canonicalize(path).is_ok_and(|real| doomed.contains(&real));
    let mut uses = Vec::new();
    for entry in stack
        .entries
        .iter()
        .filter(|entry| is_doomed(&entry.plugin))
    {
        let (file, plugin) = (entry.file.display(), entry.plugin.display());
        uses.push(format!("{file} still loads {plugin}; take that line out"));
    }
    for program in node_programs(cluster) {
        let shown = program.display();
        if is_doomed(&program) {
            uses.push(format!(
                "slurm.conf still names {shown}; take it out and run `scontrol reconfigure`"
            ));
        } else if let Some(file) = called_by(&program, &doomed) {
            uses.push(format!(
                "{shown}, which slurmd runs, still calls {}",
                file.display()
            ));
        }
    }
    if uses.is_empty() {
        // An edit of slurm.conf counts only once the daemons have read it.
        let output = slurm::run(
            &site.slurm,
            "scontrol",
            &["show", "config"],
            Duration::from_secs(10),
        );
        let live = output
            .map(|it| String::from_utf8_lossy(&it.stdout).into_owned())
            .unwrap_or_default();
        let values = live
            .lines()
            .filter_map(|line| Some(line.split_once("= ")?.1.trim()));
        uses.extend(
            values
                .filter(|value| value.starts_with('/') && is_doomed(Path::new(value)))
                .map(|value| {
                    format!("the running Slurm still names {value}; run `scontrol reconfigure`")
                }),
        );
    }
    match uses.is_empty() {
        true => Ok(()),
        false => Err(Failure::refused(uses.join("\n"))),
    }
}

/// The file that a script calls, by its path or by its bare name.
fn called_by<'a>(script: &Path, files: &'a [PathBuf]) -> Option<&'a PathBuf> {
    let text = fs::read_to_string(script).ok()?;
    let code = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let mut words =
        code.flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'`;|&()=".contains(c)));
    words.find_map(|word| {
        files
            .iter()
            .find(|file| !word.is_empty() && file.ends_with(word))
    })
}

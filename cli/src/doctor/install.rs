//! Checks the files that Slurm loads or runs as root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpu_affinity_core::config::{Arguments, distrust};

use super::cluster::{Cluster, field};
use super::finding::{Check, Finding};
use super::plugstack::{self, Entry, Stack};
use super::release::Release;

const STICKY: u32 = 0o1000;

pub fn check(cluster: &Cluster, stack: &Stack, slurm: &Result<Release, String>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (file, error) in &stack.unreadable {
        let message = format!("{}: {error}", file.display());
        findings.push(Finding::fault(
            Check::Permissions,
            message,
            "let every user read it, since srun does",
        ));
    }
    match &stack.entries[..] {
        [] => findings.push(not_loaded(stack)),
        [_] => {}
        [first, second, ..] => findings.push(Finding::fault(
            Check::Plugstack,
            format!(
                "both {} and {} load the plugin",
                first.file.display(),
                second.file.display()
            ),
            "keep one line",
        )),
    }
    for entry in &stack.entries {
        findings.extend(line(entry));
        findings.extend(plugin(entry, slurm));
        findings.extend(
            [&entry.file, &entry.plugin]
                .into_iter()
                .filter_map(|it| permissions(it)),
        );
    }
    if stack.entries.iter().all(|entry| entry.file != stack.path) {
        findings.extend(permissions(&stack.path));
    }
    findings.extend(
        node_programs(cluster)
            .iter()
            .filter_map(|program| prolog(program)),
    );
    findings
}

fn not_loaded(stack: &Stack) -> Finding {
    let program = std::env::current_exe().unwrap_or_default();
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
    let sample = prefix.join("share/gpu-affinity/plugstack.conf");
    let (sample, top) = (sample.display(), stack.path.display());
    let remedy = match stack
        .includes
        .iter()
        .find(|pattern| pattern.ends_with("*.conf"))
    {
        Some(all) => format!(
            "cp {sample} {}",
            all.with_file_name("gpu-affinity.conf").display()
        ),
        None => format!("cat {sample} >>{top}"),
    };
    let message = format!("neither {top} nor a file that it includes loads gpu_affinity.so");
    Finding::fault(Check::Plugstack, message, remedy)
}

fn line(entry: &Entry) -> Vec<Finding> {
    let file = entry.file.display();
    let mut findings = Vec::new();
    if entry.required {
        findings.push(Finding::fault(
            Check::Required,
            format!(
                "{file} says `required`, so a Slurm upgrade would stop slurmd and drain the node"
            ),
            "say `optional`; strict refusals work just the same",
        ));
    }
    match Arguments::parse(&entry.arguments) {
        Err(why) => findings.push(Finding::fault(
            Check::Plugstack,
            format!("{file}: {why}"),
            "correct it; until then the plugin does nothing",
        )),
        Ok(arguments) if arguments.disable => findings.push(Finding::advice(
            Check::Plugstack,
            format!("{file} says disable=yes, so no task is placed"),
            "take that out to turn the plugin on again",
        )),
        Ok(_) => {}
    }
    findings
}

fn plugin(entry: &Entry, slurm: &Result<Release, String>) -> Option<Finding> {
    let path = entry.plugin.display();
    match (Release::of_plugin(&entry.plugin), slurm) {
        (Err(why), _) => Some(Finding::fault(
            Check::Plugstack,
            format!("{} names {path}: {why}", entry.file.display()),
            "install the plugin there, or correct the path",
        )),
        (Ok(built), Ok(slurm)) if built != *slurm => Some(Finding::fault(
            Check::Release,
            format!("{path} was built for Slurm {built}, and Slurm {slurm} will not load it"),
            format!("install the package for {slurm}, or build with SLURM_VERSION={slurm}"),
        )),
        (Ok(built), Err(why)) => Some(Finding::advice(
            Check::Release,
            format!("{path} was built for Slurm {built}; the installed release is unknown: {why}"),
            "compare with `slurmd -V`",
        )),
        (Ok(_), Ok(_)) => None,
    }
}

/// What slurmd runs as root: every match of a pattern, or the pattern itself if it has none.
pub fn node_programs(cluster: &Cluster) -> Vec<PathBuf> {
    let keys = ["Prolog", "Epilog", "HealthCheckProgram"];
    let patterns = cluster
        .slurm
        .iter()
        .flat_map(|line| keys.map(|key| field(line, key)))
        .flatten();
    let mut programs = Vec::new();
    for pattern in patterns.map(PathBuf::from) {
        let found = plugstack::matches(&pattern);
        programs.extend(if found.is_empty() {
            vec![pattern]
        } else {
            found
        });
    }
    programs.dedup();
    programs
}

fn prolog(program: &Path) -> Option<Finding> {
    let target = fs::read_link(program).unwrap_or(program.to_owned());
    if !target.ends_with("gpu-affinity-prolog") {
        return None;
    }
    if fs::metadata(program).is_ok_and(|file| file.is_file() && file.mode() & 0o100 != 0) {
        return permissions(program);
    }
    Some(Finding::fault(
        Check::Prolog,
        format!(
            "slurm.conf names {}, which cannot be run; as a prolog that drains the node",
            program.display()
        ),
        "install it, or take it out of slurm.conf and run `scontrol reconfigure`",
    ))
}

/// Root trusts these files and every user's srun reads them. A missing one is another check's.
pub fn permissions(path: &Path) -> Option<Finding> {
    let path = fs::canonicalize(path).ok()?;
    let shown = path.display();
    for (depth, part) in path.ancestors().enumerate() {
        let metadata = fs::metadata(part).ok()?;
        // In a sticky directory such as /tmp, others cannot replace what is not theirs.
        let mode = if depth > 0 && metadata.mode() & STICKY != 0 {
            0
        } else {
            metadata.mode()
        };
        if let Some(why) = distrust(metadata.uid(), mode) {
            return Some(Finding::fault(
                Check::Permissions,
                format!("{}: {why}", part.display()),
                format!("whoever can change {shown} can steer code that runs as root"),
            ));
        }
    }
    (fs::metadata(&path).ok()?.mode() & 0o004 == 0).then(|| {
        let message = format!("ordinary users cannot read {shown}");
        Finding::fault(Check::Permissions, message, format!("chmod a+r {shown}"))
    })
}

//! Checks the files that Slurm loads or runs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpu_affinity_core::config::{Arguments, Settings, Site};
use gpu_affinity_core::slurm::check_ownership;
use gpu_affinity_core::slurm::plugstack::{Entry, Plugstack};
use gpu_affinity_core::sys::calls::glob;
use gpu_affinity_core::sys::child::Child;
use gpu_affinity_core::sys::quoted;
use gpu_affinity_core::worker::{WATCHER_FILE, WATCHER_VERSION, find_watcher};

use super::cluster::{Cluster, head};
use super::finding::{Diagnosis, DoctorCheck};
use super::release::{self, Release};

pub fn check(
    cluster: &Cluster,
    stack: &Plugstack,
    site: &Site,
    slurm: &Result<Release, String>,
) -> Vec<Diagnosis> {
    let mut findings = Vec::new();
    for (file, error) in &stack.unreadable {
        let message = format!("{}: {error}", file.display());
        let remedy = "let every user read it, since srun does";
        findings.push(Diagnosis::fault(DoctorCheck::Permissions, message, remedy));
    }
    let ours: Vec<&Entry> = stack.entries.iter().filter(|it| it.is_ours()).collect();
    match ours[..] {
        [] => findings.push(not_loaded(cluster, stack)),
        [entry] => findings.extend(check_watcher(
            &plugin_file(cluster, entry),
            &stack.arguments(),
            site,
        )),
        [first, second, ..] => {
            let (first, second) = (first.file.display(), second.file.display());
            let message = format!("both {first} and {second} load the plugin");
            findings.push(Diagnosis::fault(
                DoctorCheck::Plugstack,
                message,
                "keep one line",
            ));
        }
    }
    for entry in &ours {
        let file = plugin_file(cluster, entry);
        findings.extend(check_line(entry));
        findings.extend(check_plugin(entry, &file, slurm));
        findings.extend(permissions(&entry.file));
        findings.extend(permissions(&file));
    }
    if ours.iter().all(|entry| entry.file != stack.path) {
        findings.extend(permissions(&stack.path));
    }
    let programs = node_programs(cluster, slurm.as_ref().ok().copied());
    findings.extend(programs.iter().filter_map(|program| check_prolog(program)));
    findings
}

/// The shared object that a line loads, which may not exist.
pub fn plugin_file(cluster: &Cluster, entry: &Entry) -> PathBuf {
    let mut places = cluster
        .plugin_directories()
        .map(|it| it.join(&entry.plugin));
    places
        .find(|path| path.exists())
        .unwrap_or(entry.plugin.clone())
}

/// Where this program is installed, and so the plugin and the samples too.
fn own_prefix() -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
    prefix.to_owned()
}

/// One of the samples that are installed with this program.
pub fn shared_file(name: &str) -> PathBuf {
    own_prefix().join("share/gpu-affinity").join(name)
}

fn not_loaded(cluster: &Cluster, stack: &Plugstack) -> Diagnosis {
    // The sample's path would be wrong for a tarball that was unpacked elsewhere.
    let plugin = own_prefix().join("lib/gpu-affinity/gpu_affinity.so");
    let line = format!("optional {} default=report", plugin.display());
    let top = stack.path.display();
    let drop_ins = stack.includes.iter().find(|it| it.ends_with("*.conf"));
    let remedy = match drop_ins {
        _ if cluster.is_configless() => format!(
            "add `{line}` to the controller's plugstack.conf; \
             a configless node is not sent the files of an included directory"
        ),
        Some(all) => format!(
            "echo '{line}' >{}",
            all.with_file_name("gpu-affinity.conf").display()
        ),
        None => format!("echo '{line}' >>{top}"),
    };
    let message = format!("neither {top} nor a file that it includes loads gpu_affinity.so");
    Diagnosis::fault(DoctorCheck::Plugstack, message, remedy)
}

fn check_line(entry: &Entry) -> Vec<Diagnosis> {
    let file = entry.file.display();
    let mut findings = Vec::new();
    if entry.required {
        findings.push(Diagnosis::fault(
            DoctorCheck::Required,
            format!(
                "{file} says `required`, so a missing or damaged plugin file would stop slurmd and drain the node"
            ),
            "say `optional`; strict refusals work just the same",
        ));
    }
    match Arguments::parse(&entry.arguments) {
        Err(why) => findings.push(Diagnosis::fault(
            DoctorCheck::Plugstack,
            format!("{file}: {why}"),
            "correct it; until then the plugin does nothing",
        )),
        Ok(arguments) if arguments.disable => findings.push(Diagnosis::advice(
            DoctorCheck::Plugstack,
            format!("{file} says disable=yes, so no task is placed"),
            "take that out to turn the plugin on again",
        )),
        Ok(_) => {}
    }
    findings
}

fn check_plugin(entry: &Entry, file: &Path, slurm: &Result<Release, String>) -> Option<Diagnosis> {
    let path = file.display();
    let releases = match release::of_plugin(file) {
        Ok(releases) => releases,
        Err(why) => {
            let message = format!("{} names {path}: {why}", entry.file.display());
            let remedy = "install the plugin there, or correct the path";
            return Some(Diagnosis::fault(DoctorCheck::Plugstack, message, remedy));
        }
    };
    let built: Vec<String> = releases.iter().map(Release::to_string).collect();
    let built = format!("{path} was built for Slurm {}", built.join(", "));
    match slurm {
        Ok(slurm) if releases.contains(slurm) => None,
        Ok(slurm) => Some(Diagnosis::fault(
            DoctorCheck::Release,
            if releases.iter().all(|it| it < slurm) {
                format!(
                    "{built}, and Slurm {slurm} is later, so jobs run unplaced and strict is refused"
                )
            } else {
                format!("{built}, and Slurm {slurm} will not load it")
            },
            format!("install a package that covers {slurm}, or build with SLURM_VERSION={slurm}"),
        )),
        Err(why) => Some(Diagnosis::advice(
            DoctorCheck::Release,
            format!("{built}; the installed release is unknown: {why}"),
            "compare with `slurmd -V`",
        )),
    }
}

fn check_watcher(plugin: &Path, arguments: &Arguments, site: &Site) -> Option<Diagnosis> {
    let mut tables = site.named_specs().map(Some).chain([None]);
    let is_wanted = tables.any(|words| Settings::resolve(arguments, words, None).workers);
    // A missing plugin is a finding of its own.
    if arguments.disable || !is_wanted || !plugin.exists() {
        return None;
    }
    let lost = "so the workers of torchrun and mpirun are not placed";
    let fault = |what: String, remedy| {
        Some(Diagnosis::fault(
            DoctorCheck::Watcher,
            format!("{what}, {lost}"),
            remedy,
        ))
    };
    let file = match find_watcher(plugin) {
        Ok(file) => file,
        Err(beside) => {
            let remedy = format!(
                "install it as {}, or add workers=off to default=",
                beside.display()
            );
            return fault(
                format!("{WATCHER_FILE} is neither beside the plugin nor in /usr/local/bin"),
                remedy,
            );
        }
    };
    let shown = file.display();
    if fs::metadata(&file).is_ok_and(|it| it.mode() & 0o001 == 0) {
        return fault(
            format!("ordinary users cannot run {shown}"),
            format!("chmod a+rx {shown}"),
        );
    }
    // Root may be running this, so a file that others could have changed is not run.
    permissions(&file).or_else(|| {
        let why = check_version(&file).err()?;
        fault(
            format!("{shown} does not run as {WATCHER_VERSION} ({why})"),
            "install the package again".into(),
        )
    })
}

fn check_version(watcher: &Path) -> std::io::Result<()> {
    let mut child = Child::spawn(Command::new(watcher).arg("--version").env_clear())?;
    let status = child.wait(Duration::from_secs(10))?;
    let said = child.stdout();
    if said.trim() == WATCHER_VERSION {
        Ok(())
    } else {
        Err(std::io::Error::other(format!(
            "it printed {} and ended with {status}",
            quoted(said.trim())
        )))
    }
}

pub fn is_pyxis(entry: &Entry) -> bool {
    let name = entry.plugin.file_name().unwrap_or_default();
    name.to_string_lossy().contains("pyxis")
}

/// The programs that slurmd runs: every match of each pattern, or the pattern itself if nothing matches. If the
/// release is unknown, these are all the programs that any release would run.
pub fn node_programs(cluster: &Cluster, release: Option<Release>) -> Vec<PathBuf> {
    let takes_last_only = release.is_some_and(|it| it < release::SEVERAL_PROLOGS);
    let mut programs = Vec::new();
    for key in [
        "Prolog",
        "Epilog",
        "HealthCheckProgram",
        "TaskProlog",
        "TaskEpilog",
    ] {
        let values = cluster.slurm.iter().rev().filter_map(|it| head(it, key));
        for value in values.take(if takes_last_only { 1 } else { usize::MAX }) {
            let pattern = cluster.path(value);
            let found = glob(&pattern);
            programs.extend(if found.is_empty() {
                vec![pattern]
            } else {
                found
            });
        }
    }
    programs.sort();
    programs.dedup();
    programs
}

fn check_prolog(program: &Path) -> Option<Diagnosis> {
    let target = fs::read_link(program).unwrap_or(program.to_owned());
    if !target.ends_with("gpu-affinity-prolog") {
        return None;
    }
    if fs::metadata(program).is_ok_and(|file| file.is_file() && file.mode() & 0o100 != 0) {
        return permissions(program);
    }
    Some(Diagnosis::fault(
        DoctorCheck::Prolog,
        format!(
            "slurm.conf names {}, which cannot be run; a prolog that cannot be run drains the node",
            program.display()
        ),
        "install it, or take it out of slurm.conf and run `scontrol reconfigure`",
    ))
}

/// Checks the owner and mode of a file that root trusts and every user's srun reads. Other checks report a missing
/// file.
pub fn permissions(path: &Path) -> Option<Diagnosis> {
    let shown = path.display();
    if let Some((part, why)) = check_ownership(path).ok()? {
        let risk = format!(
            "whoever can change {shown} can steer code that runs as root or in other users' jobs"
        );
        return Some(Diagnosis::fault(
            DoctorCheck::Permissions,
            format!("{}: {why}", part.display()),
            risk,
        ));
    }
    if fs::metadata(path).ok()?.mode() & 0o004 != 0 {
        return None;
    }
    let message = format!("ordinary users cannot read {shown}");
    Some(Diagnosis::fault(
        DoctorCheck::Permissions,
        message,
        format!("chmod a+r {shown}"),
    ))
}

//! Programs from conda-forge, for tests that want one that Debian lacks.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

/// The prefix of a cached environment with these packages. Without `micromamba`, says that `test`
/// was skipped and gives `None`.
pub fn environment(test: &str, packages: &[&str]) -> Option<PathBuf> {
    let home = || PathBuf::from(std::env::var_os("HOME").expect("HOME")).join(".cache");
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    let name = packages.join("+").replace('=', "-");
    let prefix = cache.join("gpu-affinity-lab/conda").join(&name);
    fs::create_dir_all(prefix.with_file_name("")).expect("a writable cache");
    let lock =
        File::create(prefix.with_file_name(format!("{name}.lock"))).expect("a writable cache");
    rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive).expect("flock");
    if prefix.join("done").exists() {
        return Some(prefix);
    }
    // What an interrupted run left would make micromamba refuse the directory.
    let _ = fs::remove_dir_all(&prefix);
    let created = Command::new("micromamba")
        .args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "-c",
            "conda-forge",
            "-p",
        ])
        .arg(&prefix)
        .args(packages)
        .status();
    let Ok(status) = created else {
        let _ = writeln!(
            std::io::stderr(),
            "{test}: skipped, since micromamba is not installed"
        );
        return None;
    };
    assert!(status.success(), "micromamba cannot install {packages:?}");
    fs::write(prefix.join("done"), "").expect("a writable cache");
    Some(prefix)
}

//! Small services of the machine that runs the lab.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use gpu_affinity_testkit::docs::workspace;
use rustix::fs::{FlockOperation, flock};

/// Prints a line at once, past the test harness's capture.
pub fn say(line: impl AsRef<str>) {
    let _ = std::io::stderr().write_all(format!("{}\n", line.as_ref()).as_bytes());
}

/// Runs a command on the host, and panics if it fails.
#[track_caller]
pub fn check(command: &mut Command) {
    let status = command.status();
    assert!(
        matches!(status, Ok(status) if status.success()),
        "{command:?}: {status:?}"
    );
}

/// An environment variable that is set and not empty.
pub(crate) fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Cargo's target directory.
pub(crate) fn target() -> PathBuf {
    workspace().join(setting("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Keeps other threads and processes out of `dir` until the result is dropped.
pub(crate) fn lock(dir: &Path) -> File {
    flocked(dir, FlockOperation::LockExclusive).expect("flock")
}

/// Like [`lock`], or `None` if it is held.
pub(crate) fn try_lock(dir: &Path) -> Option<File> {
    flocked(dir, FlockOperation::NonBlockingLockExclusive)
}

fn flocked(dir: &Path, operation: FlockOperation) -> Option<File> {
    fs::create_dir_all(dir).unwrap_or_else(|error| panic!("{}: {error}", dir.display()));
    let file = File::open(dir).expect("the directory just made");
    flock(&file, operation).ok().map(|()| file)
}

/// Runs a command on the host for its standard output, and panics if it fails.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// Packs the contents of `dir` for the guest, where one large read is far cheaper than many small.
pub(crate) fn pack(dir: &Path, archive: PathBuf) {
    let mut tar = Command::new("tar");
    check(
        tar.arg("--mode=u=rwX,go=rX")
            .arg("-cf")
            .arg(archive)
            .arg("-C")
            .arg(dir)
            .arg("."),
    );
}

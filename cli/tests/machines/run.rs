//! Runs the program as a user does.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-affinity");

/// The program, with words that hold no spaces and an empty environment.
pub fn command(node: &Path, words: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .env_clear()
        .args(words.split(' '))
        .arg("--node")
        .arg(node);
    if !words.contains("--config") {
        // Not the TOML of the machine that runs the tests.
        command.arg("--config").arg(data("empty.toml"));
    }
    command
}

pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/machines/data")
        .join(name)
}

/// The stdout of a command that must succeed.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8(stdout).unwrap()
}

/// The stderr of a command that must exit with this code and print nothing else.
#[track_caller]
pub fn stderr(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{command:?}: {stderr}");
    assert_eq!(output.stdout, b"");
    stderr
}

#[track_caller]
pub fn text(node: &Path, words: &str) -> String {
    stdout(&mut command(node, words))
}

#[track_caller]
pub fn json(node: &Path, words: &str) -> Value {
    serde_json::from_str(&text(node, &format!("{words} --json"))).unwrap()
}

/// The same with a TOML.
#[track_caller]
pub fn json_with(node: &Path, toml: &str, words: &str) -> Value {
    let config = file(toml.as_bytes());
    json(
        node,
        &format!("{words} --config {}", config.path().display()),
    )
}

/// One field of each item, with lists joined by commas and `-` for null.
#[track_caller]
pub fn each(items: &Value, pointer: &str) -> Vec<String> {
    fn plain(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
            Value::Null => "-".into(),
            other => other.to_string(),
        }
    }
    let field = |item: &Value| plain(item.pointer(pointer).unwrap_or(&Value::Null));
    items.as_array().unwrap().iter().map(field).collect()
}

/// One field of each task of a plan.
#[track_caller]
pub fn tasks(plan: &Value, pointer: &str) -> Vec<String> {
    each(&plan["tasks"], pointer)
}

pub fn file(contents: &[u8]) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents).unwrap();
    file
}

pub fn capture(node: &Path) -> tempfile::NamedTempFile {
    let archive = file(b"");
    text(node, &format!("capture {}", archive.path().display()));
    archive
}

/// What hwloc makes of a tree.
pub fn lstopo(tree: &Path) -> String {
    let mut lstopo = Command::new("lstopo-no-graphics");
    // The other back ends would mix in the machine that runs the tests.
    lstopo.env("HWLOC_COMPONENTS", "linux,stop");
    stdout(
        lstopo
            .args(["--whole-io", "--of", "xml", "--input"])
            .arg(tree),
    )
}

/// Writes past the test harness, which hides what a passing test prints.
pub fn skipped(why: &str) {
    let test = std::thread::current().name().unwrap_or("").to_owned();
    let line = format!("SKIPPED {test}: {why}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Puts a file into a tree.
pub fn put(tree: &Path, path: &str, contents: &str) {
    let path = tree.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

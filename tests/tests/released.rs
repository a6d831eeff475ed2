//! What was written against the released core library still compiles against this one.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use gpu_affinity_testkit::docs::workspace;

const RELEASED: &str = "a1b05891a363fde9dbc0d69b50ba4fffafe434a7";

/// A `use` of every item that the released library's modules export.
fn every_export(src: &Path) -> String {
    let mut uses = String::from("//! Every released name.\n#![allow(unused_imports)]\n");
    let lib = fs::read_to_string(src.join("lib.rs")).unwrap();
    for module in lib
        .lines()
        .filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';'))
    {
        let text = fs::read_to_string(src.join(module).join("mod.rs"))
            .or_else(|_| fs::read_to_string(src.join(format!("{module}.rs"))))
            .unwrap();
        for item in text.split("\npub ").skip(1) {
            let (kind, rest) = item.split_once(' ').unwrap();
            let names = match kind {
                "use" => rest.split_once(';').unwrap().0.rsplit("::").next().unwrap(),
                _ => rest
                    .split(|c: char| !c.is_alphanumeric() && c != '_')
                    .next()
                    .unwrap(),
            };
            uses += &format!("const _: () = {{ use gpu_affinity_core::{module}::{names}; }};\n");
        }
    }
    assert!(
        uses.contains("step::Briefing;") && uses.contains("bind::apply;"),
        "{uses}"
    );
    uses
}

#[test]
fn the_released_programs_and_tests_compile() {
    let shell = |script: &str, directory: &Path| {
        let mut bash = Command::new("bash");
        bash.args(["-o", "pipefail", "-c", script])
            .arg(directory)
            .current_dir(workspace());
        bash.output().unwrap().status.success()
    };
    let place = Path::new(env!("CARGO_TARGET_TMPDIR")).join("released");
    let tree = place.join("tree");
    if !shell(&format!("git cat-file -e {RELEASED}"), &tree) {
        let skipped = "SKIPPED the_released_programs_and_tests_compile: this checkout lacks the released commit\n";
        return std::io::stderr().write_all(skipped.as_bytes()).unwrap();
    }
    assert!(shell(
        &format!(r#"rm -rf "$0" && mkdir -p "$0" && git archive {RELEASED} | tar -xC "$0""#),
        &tree
    ));
    fs::write(
        tree.join("tests/tests/exports.rs"),
        every_export(&tree.join("src")),
    )
    .unwrap();
    assert!(shell(r#"rm -r "$0/src" && cp -r src "$0""#, &tree));

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "check",
        "--quiet",
        "--workspace",
        "--exclude",
        "gpu-affinity-core",
        "--all-targets",
    ]);
    let output = cargo
        .current_dir(&tree)
        .env("CARGO_TARGET_DIR", place.join("target"))
        .env("RUSTFLAGS", "--cap-lints=allow")
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

//! Builds the product as it ships, so that it runs in every guest.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use crate::host::{check, lock, say, setting, workspace};
use crate::{Release, image};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// The C library of the oldest guest.
const GUEST_GLIBC: [u32; 2] = [2, 36];
const FILES: [&str; 5] = [
    "libgpu_affinity.so",
    "gpu-affinity",
    "gpu-affinity-prolog",
    "lab-agent",
    "probe",
];

/// A directory with the plugin for `release`, the two programs and the lab's own, named as cargo
/// names them. They are built once a process.
pub fn artefacts(release: Release) -> PathBuf {
    static BUILT: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
    BUILT[release as usize]
        .get_or_init(|| build(release))
        .clone()
}

fn build(release: Release) -> PathBuf {
    let target = workspace().join(setting("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let _lock = lock(&target.join("lab"));
    let profile = setting("LAB_PROFILE").unwrap_or("release".into());
    say(format!("lab: building for Slurm {release} ({profile})"));

    let mut cargo = Command::new(env!("CARGO"));
    // A test inherits its own package's variables, which would make build scripts run again.
    for (name, _) in std::env::vars_os() {
        let inherited = [
            "CARGO_PKG_",
            "CARGO_MANIFEST_",
            "CARGO_BIN_",
            "LD_LIBRARY_PATH",
        ];
        if inherited
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
        .current_dir(workspace())
        .env("SLURM_VERSION", release.to_string());
    cargo.args(["build", "--workspace", "--profile", &profile]);
    let mut built = target.clone();
    if host_glibc()[..] > GUEST_GLIBC[..] {
        link_against_bookworm(&mut cargo);
        built.push(TARGET);
    }
    check(&mut cargo);

    built.push(if profile == "dev" { "debug" } else { &profile });
    let kept = target.join("lab").join(release.to_string());
    fs::create_dir_all(&kept).expect("a writable target directory");
    for file in FILES {
        fs::copy(built.join(file), kept.join(file)).unwrap_or_else(|e| panic!("{file}: {e}"));
    }
    kept
}

fn host_glibc() -> Vec<u32> {
    let output = Command::new("getconf")
        .arg("GNU_LIBC_VERSION")
        .output()
        .expect("getconf");
    let text = String::from_utf8_lossy(&output.stdout);
    text.trim()
        .split([' ', '.'])
        .filter_map(|part| part.parse().ok())
        .collect()
}

/// With `--target`, the flags spare build scripts, which run on the host.
fn link_against_bookworm(cargo: &mut Command) {
    let root = image::part("sysroot", "bookworm").join("root");
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let flags = [
        format!("-Clink-arg=--sysroot={}", root.display()),
        format!("-Clink-arg=-B{}", libraries.display()),
        format!("-Lnative={}", libraries.display()),
    ];
    cargo
        .args(["--target", TARGET])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("PKG_CONFIG_SYSROOT_DIR", &root)
        .env("PKG_CONFIG_LIBDIR", libraries.join("pkgconfig"));
}

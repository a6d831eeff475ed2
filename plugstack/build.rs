//! Settles which Slurm release the plugin is for. Slurm loads only a plugin built for its own.

use std::process::Command;
use std::{env, fs};

const NEWEST_TESTED: (u32, u32) = (24, 11);

fn main() {
    println!("cargo::rerun-if-env-changed=SLURM_VERSION");
    let (major, minor) = match env::var("SLURM_VERSION").ok().filter(|text| !text.is_empty()) {
        Some(text) => release(&text).unwrap_or_else(|| panic!("SLURM_VERSION={text:?} is not a release such as 24.11")),
        None => installed().unwrap_or_else(|| {
            let (major, minor) = NEWEST_TESTED;
            println!("cargo::warning=no Slurm is installed and SLURM_VERSION is not set: building for {major}.{minor:02}");
            NEWEST_TESTED
        }),
    };
    let out = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(
        format!("{out}/slurm_version.rs"),
        format!("{:#x}", major << 16 | minor << 8),
    )
    .expect("OUT_DIR is writable");
}

/// From `24.11` or `24.11.5`.
fn release(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text
        .split('.')
        .map(|number| number.parse::<u8>().ok().map(u32::from));
    Some((numbers.next()??, numbers.next()??))
}

fn installed() -> Option<(u32, u32)> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories: Vec<_> = env::split_paths(&path)
        .chain(["/usr/sbin".into()])
        .collect();
    // slurmd comes first because it answers without a slurm.conf.
    let programs = ["slurmd", "srun"].into_iter().flat_map(|name| {
        directories
            .iter()
            .map(move |directory| directory.join(name))
    });
    programs
        .filter(|program| program.is_file())
        .find_map(|program| {
            let output = Command::new(&program).arg("-V").output().ok()?;
            println!("cargo::rerun-if-changed={}", program.display());
            String::from_utf8_lossy(&output.stdout)
                .split_whitespace()
                .find_map(release)
        })
}

//! Links the plugin so that it loads quickly, since srun and slurmstepd each load it for every step.

use std::env;
use std::process::Command;

/// Before glibc 2.34 these hold `dlsym` and the locks, and Slurm has loaded both. Since then they
/// are empty, and loading them takes as long as loading the plugin. So the plugin names neither.
const LEFT_TO_SLURM: [&str; 2] = ["libpthread.so.0", "libdl.so.2"];

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    println!("cargo::rerun-if-env-changed=GPU_AFFINITY_PORTABLE_BUILD");
    // Slurm unloads its plugins just before it exits, and it is quicker to leave that to the exit.
    let mut arguments = vec!["-Wl,-z,nodelete".to_owned()];
    // The rest relies on the linker that `scripts/build-portable` pins.
    if env::var_os("GPU_AFFINITY_PORTABLE_BUILD").is_some() {
        let layout = format!("{}/layout.ld", from_cargo("CARGO_MANIFEST_DIR"));
        arguments.extend(["-T".into(), layout, "-Wl,--as-needed".into()]);
        // Of two libraries with one name it reads only the first, and it drops one that is unused.
        arguments.extend(LEFT_TO_SLURM.map(empty_library));
    }
    for argument in arguments {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
}

/// Makes a library of this name that defines nothing, and returns its path.
fn empty_library(name: &str) -> String {
    let path = format!("{}/{name}", from_cargo("OUT_DIR"));
    let linked = Command::new(from_cargo("RUSTC_LINKER"))
        .args(["-shared", "-nostdlib", &format!("-Wl,-soname,{name}")])
        .args(["-o", &path, "-x", "c", "/dev/null"])
        .status();
    assert!(
        linked.as_ref().is_ok_and(|status| status.success()),
        "cannot make {path}: {linked:?}"
    );
    path
}

fn from_cargo(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

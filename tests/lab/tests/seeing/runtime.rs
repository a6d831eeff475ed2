//! The stand-in for CUDA and HIP, in the guest.

use std::fs;
use std::process::Command;

use gpu_affinity_lab::Guest;
use gpu_affinity_lab::host::check;
use gpu_affinity_testkit::docs::workspace;

/// Installs it as CUDA, and returns the shell that makes `bench` find it, with the node's GPUs.
pub fn install(guest: &Guest) -> String {
    let directory = tempfile::tempdir().unwrap();
    let library = directory.path().join("runtime.so");
    let source = workspace().join("cli/tests/seeing/runtime.c");
    // As C17, so that a newer host does not pick a version of sscanf that the guest lacks.
    let options = ["-shared", "-fPIC", "-std=c17", "-o"];
    check(Command::new("cc").args(options).arg(&library).arg(source));
    guest.put(
        "/tmp/runtime/libcuda.so.1",
        fs::read(library).unwrap(),
        0o755,
    );
    let machine = guest.machine();
    let gpus = machine.gpus().into_iter();
    let listed: Vec<_> = gpus
        .map(|gpu| format!("{}={}", gpu.address, gpu.numa.unwrap()))
        .collect();
    format!(
        "export LD_LIBRARY_PATH=/tmp/runtime STAND_IN_GPUS='{}'\n",
        listed.join(" ")
    )
}

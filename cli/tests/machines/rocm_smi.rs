//! AMD discovery against librocm-smi. The library reads only `/sys`, so it runs in a mount
//! namespace of its own with the tree mounted there.

use std::process::Command;

use gpu_affinity_testkit::machines;

use crate::fleet;
use crate::run::{self, each};

#[test]
fn bus_ids_and_numa_nodes_agree_with_rocm_smi() {
    if !std::path::Path::new("/usr/include/rocm_smi/rocm_smi.h").exists() {
        return run::skipped("librocm-smi-dev is not installed");
    }
    let private = |script: &str| {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-ec", script, "sh"]);
        unshare
    };
    if !private("mount -t tmpfs none /dev/shm")
        .output()
        .is_ok_and(|output| output.status.success())
    {
        return run::skipped("this user may not make a mount namespace");
    }
    let build = tempfile::tempdir().unwrap();
    let reader = build.path().join("reader");
    run::stdout(
        Command::new("cc")
            .arg(run::data("rocm_smi.c"))
            .arg("-lrocm_smi64")
            .arg("-o")
            .arg(&reader),
    );

    for machine in [
        machines::mi250(),
        machines::frontier(),
        machines::lab_sparse_amd(),
        fleet::mi300a(1),
    ] {
        let tree = machine.tree();
        // The library keeps its locks in /dev/shm.
        let mut theirs =
            private(r#"mount -t tmpfs none /dev/shm; mount --bind "$1/sys" /sys; exec "$2""#);
        let theirs = run::stdout(theirs.arg(tree.path()).arg(&reader));
        let mut theirs: Vec<&str> = theirs.lines().collect();
        theirs.sort_unstable();

        let gpus = &run::json(tree.path(), "topo")["gpus"];
        let ours = each(gpus, "/id").into_iter().zip(each(gpus, "/numa"));
        assert_eq!(
            ours.map(|(id, numa)| format!("{id} {numa}"))
                .collect::<Vec<_>>(),
            theirs
        );
        assert_eq!(theirs.len(), machine.gpus().len());
    }
}

//! The trees are checked by an independent reader, so that the other tests stand on firm ground.

use std::path::Path;
use std::process::Command;

use gpu_affinity_testkit::{cpulist, machines};

fn hwloc_calc(root: &Path, arguments: &str) -> String {
    let output = Command::new("hwloc-calc")
        .arg("--input")
        .arg(root)
        .args(arguments.split(' '))
        .env("HWLOC_COMPONENTS", "-pci")
        .output()
        .expect("hwloc-calc, which `make quick` installs");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

#[test]
fn hwloc_reads_a_dgx_a100_as_its_owner_reported_it() {
    let tree = machines::dgx_a100().tree();
    let calc = |arguments| hwloc_calc(tree.path(), arguments);
    assert_eq!(calc("--number-of l3cache all"), "32");
    assert_eq!(calc("--number-of l2cache all"), "128");
    let cpus = calc("--physical-output --intersect pu pci=0000:07:00.0");
    assert_eq!(cpulist::parse(&cpus), cpulist::parse("48-63,176-191"));
    assert_eq!(calc("--physical-output --intersect numa os=mlx5_4"), "7");
}

#[test]
fn hwloc_finds_frontiers_gcds_no_nearer_than_their_numa_node() {
    let tree = machines::frontier().tree();
    let cpus = hwloc_calc(
        tree.path(),
        "--physical-output --intersect pu os=renderD128",
    );
    assert_eq!(cpulist::parse(&cpus), cpulist::parse("48-63,112-127"));
}

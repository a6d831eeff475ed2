//! lstopo exports as people make them: in the old format, inside a job, and of odd machines.

use std::path::Path;
use std::process::Command;

use gpu_affinity_testkit::{Cpus, Machine, machines, nvidia};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::fleet;
use crate::run::{self, each, json};

/// What lstopo writes with these options, for a tree or for another export.
fn export(input: &Path, options: &str) -> NamedTempFile {
    let mut lstopo = Command::new("lstopo-no-graphics");
    if input.is_dir() {
        lstopo.env("HWLOC_COMPONENTS", "linux,stop");
    }
    lstopo.args(["--whole-io", "--of", "xml", "--input"]);
    let xml = run::stdout(lstopo.arg(input).args(options.split_whitespace()));
    run::file(xml.as_bytes())
}

/// What both a tree and its export tell.
fn placement(node: &Path) -> Vec<Vec<String>> {
    let plan = json(node, "plan --gpu-affinity auto,mem=bind");
    let fields = ["/gpus", "/cpus", "/memory/nodes", "/nics", "/locality"];
    fields.map(|field| run::tasks(&plan, field)).into()
}

#[test]
fn version_1_gives_the_plan_of_the_machine() {
    for machine in [
        machines::dgx_a100(),
        machines::frontier(),
        fleet::grace_hopper(),
        fleet::memoryless(),
        fleet::power9(),
    ] {
        let tree = machine.tree();
        let old = export(tree.path(), "--export-xml-flags 1");
        assert_eq!(placement(old.path()), placement(tree.path()));
        let numa = |node: &Path| -> Value { json(node, "topo")["numa"].take() };
        assert!(numa(tree.path()).is_array());
        assert_eq!(numa(old.path()), numa(tree.path()));
    }
}

#[test]
fn a_gpu_in_a_wide_pci_domain_keeps_its_place_in_pci_order() {
    let tree = machines::lab_sparse_nvidia().tree();
    let xml = run::lstopo(tree.path());
    let mut expected = each(&json(tree.path(), "topo")["gpus"], "/id");
    let first = expected.remove(0);
    expected.push(format!("1{first}"));
    let wide = run::file(xml.replace(&first, &format!("1{first}")).as_bytes());
    assert_eq!(each(&json(wide.path(), "topo")["gpus"], "/id"), expected);
}

/// Two sockets of four cores of two threads, each socket a NUMA node with a GPU.
fn two_sockets() -> Machine {
    let layout = Cpus {
        sockets: 2,
        ..Cpus::default()
    };
    Machine::new(layout)
        .host_bridge("0000:10", Some(0), [nvidia(0)])
        .host_bridge("0000:90", Some(1), [nvidia(1)])
}

/// Puts lstopo into a job's cgroup, as far as it reads that from the tree.
fn confine(tree: &Path, cpus: &str, numa_nodes: &str) {
    let job = "/system.slice/slurmstepd.scope/job_7";
    let mounts = "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n";
    run::put(tree, "proc/mounts", mounts);
    run::put(tree, "proc/self/cpuset", &format!("{job}\n"));
    run::put(tree, "sys/fs/cgroup/cgroup.controllers", "cpuset\n");
    for (name, list) in [("cpus", cpus), ("mems", numa_nodes)] {
        let path = format!("sys/fs/cgroup{job}/cpuset.{name}.effective");
        run::put(tree, &path, &format!("{list}\n"));
    }
}

#[test]
fn an_export_made_inside_a_job_says_so_and_its_remedy_gives_the_whole_machine() {
    for (cpus, numa_nodes) in [("4-5", "0-1"), ("4-5", "1"), ("0,4", "0-1")] {
        let tree = two_sockets().tree();
        confine(tree.path(), cpus, numa_nodes);
        let part = export(tree.path(), "");
        for words in ["topo", "plan", "plan --gpu-affinity strict"] {
            let output = run::command(part.path(), words).output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
            assert!(
                text.contains("holds only part of the machine")
                    && text.contains("`lstopo --whole-io --whole-system FILE.xml`")
                    && !text.contains("firmware")
                    && !text.contains("[devices]"),
                "CPUs {cpus}, NUMA nodes {numa_nodes}: {text}"
            );
        }
        let whole = export(tree.path(), "--whole-system");
        assert_eq!(json(whole.path(), "plan"), json(tree.path(), "plan"));
    }
}

#[test]
fn offline_cpus_and_hidden_locality_are_not_taken_for_a_job() {
    for machine in [two_sockets().offline(8..16), fleet::azure()] {
        let whole = export(machine.tree().path(), "");
        assert!(!run::text(whole.path(), "plan").contains("only part"));
    }
}

/// A cgroup never lists a NUMA node without memory, not even the root's.
#[test]
fn a_numa_node_without_memory_is_read_or_its_absence_is_explained() {
    let mut machine = two_sockets();
    machine.numa[1].memory = false;
    let tree = machine.tree();
    confine(tree.path(), "0-15", "0");
    let plain = export(tree.path(), "");
    let error = run::stderr(&mut run::command(plain.path(), "topo"), 2);
    assert!(
        error.contains("leaves out the NUMA node of CPU 4") && error.contains("--whole-system")
    );

    for options in ["--whole-system", "--whole-system --export-xml-flags 1"] {
        let numa = &json(export(tree.path(), options).path(), "topo")["numa"];
        assert_eq!(each(numa, "/cpus"), ["0-3,8-11", "4-7,12-15"]);
        assert_eq!(each(numa, "/memory"), ["true", "false"]);
    }
}

#[test]
fn an_export_tells_of_ports_on_different_subnets() {
    let tree = machines::lab_sparse_nvidia().tree();
    let notes = || json(export(tree.path(), "").path(), "topo")["notes"].to_string();
    assert!(!notes().contains("subnets"));
    let gid = "fe80:0000:0000:0001:b8e9:2403:0000:0001\n";
    run::put(
        tree.path(),
        "sys/class/infiniband/mlx5_1/ports/1/gids/0",
        gid,
    );
    assert!(notes().contains("subnets"));
}

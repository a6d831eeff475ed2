//! Discovery on a real kernel's sysfs, against hwloc in the same guest.

use gpu_affinity_lab::{Case, Guest, cases};
use serde_json::Value;

pub fn cases() -> Vec<Case> {
    cases![discovery_agrees_with_hwloc]
}

fn discovery_agrees_with_hwloc(guest: &Guest) {
    let json = |command: &str| -> Value {
        serde_json::from_str(&guest.user(command).ok().stdout).unwrap()
    };
    guest.user("lstopo-no-graphics --whole-io --force /tmp/node.xml && gpu-affinity capture /tmp/node.tar.gz").ok();
    let (live, hwloc) = (
        json("gpu-affinity topo --json"),
        json("gpu-affinity topo --json --node /tmp/node.xml"),
    );
    for key in ["numa", "nics", "matrix"] {
        assert_eq!(live[key], hwloc[key], "{key}");
    }

    // Once more without this project's reader of exports on hwloc's side.
    let gpus = live["gpus"].as_array().unwrap();
    assert_eq!(gpus.len(), guest.machine().gpus().len());
    for gpu in gpus {
        let place = format!("pci={}", gpu["id"].as_str().unwrap());
        let theirs = guest
            .user(&format!(
                "hwloc-calc --input /tmp/node.xml --physical-output --intersect pu {place}"
            ))
            .ok();
        let parse = gpu_affinity_testkit::cpulist::parse;
        assert_eq!(
            parse(gpu["cpus"].as_str().unwrap()),
            parse(theirs.stdout.trim()),
            "{place}"
        );
    }

    let plan = json("gpu-affinity plan --gpu-affinity strict --json");
    for node in ["/tmp/node.xml", "/tmp/node.tar.gz"] {
        assert_eq!(
            json(&format!(
                "gpu-affinity plan --gpu-affinity strict --json --node {node}"
            )),
            plan,
            "{node}"
        );
    }
}

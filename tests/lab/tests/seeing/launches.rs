//! `jobs` with a stand-in driver, on the launch styles that the watcher is tested with.

use std::collections::BTreeSet;

use gpu_affinity_lab::{Case, Guest};
use gpu_affinity_testkit::{cpulist, machines};
use serde_json::{Value, json};

use crate::jobs::locality;
use crate::json;
use crate::styles::{self, REVERSED, SPAWN, Style, Until, WHOLE_NODE, Worker};

const NVML: &str = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plugin {
    On,
    Off,
    Absent,
}

pub fn case(style: Style, plugin: Plugin) -> Case {
    Case::new(
        format!("launches: {plugin:?}: {}", style.name),
        move |guest| {
            let workers = start(guest, &style, plugin);
            let found = agrees(guest, "gpu-affinity jobs --json", &workers, "driver");
            if style.name == REVERSED.name {
                let verdict = if plugin == Plugin::On { "local" } else { "far" };
                assert_eq!(found["jobs"][0]["verdict"], verdict, "{found:#}");
            }
            if !style.needs_driver {
                let hidden = format!(
                    "unshare -m sh -c 'mount --bind /dev/null {NVML} && gpu-affinity jobs --json'"
                );
                agrees(guest, &hidden, &workers, "variables");
            }
        },
    )
}

/// Leaves the job running, and returns what its workers read from `/proc`.
fn start(guest: &Guest, style: &Style, plugin: Plugin) -> Vec<Worker> {
    let (option, until) = match plugin {
        Plugin::On if style.options == WHOLE_NODE => ("--gpu-affinity=near", Until::Near),
        // On a shared node, the job may have no near CPU.
        Plugin::On => ("--gpu-affinity=near", Until::Rounds),
        Plugin::Off => ("--gpu-affinity=off", Until::Started),
        Plugin::Absent => {
            guest.configure(|site| site.plugstack(""));
            ("", Until::Started)
        }
    };
    styles::prepare(guest, style.workers, until, true);
    guest.put(
        "/tmp/style.sh",
        format!("#!/bin/bash\n{}\n", style.script),
        0o755,
    );
    let (options, reported) = (style.options, ".".repeat(style.workers));
    let script = format!(
        "cd /run/lab/gpu && : >hold && sbatch {options} {option} -o /dev/null /tmp/style.sh &&
        until [[ -e reported && $(<reported) = {reported} ]]; do sleep 0.5; done"
    );
    guest.user(&script).ok();
    styles::reports(guest)
}

#[track_caller]
fn agrees(guest: &Guest, command: &str, workers: &[Worker], evidence: &str) -> Value {
    let (found, machine) = (json(&guest.root(command).ok()), guest.machine());
    let expected = |worker: &Worker| {
        let gpus: Vec<_> = worker
            .gpus
            .iter()
            .map(|&gpu| machine.gpus()[gpu].address.to_string())
            .collect();
        let cpus = cpulist::format(&(&worker.cpus | &worker.thread_cpus));
        // The one style with two GPUs has them on one NUMA node.
        let locality = locality(&machine, *worker.gpus.first().unwrap(), &cpus);
        json!([worker.pid, gpus, cpus, locality, evidence]).to_string()
    };
    let seen = |row: &Value| {
        json!(["pid", "gpus", "cpus", "locality", "evidence"].map(|key| &row[key])).to_string()
    };
    let rows = found["processes"].as_array().unwrap();
    assert_eq!(
        rows.iter().map(seen).collect::<BTreeSet<_>>(),
        workers.iter().map(expected).collect(),
        "{command}"
    );
    found
}

pub fn a_user_asks_the_driver_from_a_login_node(guest: &Guest) {
    let workers = start(guest, &SPAWN, Plugin::On);
    let remote =
        "srun --jobid=$(squeue -ho %i) --overlap --ntasks-per-node=1 gpu-affinity jobs --json";
    let found = agrees(
        guest,
        &format!("runuser -u alice -- sh -c 'cd; {remote}'"),
        &workers,
        "driver",
    );
    assert_eq!(found["jobs"][0]["verdict"], "local");
}

pub fn a_driver_that_hangs_leaves_the_variables(guest: &Guest) {
    let workers = start(guest, &REVERSED, Plugin::Absent);
    let found = agrees(
        guest,
        ": >/run/lab/gpu/hang; gpu-affinity jobs --json",
        &workers,
        "variables",
    );
    assert!(
        found["notes"][0].as_str().unwrap().contains("no answer"),
        "{found}"
    );
}

pub fn amds_driver_names_the_gpus(guest: &Guest) {
    guest.configure(|site| site.machine(machines::lab_sparse_amd()));
    let workers = start(guest, &SPAWN, Plugin::Absent);
    agrees(guest, "gpu-affinity jobs --json", &workers, "driver");
}

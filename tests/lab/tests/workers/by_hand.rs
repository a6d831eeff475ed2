//! Scripts that bind by hand end with exactly the CPUs that they have under Slurm alone.

use gpu_affinity_lab::{Case, Guest, cases};

use crate::styles::{self, Style, Until};
use crate::{NEAR, cpus};

/// `numactl -C` fails outside its mask, and the pause gives a watcher time to narrow that.
const WRAPPER: &str = r#"#!/bin/bash
rank=${LOCAL_RANK:-$OMPI_COMM_WORLD_LOCAL_RANK}
[ "$1" = -N ] || worker rounds 5
exec numactl "$1" "$rank" worker
"#;

pub fn cases() -> Vec<Case> {
    let scripts = [
        (
            "numactl in a wrapper",
            "worker launch LOCAL_WORLD_SIZE /tmp/wrapper -C",
        ),
        (
            "numactl under mpirun",
            "mpirun.openmpi -np 4 /tmp/wrapper -N",
        ),
        (
            "mpirun's --bind-to",
            "mpirun.openmpi -np 4 --map-by numa --bind-to numa worker",
        ),
        (
            "taskset around the launcher",
            "taskset -c 0-3,8-11 worker launch LOCAL_WORLD_SIZE worker",
        ),
        (
            "the program itself",
            "worker launch LOCAL_WORLD_SIZE worker bind=9",
        ),
        (
            "srun's --cpu-bind",
            "srun --cpu-bind=mask_cpu:3,c,300,c00 bash -c 'CUDA_VISIBLE_DEVICES=$((3-SLURM_LOCALID)) exec worker'",
        ),
    ];
    let case = |(name, script)| {
        Case::new(format!("by hand: {name}"), move |guest| {
            stands(guest, script)
        })
    };
    let mut cases: Vec<Case> = scripts.into_iter().map(case).collect();
    cases.extend(cases![a_thread_that_keeps_moving_back_is_left_alone]);
    cases
}

fn stands(guest: &Guest, script: &'static str) {
    let style = Style::new("", script);
    guest.put("/tmp/wrapper", WRAPPER, 0o755);
    let (job, watched) = styles::run(guest, &style, NEAR, Until::Rounds);
    guest.configure(|site| site.plugstack(""));
    let (_, alone) = styles::run(guest, &style, "", Until::Started);
    assert_eq!(cpus(&watched), cpus(&alone), "{job}");
    let machine = guest.machine();
    assert!(
        !alone.iter().all(|worker| worker.is_local(&machine)),
        "nothing to correct: {alone:?}"
    );
}

fn a_thread_that_keeps_moving_back_is_left_alone(guest: &Guest) {
    let style = Style::new("", "CUDA_VISIBLE_DEVICES=2 worker undo=100").alone();
    let (job, workers) = styles::run(guest, &style, NEAR, Until::Rounds);
    assert_eq!(
        (cpus(&workers).as_str(), workers[0].undone),
        ("0-15", 4),
        "{job}"
    );
}

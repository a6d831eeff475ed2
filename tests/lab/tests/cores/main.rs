//! Which of its job's cores each step gets under real Slurm, judged by the tasks' own `/proc`.
//!
//! On the usual node, GPUs 0-1 are next to CPUs 12-15 and GPUs 2-3 next to 4-7.

mod admin;
mod allocator;
mod near;
mod race;
mod remedies;

use std::time::Duration;

use gpu_affinity_lab::judge::HOLD;
use gpu_affinity_lab::{Boot, Guest, Output, User, cases, disjoint};
use gpu_affinity_testkit::cpulist;

/// Shell, after `HOLD`. `start NAME FLAGS` starts a step and waits until all its tasks run; `launch`
/// does not wait, and `up NAME...` does that later. `end NAME...` ends steps, and `finish` all.
/// `released NAME` waits until Slurm's controller knows of the end.
const STEPS: &str = r#"
declare -A sruns
task='probe $0; : >$0.$SLURM_PROCID.up; : >$0.of.$SLURM_STEP_NUM_TASKS; until [ -e $0.end ]; do read -rt 0.5 <>idle; done; :'
launch() { srun -J "$1" "${@:2}" bash -c "$task" "$1" & sruns[$1]=$!; }
is_up() { local up=($1.*.up); [ -e $1.of.${#up[@]} ]; }
up() { for name; do until is_up $name || ! kill -0 ${sruns[$name]} 2>/dev/null; do read -rt 0.3 <>idle; done; done; }
start() { launch "$@"; up $1; }
end() { for name; do : >$name.end; done; for name; do wait ${sruns[$name]}; echo "$name exited $?"; unset "sruns[$name]"; done; }
released() { while [[ $'\n'$(squeue -hs -o %j)$'\n' == *$'\n'$1$'\n'* ]]; do :; done; }
finish() { end "${!sruns[@]}"; }
"#;

/// A batch job that holds the node and its four GPUs, and must end well.
#[track_caller]
fn whole_job(guest: &Guest, user: User, script: &str) -> Output {
    let script = format!("#!/bin/bash\n{HOLD}{STEPS}{script}\nfinish\n");
    guest.put("/tmp/job.sh", script, 0o755);
    let command = "lab-batch --exclusive --gpus=4 /tmp/job.sh";
    guest.run(user, command, Duration::from_secs(3600)).ok()
}

/// The CPUs of the tasks with this label, together.
fn cpus_of(job: &Output, label: &str) -> String {
    let tasks = job.tasks().into_iter().filter(|task| task.label == label);
    cpulist::format(&tasks.flat_map(|task| task.cpus).collect())
}

/// Each of these steps ran, and no two of their tasks share a CPU.
#[track_caller]
fn apart(job: &Output, labels: &[&str]) {
    let mut tasks = job.tasks();
    tasks.retain(|task| labels.contains(&task.label.as_str()));
    let ran = |label: &&str| tasks.iter().any(|task| task.label == *label);
    assert!(
        labels.iter().all(ran) && disjoint(&tasks),
        "{labels:?}\n{job}"
    );
}

#[test]
fn on_cgroup_v2() {
    let cases = cases![
        near::a_sweep_is_local,
        near::steps_with_some_of_the_gpus_are_local,
        near::training_beside_a_monitor_and_a_launcher_are_local,
        near::steps_beside_an_overlapping_trade_stay_apart,
        admin::an_upgrade_keeps_later_steps_apart,
        admin::trouble_is_logged_and_shares_no_core,
        remedies::a_step_that_others_crowd_out_is_told_so,
    ];
    gpu_affinity_lab::run(&Boot::default(), &cases);
}

#[test]
fn on_cgroup_v1() {
    let boot = Boot {
        cgroup_v1: true,
        ..Boot::default()
    };
    let cases = cases![
        near::a_sweep_is_local,
        near::steps_beside_an_overlapping_trade_stay_apart
    ];
    gpu_affinity_lab::run(&boot, &cases);
}

#[test]
#[ignore = "long: make test-long runs it"]
fn at_length() {
    let cases = cases![
        allocator::slurm_alone_allocates_as_recorded,
        near::words_and_bindings_stand,
        remedies::each_remedy_works,
        race::racing_steps_never_share_a_core,
        near::a_sweep_is_local_without_device_rules,
    ];
    gpu_affinity_lab::run(&Boot::default(), &cases);
}

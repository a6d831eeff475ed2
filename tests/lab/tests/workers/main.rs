//! The watcher under real Slurm, with unchanged scripts, judged by each worker's own `/proc`.
//!
//! On the sparse node, GPUs 0-1 are next to CPUs 12-15 (NUMA node 3) and GPUs 2-3 next to 4-7 (node 1).

mod brief_mask;
mod by_hand;
mod containers;
mod hard_cases;
mod harm;
mod placed;
mod recipes;
mod steering;
mod styles;
mod table;
mod torchrun;

use gpu_affinity_lab::{Boot, Guest, Output, Release, Site, cases};
use gpu_affinity_testkit::{cpulist, machines};

use styles::{Style, Until, Worker};

const NEAR: &str = "--gpu-affinity=near";

/// Under `near`, every worker of the script is next to its GPUs, and no two have the same.
#[track_caller]
fn all_local(guest: &Guest, style: &Style) -> (Output, Vec<Worker>) {
    let (job, workers) = styles::run(guest, style, NEAR, Until::Near);
    let machine = guest.machine();
    assert!(
        workers.iter().all(|worker| worker.is_local(&machine))
            && workers.windows(2).all(|pair| pair[0].gpus != pair[1].gpus),
        "{}: {workers:?}\n{job}",
        style.script
    );
    (job, workers)
}

/// Each worker's CPUs, in the order of their GPUs.
fn cpus(workers: &[Worker]) -> String {
    let lists = workers.iter().map(|worker| cpulist::format(&worker.cpus));
    lists.collect::<Vec<_>>().join(" ")
}

/// Does `work` with NUMA balancing off, so that only the watcher can move pages. Linux 6.1 also hides
/// from the watcher those that balancing has marked.
fn without_balancing<T>(guest: &Guest, work: impl FnOnce() -> T) -> T {
    guest.root("echo 0 >/proc/sys/kernel/numa_balancing").ok();
    let found = work();
    guest.root("echo 1 >/proc/sys/kernel/numa_balancing").ok();
    found
}

/// Runs a job with NUMA balancing off.
fn run_without_balancing(
    guest: &Guest,
    style: &Style,
    options: &str,
    until: Until,
) -> (Output, Vec<Worker>) {
    without_balancing(guest, || styles::run(guest, style, options, until))
}

/// As distributions set up the kernel, which the lab otherwise turns off for speed.
fn boot(cgroup_v1: bool) -> Boot {
    Boot {
        cgroup_v1,
        kernel_args: "numa_balancing=enable transparent_hugepage=always".into(),
        ..Boot::default()
    }
}

/// Cases that restart Slurm come last.
#[test]
fn workers() {
    let groups = [
        steering::cases(),
        placed::cases(),
        by_hand::cases(),
        harm::cases(),
        containers::cases(),
        cases![recipes::every_recipe_has_its_workers_local],
        placed::on_other_sites(),
        harm::on_other_sites(),
    ];
    gpu_affinity_lab::run(&boot(false), &Vec::from_iter(groups.into_iter().flatten()));
}

#[test]
#[ignore = "long: make test-long runs it"]
fn slow_programs_and_the_manuals_table() {
    let cases = cases![
        table::the_manuals_table_is_what_the_lab_measures,
        harm::ten_thousand_short_lived_processes_harm_nothing,
        containers::apptainer_keeps_tasks_and_workers_placed,
        torchrun::real_torchrun_has_every_worker_placed,
    ];
    gpu_affinity_lab::run(&boot(false), &cases);
}

#[test]
#[ignore = "long: make test-long runs it"]
fn steering_under_debian_13s_scheduler() {
    let boot = Boot {
        newer_kernel: true,
        ..boot(false)
    };
    let mut cases = cases![table::every_style_runs_near];
    cases.extend(steering::cases().into_iter().chain(hard_cases::cases()));
    cases.extend(cases![
        torchrun::real_pytorch_runs_near_and_its_loaders_and_pools_have_every_cpu
    ]);
    gpu_affinity_lab::run_on(&[Release::V24_11], &boot, &cases);
}

#[test]
#[ignore = "long: make test-long runs it"]
fn steering_on_a_dense_node() {
    let boot = Boot {
        site: Site::default().machine(machines::lab_dense_nvidia()),
        ..boot(false)
    };
    let mut cases = cases![
        table::every_style_runs_near,
        brief_mask::no_thread_keeps_a_brief_mask_through_thousands_of_moves,
        brief_mask::a_watcher_that_is_killed_seldom_leaves_a_brief_mask,
        torchrun::real_pytorch_runs_near_and_its_loaders_and_pools_have_every_cpu,
        torchrun::a_trainer_that_has_forked_is_held_back_only_by_numa_balancing,
    ];
    cases.extend(hard_cases::cases());
    gpu_affinity_lab::run_on(&[Release::V24_11], &boot, &cases);
}

#[test]
#[ignore = "long: make test-long runs it"]
fn on_cgroup_v1() {
    let groups = [
        steering::cases(),
        placed::cases(),
        by_hand::cases(),
        cases![harm::a_stuck_or_killed_watcher_harms_nothing],
    ];
    gpu_affinity_lab::run_on(
        &[Release::V24_11],
        &boot(true),
        &Vec::from_iter(groups.into_iter().flatten()),
    );
}

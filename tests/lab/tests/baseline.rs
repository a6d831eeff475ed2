//! Slurm alone. These figures are the problem that the plugin solves, and show that the judge can say no.

use gpu_affinity_lab::{Boot, Guest, Site, cases, count_local, disjoint};
use gpu_affinity_testkit::machines;

fn local_of(guest: &Guest, job: &gpu_affinity_lab::Output) -> (usize, usize) {
    let tasks = job.tasks();
    assert!(disjoint(&tasks), "{job}");
    (count_local(&tasks, &guest.machine()), tasks.len())
}

fn an_exclusive_job_has_no_local_task(guest: &Guest) {
    let job = guest
        .user("srun --exclusive -n4 -c2 --gpus-per-task=1 probe")
        .ok();
    assert_eq!(local_of(guest, &job), (0, 4), "{job}");
}

fn a_step_of_a_whole_node_job_has_no_local_task(guest: &Guest) {
    let job = guest
        .sbatch("--exclusive --gpus=4 -n4", "srun -n4 -c2 probe")
        .ok();
    assert_eq!(local_of(guest, &job), (0, 4), "{job}");
}

fn enforce_binding_gives_a_one_gpu_job_far_cores(guest: &Guest) {
    let job = guest
        .user("srun -n1 -c2 --gpus=1 --gres-flags=enforce-binding probe")
        .ok();
    assert_eq!(local_of(guest, &job), (0, 1), "{job}");
    assert_eq!(job.tasks()[0].devices.len(), 1, "{job}");
}

fn two_amd_nodes_run_one_step(guest: &Guest) {
    guest.configure(|site| site.two_nodes().machine(machines::lab_sparse_amd()));
    let job = guest.user("srun -N2 --gpus-per-node=4 probe").ok();
    let seen: Vec<_> = job
        .tasks()
        .iter()
        .map(|t| (t.host.clone(), t.gpu(&guest.machine())))
        .collect();
    // Device 0 is the first in KFD order, and the third in PCI order.
    assert_eq!(
        seen,
        [("n1".into(), Some(2)), ("n2".into(), Some(2))],
        "{job}"
    );
    assert_eq!(guest.sbatch("", "exit 7").status, 7);
    guest
        .user("lstopo-no-graphics | grep mlx5_4; cat /sys/devices/system/node/node3/cpulist")
        .ok();
}

#[test]
fn slurm_alone() {
    let boot = Boot {
        site: Site::default().plugstack(""),
        cgroup_v1: std::env::var("V1").is_ok(),
        ..Boot::default()
    };
    let cases = cases![
        an_exclusive_job_has_no_local_task,
        a_step_of_a_whole_node_job_has_no_local_task,
        enforce_binding_gives_a_one_gpu_job_far_cores,
        two_amd_nodes_run_one_step,
    ];
    gpu_affinity_lab::run(&boot, &cases);
}

//! Network ports and their variables under real Slurm, with real UCX as the judge where the guest has it.
//!
//! On the sparse node, GPU N shares a switch with `mlx5_N`. The guest's IP interfaces are `dummy0` and `lo`.

mod ports;
mod ucx;

use gpu_affinity_lab::{Boot, Output, judge};

#[test]
fn network() {
    let cases: Vec<_> = ucx::cases().into_iter().chain(ports::cases()).collect();
    gpu_affinity_lab::run(&Boot::default(), &cases);
}

/// One variable of each probe with this label, or `-` where it is unset.
#[track_caller]
fn values(job: &Output, label: &str, count: usize, name: &str) -> Vec<String> {
    let tasks = judge::labelled(job, label, count);
    tasks
        .iter()
        .map(|task| task.var(name).unwrap_or("-").into())
        .collect()
}

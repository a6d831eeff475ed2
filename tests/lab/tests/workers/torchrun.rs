//! PyTorch's own launcher, from conda-forge.

use gpu_affinity_lab::{Guest, User};

use crate::styles::{self, Until, WHOLE_NODE};
use crate::{NEAR, cpus, recipes};

const TORCHRUN: &str = "torchrun --nproc-per-node 4 --master-addr 127.0.0.1 --no-python";

pub fn real_torchrun_has_every_worker_placed(guest: &Guest) {
    if !styles::install_torchrun(guest) {
        return;
    }
    for line in [
        format!("{TORCHRUN} worker"),
        format!("srun -n1 -c16 {TORCHRUN} --max-restarts 1 worker fail"),
    ] {
        styles::prepare(guest, 4, Until::Near, false);
        let job = format!("lab-batch {WHOLE_NODE} {NEAR} --wrap '{line}'");
        let job = guest.run(User::Alice, &job, styles::LIMIT).ok();
        assert_eq!(
            cpus(&styles::reports(guest)),
            "12-15 12-15 4-7 4-7",
            "{job}"
        );
        gpu_affinity_lab::host::say(format!("{line}: placed, in {:.0?}", job.elapsed));
    }
    guest.put(
        "/home/alice/train.py",
        "import os\nos.execvp('worker', ['worker'])\n",
        0o644,
    );
    recipes::follow(guest, "torchrun");
}

pub fn real_pytorch_runs_near_and_its_loaders_and_pools_have_every_cpu(guest: &Guest) {
    if styles::install_torchrun(guest) {
        train(guest, "off", "");
        let percents = train(guest, "auto", "");
        assert!(percents.iter().all(|&it| it >= 80), "{percents:?}");
    }
}

/// Its far pages are shared with its loaders, and so cannot follow it. Only the figure is given for that.
pub fn a_trainer_that_has_forked_is_held_back_only_by_numa_balancing(guest: &Guest) {
    if styles::install_torchrun(guest) {
        train(guest, "auto", "FORK_FIRST=1");
        let percents = crate::without_balancing(guest, || train(guest, "auto", "FORK_FIRST=1"));
        assert!(percents.iter().all(|&it| it >= 80), "{percents:?}");
    }
}

/// Runs two trainers, and gives the percentage of each one's steps that ran next to its GPU.
fn train(guest: &Guest, mode: &str, variables: &str) -> Vec<u32> {
    styles::prepare(guest, 0, Until::Started, true);
    guest.put(
        "/tmp/train.py",
        include_str!("stand-ins/torch_trainer.py"),
        0o644,
    );
    let preload = styles::python_with_gpu(guest);
    let script = format!(
        "for rank in 0 2; do LOCAL_RANK=$rank OMP_NUM_THREADS=1 {variables} {preload} /opt/torch/bin/python /tmp/train.py & done; wait"
    );
    let job = format!("lab-batch {WHOLE_NODE} --gpu-affinity={mode} --wrap '{script}'");
    let job = guest.run(User::Alice, &job, styles::LIMIT).ok();
    gpu_affinity_lab::host::say(format!("PyTorch under {mode} {variables}:\n{job}"));
    assert_eq!(job.stdout.lines().count(), 2, "{job}");
    let percent = |line: &str| {
        let (percent, counts) = line.split_once(' ').unwrap();
        // PyTorch's OpenMP runtime gives a forked child the CPUs that the trainer had as it loaded its modules.
        let expected = if variables.is_empty() {
            "16 16 16"
        } else {
            "16 16 8"
        };
        assert_eq!(counts, expected, "{job}");
        percent.parse().unwrap()
    };
    job.stdout.lines().map(percent).collect()
}

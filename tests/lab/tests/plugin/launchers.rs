//! Launchers, and `gpu-affinity exec` for their workers.

use gpu_affinity_lab::{Case, Guest, cases, count_local};

use gpu_affinity_lab::judge::{WHOLE, all_placed, cpus, labelled, says_once};

pub fn cases() -> Vec<Case> {
    cases![
        a_torchrun_shaped_task_keeps_all_and_exec_places_its_workers,
        exec_makes_every_rank_of_open_mpi_local
    ]
}

fn a_torchrun_shaped_task_keeps_all_and_exec_places_its_workers(guest: &Guest) {
    let launcher = "probe launcher
        for rank in 0 1 2 3; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=4 gpu-affinity exec --gpu-affinity=strict -- probe; done";
    let job = guest
        .user(&format!(
            "srun -n1 -c16 --gpus=4 --gpu-affinity=strict,workers=off bash -c '{launcher}'"
        ))
        .ok();
    let task = &labelled(&job, "launcher", 1)[0];
    assert_eq!(
        (
            cpus(task).as_str(),
            task.memory.as_str(),
            task.var("UCX_NET_DEVICES")
        ),
        ("0-15", "default", None),
        "{job}"
    );
    assert_eq!(task.visible_gpus(&guest.machine()), [0, 1, 2, 3], "{job}");
    says_once(&job, "`gpu-affinity exec -- CMD` places its workers");
    all_placed(guest, &job, "", 4);
}

/// mpirun mixes its ranks' lines, so each writes a file.
pub fn mpirun(options: &str, label: &str) -> String {
    format!("cd $(mktemp -d) && mpirun {options} sh -c 'probe {label} >$$' && cat *")
}

pub const EXEC: &str = "gpu-affinity exec --gpu-affinity=strict --";

fn exec_makes_every_rank_of_open_mpi_local(guest: &Guest) {
    let job = guest
        .sbatch(
            WHOLE,
            &format!(
                "{} && {}",
                mpirun("-np 4", "alone"),
                mpirun(&format!("-np 4 {EXEC}"), "")
            ),
        )
        .ok();
    assert!(
        count_local(&labelled(&job, "alone", 4), &guest.machine()) < 4,
        "{job}"
    );
    all_placed(guest, &job, "", 4);
}

//! `srun --gpu-affinity=strict`.

use gpu_affinity_lab::{Case, Guest, cases, count_local};

use gpu_affinity_lab::judge::{
    HOLD, all_placed, cpus, crowd, labelled, last_log_line, says_once, untouched,
};

pub fn cases() -> Vec<Case> {
    cases![
        strict_places_four_of_four,
        a_job_with_the_two_high_gpus_and_their_cores,
        an_impossible_request_is_refused_and_its_remedies_work,
        a_misspelt_word_fails_at_submission,
        off_equals_slurm_alone,
    ]
}

pub fn strict_places_four_of_four(guest: &Guest) {
    for options in ["--gpus=4", "-c2 --gpus=4", "-c2 --gpus-per-task=1"] {
        let job = guest
            .user(&format!(
                "srun --exclusive -n4 --gpu-affinity=strict {options} probe"
            ))
            .ok();
        let tasks = all_placed(guest, &job, "", 4);
        if options == "-c2 --gpus=4" {
            // Rank r has the r-th GPU in PCI order, and that GPU's half of its NUMA node.
            assert_eq!(
                tasks.iter().map(cpus).collect::<Vec<_>>(),
                ["12-13", "14-15", "4-5", "6-7"],
                "{job}"
            );
            assert!(
                tasks
                    .iter()
                    .all(|task| task.visible_gpus(&guest.machine()) == [0, 1, 2, 3]),
                "{job}"
            );
            assert_eq!(
                last_log_line(guest),
                "step=0 mode=strict result=placed tasks=4 local_before=0 local_after=4 traded=yes user=alice partition=lab gpus=4"
            );
        }
    }
}

pub fn a_job_with_the_two_high_gpus_and_their_cores(guest: &Guest) {
    let script = "srun -n2 -c2 --gpus=2 --gpu-affinity=strict probe; : >other.end; wait";
    let job = guest.user(&format!("{HOLD}{}{script}", crowd("n1"))).ok();
    let tasks = all_placed(guest, &job, "", 2);
    let is_high = |file: &String| {
        ["2", "3", "130", "131"].contains(&file.trim_start_matches(|c: char| !c.is_ascii_digit()))
    };
    assert!(
        tasks[0].devices.len() == 2 && tasks[0].devices.iter().all(is_high),
        "{job}"
    );
}

fn an_impossible_request_is_refused_and_its_remedies_work(guest: &Guest) {
    let job = guest.user("srun --exclusive -n4 -c4 --gpus=4 --gpu-affinity=strict probe");
    assert_eq!((job.status, job.stdout.as_str()), (78, ""), "{job}");
    says_once(
        &job,
        "gpu-affinity: n1: strict placement is impossible: tasks 0-1 need 4 CPUs each, but GPUs 0-1 \
         (0000:13:00.0, 0000:23:00.0) have only 4 CPUs near them (12-15).\n\
         gpu-affinity: try -c2 in a job that holds the whole node, --gpu-affinity=strict,within=socket, or --gpu-affinity=auto\n",
    );
    guest.wait_idle();
    let job = guest
        .user("srun --exclusive -n4 -c4 --gpus=4 --gpu-affinity=strict,within=socket probe")
        .ok();
    assert_eq!(
        labelled(&job, "", 4).iter().map(cpus).collect::<Vec<_>>(),
        ["12-15", "8-11", "4-7", "0-3"],
        "{job}"
    );
}

fn a_misspelt_word_fails_at_submission(guest: &Guest) {
    let last_job = || {
        guest
            .user("squeue -h -t all -o %A | sort -n | tail -n1")
            .ok()
            .stdout
    };
    let before = last_job();
    for client in [
        "srun --gpu-affinity=stirct true",
        "sbatch --gpu-affinity=stirct --wrap true",
        "salloc --gpu-affinity=stirct true",
    ] {
        let job = guest.user(client);
        assert_eq!(job.status, 2, "{job}");
        says_once(
            &job,
            "unknown word \"stirct\"; did you mean strict? The words are: strict, near,",
        );
    }
    for client in ["srun", "sbatch", "salloc"] {
        let job = guest.user(&format!("{client} --gpu-affinity=help")).ok();
        assert!(job.stdout.contains("\n  mem=local "), "{job}");
    }
    assert_eq!(last_job(), before);
}

fn off_equals_slurm_alone(guest: &Guest) {
    let run = |option: &str| {
        let job = guest
            .user(&format!("srun --exclusive -n4 -c2 --gpus=4 {option} probe"))
            .ok();
        let mut tasks = untouched(&job, "", 4);
        assert_eq!(
            (count_local(&tasks, &guest.machine()), job.stderr.as_str()),
            (0, ""),
            "{job}"
        );
        // What differs between any two jobs: their numbers, ports and times, and the option itself.
        let varies = ["JOB_ID", "JOBID", "SLUID", "PORT", "PID", "_TIME", "_SPEC"];
        tasks.iter_mut().for_each(|task| {
            task.env
                .retain(|name, _| !varies.iter().any(|part| name.contains(part)))
        });
        tasks
    };
    let off = run("--gpu-affinity=off");
    guest.configure(|site| site.plugstack(""));
    assert_eq!(off, run(""));
}

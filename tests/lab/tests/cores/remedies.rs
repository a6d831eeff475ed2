//! Each remedy that a refusal offers is taken from its message, and typed as a user would.

use gpu_affinity_lab::host::say;
use gpu_affinity_lab::judge::{labelled, says_once};
use gpu_affinity_lab::{Guest, Output, Release, User, count_local};

use crate::whole_job;

const REFUSED: &str = "strict placement is impossible";

fn remedies(job: &Output) -> Vec<&str> {
    says_once(job, REFUSED);
    says_once(job, "try ");
    let line = job.stderr.lines().find_map(|line| line.split_once("try "));
    let parts = line
        .unwrap()
        .1
        .split(", ")
        .flat_map(|part| part.split(" or --"));
    parts
        .map(|part| part.trim_start_matches("or ").trim_start_matches('-'))
        .collect()
}

pub fn a_step_that_others_crowd_out_is_told_so(guest: &Guest) {
    let script = "start first -n1 -c4 --gpus=1
        srun -n1 -c2 --gpus=1 --gpu-affinity=strict probe refused
        srun -n1 -c2 --gpus=1 --gpu-affinity=strict,within=socket probe socket";
    let job = whole_job(guest, User::Alice, script);
    says_once(
        &job,
        "task 0 needs 2 CPUs. GPU 3 (0000:43:00.0) has 4 CPUs near it (4-7), but the job has none of \
         them for this step: it can have 0-3,8-15, while other steps of the job run on 4-7.",
    );
    assert_eq!(
        remedies(&job),
        ["gpu-affinity=strict,within=socket", "gpu-affinity=auto"]
    );
    labelled(&job, "refused", 0);
    assert!(
        labelled(&job, "socket", 1)[0]
            .cpus
            .iter()
            .all(|&cpu| cpu < 4),
        "{job}"
    );
}

/// The options of salloc, if the step is not a job of its own; srun's; and the remedies that are due.
const COMMANDS: [(&str, &str, &[&str]); 7] = [
    (
        "",
        "--exclusive -n4 -c4 --gpus=4",
        &[
            "c2 in a job that holds the whole node",
            "within=socket",
            "auto",
        ],
    ),
    (
        "",
        "-n1 -c2 --gpus=1",
        &[
            "exclusive when you ask for the job",
            "within=socket",
            "auto",
        ],
    ),
    (
        "-n2 -c2 --gpus=2 -m block:block",
        "-n2 -c2",
        &[
            "exclusive when you ask for the job",
            "within=socket",
            "auto",
        ],
    ),
    (
        "--exclusive --gpus=4",
        "-n2 -c3 --gpus=2",
        &["c2", "within=socket", "auto"],
    ),
    (
        "--exclusive --gpus=4",
        "-n4 --gpus=4 --cpus-per-gpu=4",
        &[
            "c2 in place of --cpus-per-gpu in a job that holds the whole node",
            "within=socket",
            "auto",
        ],
    ),
    (
        "--exclusive --gpus=4",
        "-n4 -c2 --gpus=4 --cpu-bind=map_cpu:0,2,8,10",
        &["without --cpu-bind", "auto"],
    ),
    (
        "--exclusive --gpus=4",
        "-n4 -c2 --gpus=4 --gpu-affinity=strict,trade=no",
        &["trade=yes", "within=socket", "auto"],
    ),
];

pub fn each_remedy_works(guest: &Guest) {
    let run = |job: &str, step: &str| {
        let salloc = if job.is_empty() {
            String::new()
        } else {
            format!("salloc -Q {job}")
        };
        guest.user(&format!(
            "{salloc} srun -Q --gpu-affinity=strict {step} probe"
        ))
    };
    for (job, step, due) in COMMANDS {
        if guest.release == Release::V22_05 && step.contains("--cpus-per-gpu") {
            say(format!("skipped: 22.05 hides the need of {step}"));
            continue;
        }
        let refused = run(job, step);
        assert_eq!(
            (refused.status, refused.stdout.as_str()),
            (78, ""),
            "{refused}"
        );
        let offered = remedies(&refused);
        let is_due =
            offered.len() == due.len() && offered.iter().zip(due).all(|(a, b)| a.ends_with(b));
        assert!(is_due, "{due:?}\n{refused}");
        for remedy in offered {
            let without = |option: &str| {
                let kept = step.split(' ').filter(|word| !word.starts_with(option));
                kept.collect::<Vec<_>>().join(" ")
            };
            let fixed = match remedy.split_once(' ').unwrap_or((remedy, "")) {
                ("without", option) => run(job, &without(option)),
                (option, "when you ask for the job") if job.is_empty() => {
                    run(job, &format!("{step} --{option}"))
                }
                (option, "when you ask for the job") => run(&format!("{job} --{option}"), step),
                (cpus, rest) if rest.starts_with("in place of --cpus-per-gpu") => {
                    run(job, &format!("{} -{cpus}", without("--cpus-per-gpu")))
                }
                (cpus, _) if cpus.starts_with('c') => run(job, &format!("{step} -{cpus}")),
                (option, _) => run(job, &format!("{step} --{option}")),
            };
            let (fixed, stays_strict) = (
                fixed.ok(),
                !remedy.ends_with("auto") && !remedy.ends_with("socket"),
            );
            let tasks = fixed.tasks();
            let local = count_local(&tasks, &guest.machine());
            assert!(
                !tasks.is_empty() && (!stays_strict || local == tasks.len()),
                "{remedy}\n{fixed}"
            );
        }
    }
}

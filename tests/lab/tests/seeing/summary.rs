//! `summary` of the real slurmd log, against what each task read from `/proc`.

use gpu_affinity_lab::{Guest, User, count_local};
use serde_json::json;

use crate::json;

const WHOLE: &str = "srun --exclusive --gpus=4 -n4 -c2";

pub fn equals_what_the_tasks_saw(guest: &Guest) {
    guest.root(": >/var/log/slurm/n1.log").ok();
    let local = |user, command: &str| {
        let job = guest.run(
            user,
            &format!("{command} probe"),
            std::time::Duration::from_secs(180),
        );
        count_local(&job.ok().tasks(), &guest.machine())
    };
    // Under `report` the tasks are where Slurm alone puts them.
    let before = local(User::Alice, &format!("{WHOLE} --gpu-affinity=report"));
    let after = local(User::Alice, WHOLE);
    guest
        .root("cd /var/log/slurm; gzip <n1.log >/tmp/n1.log.1.gz; : >n1.log")
        .ok();
    let shared = "srun -c2 --gpus=1";
    let bobs = local(User::Bob, shared);
    assert_eq!((before, after, bobs), (0, 4, 0));
    local(User::Alice, "srun --exclusive --gpus=4 -n1");
    assert_eq!(
        guest
            .user(&format!("{shared} --gpu-affinity=strict true"))
            .status,
        78
    );

    let summary = "gpu-affinity summary --json /var/log/slurm/n1.log /tmp/n1.log.1.gz";
    let totals = json(&guest.root(summary).ok());
    let expected = [
        (
            "/total",
            json!({"steps": 3, "tasks": 9, "local_before": 2 * before + bobs, "local_after": 2 * after + bobs}),
        ),
        ("/users/alice/tasks", json!(8)),
        ("/users/alice/ran_far", json!(8 - before - after)),
        ("/users/bob/ran_far", json!(1 - bobs)),
        ("/users/bob/main_cause", json!("job-cpus")),
        ("/partitions/lab/tasks", json!(9)),
        ("/causes/job-cpus/tasks", json!(1)),
        ("/launchers", json!(1)),
        ("/refused", json!(1)),
        ("/lines/damaged", json!(0)),
    ];
    for (pointer, value) in expected {
        assert_eq!(
            totals.pointer(pointer),
            Some(&value),
            "{pointer} of {totals}"
        );
    }
    let lines = guest
        .root("zcat -f /var/log/slurm/n1.log /tmp/n1.log.1.gz | wc -l")
        .ok();
    let lines: u64 = lines.stdout.trim().parse().unwrap();
    let other = totals["lines"]["other"].as_u64().unwrap();
    assert!(other > 0 && other + 5 <= lines, "{lines} lines: {totals}");
}

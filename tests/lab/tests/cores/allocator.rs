//! The recorded allocations, which the model of Slurm's allocator is checked against, are Slurm's.

use std::collections::BTreeSet;

use gpu_affinity_lab::host::{say, workspace};
use gpu_affinity_lab::{Guest, Task, User};
use gpu_affinity_testkit::cpulist;

use crate::whole_job;

pub fn slurm_alone_allocates_as_recorded(guest: &Guest) {
    guest.configure(|site| site.plugstack(""));
    let file = workspace().join(format!("tests/tests/cores/slurm-{}.txt", guest.release));
    let Ok(text) = std::fs::read_to_string(file) else {
        return say(format!(
            "skipped: no allocations are recorded for Slurm {}",
            guest.release
        ));
    };
    let lines: Vec<&str> = text.lines().filter(|line| !line.starts_with('#')).collect();
    let events = || lines.iter().map(|line| line.split(" ->").next().unwrap());

    let mut script = String::new();
    for event in events() {
        script += &match event.splitn(3, ' ').collect::<Vec<_>>()[..] {
            // With no binding, each task has all of the step's CPUs.
            ["start", name, flags] => format!("start {name} {flags} --cpu-bind=none\n"),
            ["end", name] => format!("end {name}; released {name}\n"),
            _ => panic!("{event}"),
        };
    }
    let job = whole_job(guest, User::Alice, &script);

    let (tasks, machine) = (job.tasks(), guest.machine());
    let answer = |event: &str| {
        let name = event.strip_prefix("start ")?.split(' ').next()?;
        let task: &Task = tasks.iter().find(|task| task.label == name)?;
        let gpus = task.visible_gpus(&machine).into_iter();
        let gpus: BTreeSet<u32> = gpus.map(|gpu| gpu as u32).collect();
        let (gpus, cpus) = (cpulist::format(&gpus), cpulist::format(&task.cpus));
        Some(format!("{event} -> gpus={gpus} cpus={cpus}"))
    };
    let seen: Vec<String> = events()
        .map(|event| answer(event).unwrap_or(event.into()))
        .collect();
    assert!(seen == lines, "Slurm gave:\n{}", seen.join("\n"));
}

//! The text of `make demo`. Every figure is what a task read from its own `/proc`.

use gpu_affinity_testkit::{Machine, cpulist};

use crate::{Guest, Task, count_local};

const JOB: &str = "srun --exclusive -n4 -c2 --gpus=4";

/// Runs the job without the plugin and with it, and tabulates both.
pub fn demo(guest: &Guest) -> String {
    let site = guest.site();
    guest.configure(|site| site.plugstack(""));
    let alone = placement(guest, "Slurm alone", JOB);
    guest.configure(|_| site);
    let strict = placement(
        guest,
        "With the plugin",
        &format!("{JOB} --gpu-affinity=strict"),
    );
    format!("{alone}\n{strict}")
}

fn placement(guest: &Guest, title: &str, command: &str) -> String {
    let machine = guest.machine();
    let tasks = guest.user(&format!("{command} probe")).ok().tasks();
    let mut text = format!("{title}: {command}\n");
    let head = [
        "task",
        "GPU",
        "GPU's CPUs",
        "task's CPUs",
        "memory",
        "NIC",
        "local",
    ]
    .map(String::from);
    for [task, gpu, near, cpus, memory, nic, local] in [head]
        .into_iter()
        .chain(tasks.iter().map(|task| row(task, &machine)))
    {
        text += &format!("  {task:6}{gpu:14}{near:12}{cpus:13}{memory:10}{nic:10}{local}\n");
    }
    let local = count_local(&tasks, &machine);
    text + &format!("  {local} of {} tasks run next to their GPU\n", tasks.len())
}

fn row(task: &Task, machine: &Machine) -> [String; 7] {
    let gpu = machine.gpus()[task.gpu(machine).expect("a task with a GPU")];
    [
        task.local_rank().to_string(),
        gpu.address.to_string(),
        cpulist::format(&machine.local_cpus(gpu)),
        cpulist::format(&task.cpus),
        task.memory.clone(),
        task.var("UCX_NET_DEVICES").unwrap_or("-").to_owned(),
        if task.is_local(machine) { "yes" } else { "no" }.to_owned(),
    ]
}

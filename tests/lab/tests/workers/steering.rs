//! Under `auto`, each worker runs next to its GPU, and keeps the CPUs that Slurm gave it.

use gpu_affinity_lab::host::say;
use gpu_affinity_lab::{Case, Guest, Output, Release, cases};

use crate::styles::{self, LAUNCHER, Style, Until, Worker};
use crate::{NEAR, cpus, harm};

const LOCAL: &str = "12-15 12-15 4-7 4-7";
const ALL: &str = "0-15 0-15 0-15 0-15";

pub fn cases() -> Vec<Case> {
    let lone = |name, script| Style::new(name, script).alone();
    let rows = [
        (LAUNCHER, ALL),
        (
            Style::new("--cpu-bind=none", "srun -n4 --cpu-bind=none worker"),
            ALL,
        ),
        (lone("a large -c", "srun -n1 -c16 --gpus=1 worker"), "0-15"),
        // All three start far. Left to chance, the two helpers may begin on the only two near cores, and the
        // main thread then has no idle one to be steered to.
        (
            lone(
                "three busy threads, and then not dumpable",
                "worker spin_on=2 spin_on=8 heap=1 hide",
            ),
            "0-15",
        ),
    ];
    let case = |(style, masks): (Style, &'static str)| {
        Case::new(format!("steered: {}", style.name), move |guest| {
            let (job, workers) = all_run_near(guest, &style, "");
            assert_eq!((&*cpus(&workers), &*job.stderr), (masks, ""), "{job}");
        })
    };
    let mut cases = Vec::from_iter(rows.map(case));
    cases.extend(cases![
        mpiruns_default_is_kept_if_it_is_near_and_lifted_if_not,
        an_even_share_is_kept_if_it_is_near_and_lifted_if_not,
        a_script_that_could_bind_and_does_not_is_steered,
        what_a_trainer_starts_has_all_the_cpus,
        tasks_with_no_cpu_near_their_gpus_stay_as_slurm_made_them,
        a_short_task_is_lifted_though_it_has_no_gpu_and_cannot_be_read,
        the_last_task_stays_when_the_others_end,
        a_large_stray_context_decides_nothing,
        pages_follow_a_steered_worker,
        the_sites_preferred_cores_come_first,
        nvml_comes_from_the_jobs_library_path_and_is_not_started_for_a_monitor,
    ]);
    cases
}

#[track_caller]
pub fn all_run_near(guest: &Guest, style: &Style, options: &str) -> (Output, Vec<Worker>) {
    let (job, workers) = styles::run(guest, style, options, Until::Steps);
    let shares = Vec::from_iter(workers.iter().map(|it| it.near_steps));
    say(format!(
        "[{}] near for {shares:?}% of their steps",
        guest.release
    ));
    assert!(workers.iter().all(Worker::runs_near), "{workers:?}\n{job}");
    (job, workers)
}

fn mpiruns_default_is_kept_if_it_is_near_and_lifted_if_not(guest: &Guest) {
    let style = Style::new("", "mpirun.openmpi -np 4 worker");
    let (job, workers) = all_run_near(guest, &style, "");
    // Open MPI 4 binds all four ranks to far NUMA nodes, two of them next to each other's GPUs.
    // Open MPI 5 binds two of them to a near core each.
    let expected = match guest.release {
        Release::V22_05 => ALL,
        _ => "0-15 0-15 4-5 6-7",
    };
    assert_eq!((&*cpus(&workers), &*job.stderr), (expected, ""), "{job}");
}

fn an_even_share_is_kept_if_it_is_near_and_lifted_if_not(guest: &Guest) {
    let style = Style::new("", "srun -n4 worker");
    let (job, workers) = all_run_near(guest, &style, "--gpu-affinity=verbose");
    assert_eq!(cpus(&workers), "12-15 0-15 4-7 0-15", "{job}");
    assert_eq!(
        job.stderr.matches("gets CPUs 0-15 back").count(),
        2,
        "{job}"
    );
}

fn a_script_that_could_bind_and_does_not_is_steered(guest: &Guest) {
    let script =
        "[ -e /absent ] && taskset -c 0-3 true\nworker launch LOCAL_WORLD_SIZE worker linger=5";
    let (job, workers) = all_run_near(guest, &Style::new("", script), "--gpu-affinity=auto");
    assert!(
        job.stderr.contains("binds itself") && cpus(&workers) == ALL,
        "{job}"
    );
}

/// `stand-ins/trainer.py` does what Python's trainers do once they have their GPU.
fn what_a_trainer_starts_has_all_the_cpus(guest: &Guest) {
    styles::prepare(guest, 1, Until::Started, true);
    // The script only imports it, so the search does not see that it binds a thread.
    guest.put(
        "/tmp/trainer.py",
        include_str!("stand-ins/trainer.py"),
        0o644,
    );
    guest.put("/tmp/train.py", "import trainer\n", 0o644);
    let job = guest
        .sbatch(
            "--gres=gpu:1 -c16 --gpu-affinity=verbose",
            &format!("{} python3 /tmp/train.py", styles::python_with_gpu(guest)),
        )
        .ok();
    assert_eq!(
        job.stdout,
        "runs near: True\npool: 16\nnproc: 16\nbackground: 16\nnumactl: 0\nproxy stays: True\n\
        after STOP: 16\nafter KILL: 16\n",
        "{job}"
    );
    assert!(!job.stderr.contains("binds itself"), "{job}");
}

fn tasks_with_no_cpu_near_their_gpus_stay_as_slurm_made_them(guest: &Guest) {
    let style = Style {
        options: "-n3 --gpus=3",
        workers: 3,
        ..Style::new("", "srun -n3 --gpus=3 worker")
    };
    let [(_, alone), (job, placed)] =
        ["--gpu-affinity=off", ""].map(|it| styles::run(guest, &style, it, Until::Rounds));
    assert_eq!(cpus(&alone), "0-1,8-9 0-1,8-9 0-1,8-9");
    assert_eq!(cpus(&placed), cpus(&alone), "{job}");
}

fn a_short_task_is_lifted_though_it_has_no_gpu_and_cannot_be_read(guest: &Guest) {
    styles::prepare(guest, 3, Until::Started, false);
    guest
        .root("install -m 711 /usr/local/bin/worker /usr/local/bin/secret")
        .ok();
    guest.put(
        "/tmp/wrap",
        "#!/bin/sh\nexec $(echo secret) burst=8\n",
        0o755,
    );
    let job = guest
        .sbatch(styles::WHOLE_NODE, "srun -n3 --gpus=3 /tmp/wrap")
        .ok();
    say(format!(
        "[{}] a short task had {}",
        guest.release,
        job.stdout.trim()
    ));
    assert!(job.stdout.starts_with("16 CPUs after"), "{job}");
    // The quiet ones keep their shares.
    let counts = Vec::from_iter(styles::reports(guest).iter().map(|it| it.cpus.len()));
    assert_eq!(counts, [16, 5, 5], "{job}");
}

fn the_last_task_stays_when_the_others_end(guest: &Guest) {
    let script =
        "srun -n4 -c2 bash -c 'CUDA_VISIBLE_DEVICES=$((3-SLURM_LOCALID)) exec worker outlast'";
    let (job, workers) = styles::run(guest, &Style::new("", script), "", Until::Near);
    assert!(
        workers.iter().all(|it| it.is_local(&guest.machine())),
        "{workers:?}"
    );
    // Rank 3 ends last, and has GPU 0.
    assert_eq!(
        job.stdout.lines().last(),
        Some(cpus(&workers[..1]).as_str()),
        "{job}"
    );
}

fn a_large_stray_context_decides_nothing(guest: &Guest) {
    let style = Style::new("", "worker launch LOCAL_WORLD_SIZE worker stray=1100").by_driver();
    let (job, workers) = styles::run(guest, &style, NEAR, Until::Rounds);
    assert_eq!(cpus(&workers), LOCAL, "{job}");
}

/// The heap makes each start far, since only a move takes pages along.
fn pages_follow_a_steered_worker(guest: &Guest) {
    let style = Style::new("", "worker launch LOCAL_WORLD_SIZE worker pages heap=1");
    let (job, mut workers) =
        crate::run_without_balancing(guest, &style, "--gpu-affinity=verbose", Until::Steps);
    // The kernel may have brought one near by itself.
    workers.retain(|it| job.stderr.contains(&format!("(process {}) uses", it.pid)));
    assert!(
        !workers.is_empty() && workers.iter().all(|it| it.far_pages == 0),
        "{workers:?}\n{job}"
    );
}

/// The admin guide's recipe for a host with fast cores.
fn the_sites_preferred_cores_come_first(guest: &Guest) {
    guest.configure(|site| site.toml("[devices.\"0000:13:00.0\"]\ncpus = \"14-15\"\n"));
    styles::prepare(guest, 1, Until::Steps, true);
    // The worker then counts only those cores as near.
    guest
        .root("sed -i '1s/12-15/14-15/' /run/lab/gpu/gpus")
        .ok();
    let job = guest.sbatch(styles::WHOLE_NODE, "worker").ok();
    let workers = styles::reports(guest);
    assert!(
        workers[0].runs_near() && cpus(&workers) == "0-15",
        "{workers:?}\n{job}"
    );
}

fn nvml_comes_from_the_jobs_library_path_and_is_not_started_for_a_monitor(guest: &Guest) {
    styles::prepare(guest, 4, Until::Near, true);
    let nvml = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1";
    guest
        .root(&format!("mkdir -p /opt/driver && mv {nvml} /opt/driver/"))
        .ok();
    let script = r#"export LD_LIBRARY_PATH=/absent:/opt/driver
        python3 -c 'import os; os.open("/dev/nvidia0", os.O_PATH); os.system("worker rounds 20")'
        ls /run/lab/gpu; worker spawn"#;
    let job = guest.sbatch(&format!("{} {NEAR}", styles::WHOLE_NODE), script);
    guest.root(&format!("mv /opt/driver/* {nvml}")).ok();
    assert!(!job.stdout.contains("asked"), "{job}");
    assert_eq!(cpus(&styles::reports(guest)), LOCAL, "{job}");
    harm::nothing_is_left(guest);
}

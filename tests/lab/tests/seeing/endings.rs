//! What a step's closing line, `verbose` and `jobs` say of its workers.

use gpu_affinity_lab::host::say;
use gpu_affinity_lab::{Case, Guest, cases};
use serde_json::Value;

use crate::json;
use crate::styles::{self, Style, Until, WHOLE_NODE};

pub fn cases() -> Vec<Case> {
    cases![
        a_launchers_workers_are_counted_after_their_job_has_ended,
        workers_that_only_sleep_are_counted_and_not_called_busy,
        one_process_that_uses_four_gpus_in_turn_is_one_worker,
        busy_threads_are_short_of_cpus_as_pidstat_sees_them,
        a_roaming_thread_is_no_fault_and_a_far_pinned_buffer_is,
        a_watcher_that_is_killed_or_lies_is_logged_as_such,
    ]
}

fn summary(guest: &Guest) -> Value {
    guest.wait_idle();
    json(
        &guest
            .root("gpu-affinity summary --json /var/log/slurm/n1.log; : >/var/log/slurm/n1.log")
            .ok(),
    )
}

fn a_launchers_workers_are_counted_after_their_job_has_ended(guest: &Guest) {
    // Each worker starts on CPU 0, which is far, and Slurm alone may leave it there.
    let style = Style::new("", "worker launch LOCAL_WORLD_SIZE worker heap=1");
    summary(guest);
    for mode in ["auto", "report"] {
        let options = format!("--gpu-affinity={mode},verbose");
        let (job, workers) = styles::run(guest, &style, &options, Until::Steps);
        assert!(
            workers.iter().all(|it| it.cpus.len() == 16),
            "{workers:?}\n{job}"
        );
        let totals = summary(guest);
        let [local, moved] = ["local", "moved"].map(|it| totals["workers"][it].as_u64().unwrap());
        // The workers count only their later steps, so one that changed sides may count either way.
        let count = |least| workers.iter().filter(|it| it.near_steps >= least).count() as u64;
        let is_right = match mode {
            "auto" => (local, count(80)) == (4, 4) && moved > 0,
            _ => local < 4 && local.abs_diff(count(50)) <= 1 && moved == 0,
        };
        assert!(is_right, "{workers:?}\n{job}");
        let said = format!(
            "n1: step batch: {local} of 4 workers ran next to their GPU for most of the time, and the watcher moved {moved}."
        );
        assert!(
            job.stderr.contains(&said) && !job.stderr.contains("short of CPUs"),
            "{job}"
        );
        let expected =
            serde_json::json!({"count": 4, "local": local, "moved": moved, "short_of_cpus": 0});
        for table in [
            &totals,
            &totals["users"]["alice"],
            &totals["nodes"]["n1"],
            &totals["partitions"]["lab"],
        ] {
            assert_eq!(table["workers"], expected, "{totals}");
        }
    }
}

/// Each GPU is given up once the watcher has heard of it from the driver.
const FOUR_GPUS_IN_TURN: &str = r#"
import glob, os, time
from gpu import LAB, take_gpu
for rank in range(4):
    os.environ["LOCAL_RANK"] = str(rank)
    take_gpu()
    while not glob.glob(LAB + "listed.*"):
        time.sleep(0.05)
    time.sleep(1)
    for file in glob.glob(LAB + "nvml.*") + glob.glob(LAB + "listed.*"):
        os.remove(file)
"#;

fn one_process_that_uses_four_gpus_in_turn_is_one_worker(guest: &Guest) {
    styles::prepare(guest, 1, Until::Started, true);
    guest.put("/tmp/turns.py", FOUR_GPUS_IN_TURN, 0o644);
    summary(guest);
    let script = format!("{} python3 /tmp/turns.py", styles::python_with_gpu(guest));
    let job = guest.sbatch(styles::WHOLE_NODE, &script).ok();
    let totals = summary(guest);
    assert_eq!(totals["workers"]["count"], 1, "{totals}\n{job}");
}

fn workers_that_only_sleep_are_counted_and_not_called_busy(guest: &Guest) {
    let (job, _) = styles::run(
        guest,
        &styles::LAUNCHER,
        "--gpu-affinity=verbose",
        Until::Rounds,
    );
    assert!(
        job.stderr.contains(" of 4 workers ran next") && !job.stderr.contains("CPUs busy"),
        "{job}"
    );
}

/// Runs one worker, and `command` beside it once it has reported. Gives the command's output, and the step's.
fn beside(guest: &Guest, step: &str, command: &str) -> (String, String) {
    styles::prepare(guest, 1, Until::Started, true);
    let script = format!(
        "cd /run/lab/gpu; : >hold; srun {step} 2>said & until [ -e reported ]; do sleep 0.5; done
        pid=$(pgrep -x worker); {command}; rm hold; wait; cat said >&2"
    );
    let job = guest.user(&script).ok();
    (job.stdout, job.stderr)
}

fn busy_threads_are_short_of_cpus_as_pidstat_sees_them(guest: &Guest) {
    guest.put(
        "/usr/local/bin/pidstat",
        std::fs::read("/usr/bin/pidstat").expect("sysstat"),
        0o755,
    );
    let command = "LC_ALL=C pidstat -t -p $pid 3 1 | awk '/^Average.*__/ { wait += $8; ran += $9 } END { print wait / (wait + ran + 1e-9) }'
        gpu-affinity jobs --json";
    for (threads, is_short) in [(8, true), (0, false)] {
        let step = format!("-c2 --gpus=1 --gpu-affinity=verbose worker spin={threads}");
        let (printed, said) = beside(guest, &step, command);
        let (pidstat, found) = printed.split_once('\n').unwrap();
        let (pidstat, found): (f64, Value) = (
            pidstat.parse().unwrap(),
            serde_json::from_str(found).unwrap(),
        );
        let cpu_wait = found["processes"][0]["cpu_wait"].as_f64().unwrap();
        say(format!(
            "[{}] {threads} busy threads: cpu_wait {cpu_wait}, and by pidstat {pidstat:.2}",
            guest.release
        ));
        assert_eq!(found["jobs"][0]["short_of_cpus"], is_short, "{found}");
        assert_eq!(said.contains("short of CPUs"), is_short, "{said}");
        assert!(
            !is_short
                || (cpu_wait > 0.4
                    && (cpu_wait - pidstat).abs() < 0.1
                    && said.contains("ask for -c")),
            "{printed}{said}"
        );
    }
}

fn a_roaming_thread_is_no_fault_and_a_far_pinned_buffer_is(guest: &Guest) {
    let row = |option: &str| {
        let step = format!(
            "--exclusive -n1 -c16 --gpus=4 --gpu-affinity=off taskset -c 12-15 worker {option}"
        );
        let (printed, _) = beside(guest, &step, "gpu-affinity jobs --json");
        serde_json::from_str::<Value>(&printed).unwrap()["processes"][0].clone()
    };
    let (roaming, pinned) = (row("roam"), row("pinned"));
    assert_eq!([&roaming["locality"], &roaming["cpus"]], ["numa", "12-15"]);
    let shares = [&roaming, &pinned].map(|it| it["local_memory"].as_f64().unwrap());
    assert!(shares[0] > 0.7 && shares[1] < 0.2, "{roaming} {pinned}");
}

fn a_watcher_that_is_killed_or_lies_is_logged_as_such(guest: &Guest) {
    styles::prepare(guest, 0, Until::Started, false);
    summary(guest);
    let start = "worker rounds 2; pid=$(pgrep gpu-affinity-wa)";
    let lie = "kill -STOP $pid; exec 3<>/proc/$pid/fd/1; printf 'x\\ngpu-affinity: forged' >&3; ! truncate -s 1G /dev/fd/3 2>&-";
    for script in [
        "kill -KILL $pid; while [ -e /proc/$pid/exe ]; do :; done",
        lie,
    ] {
        guest.sbatch(WHOLE_NODE, &format!("{start}; {script}")).ok();
    }
    guest.wait_idle();
    assert!(!guest.slurmd_log("n1").contains("forged"));
    assert_eq!(
        summary(guest)["watchers"],
        serde_json::json!({"invalid": 1, "killed": 1})
    );
}

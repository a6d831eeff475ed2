//! Whatever becomes of the watcher, the job runs on, and nothing is left behind.

use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::{env, fs};

use gpu_affinity_lab::host::say;
use gpu_affinity_lab::judge::says_once;
use gpu_affinity_lab::{Case, Guest, PLUGIN, cases};

use crate::styles::{self, LAUNCHER, Style, Until};
use crate::{NEAR, all_local, cpus};

pub const WATCHER: &str = "/usr/local/lib/gpu-affinity/gpu-affinity-watcher";
const UNPLACED: &str = "0-15 0-15 0-15 0-15";

pub fn cases() -> Vec<Case> {
    cases![
        the_watcher_is_the_users_and_holds_nothing_of_the_job,
        no_watcher_runs_where_none_is_wanted,
        a_missing_watcher_harms_nothing_and_is_never_sought_in_the_users_path,
        a_stuck_or_killed_watcher_harms_nothing,
        a_hung_nvml_and_unreadable_or_huge_environments_harm_nothing,
        a_dead_file_server_does_not_stop_the_watcher,
        an_upgrade_leaves_a_running_watcher_working,
    ]
}

pub fn on_other_sites() -> Vec<Case> {
    cases![
        a_task_that_hidepid_hides_at_first_is_found_later,
        without_cgroups_a_stopped_watcher_ends_with_its_job,
    ]
}

/// Open MPI's file of parameters is on a FUSE mount that nobody serves. Only the watcher looks there.
fn a_dead_file_server_does_not_stop_the_watcher(guest: &Guest) {
    styles::prepare(guest, 4, Until::Rounds, true);
    let job = format!(
        "lab-batch {} --wrap 'mpirun.openmpi -np 4 -x OPAL_mca_base_param_files=/mnt/dead/file worker'",
        styles::WHOLE_NODE
    );
    let script = format!(
        r#"mkdir -p /mnt/dead && exec 9<>/dev/fuse && perl -e 'exit -syscall(165, shift, shift, shift, 0, shift)' \
            dead /mnt/dead fuse fd=9,rootmode=40000,user_id=0,group_id=0,allow_other
        cd /tmp; runuser -u alice -- {job} 9<&-; exec 9<&-; umount -l /mnt/dead"#
    );
    let job = guest.root(&script).ok();
    guest.wait_idle();
    let line = last_closing_line(guest);
    assert!(line.contains("watcher=ok workers=4"), "{line}\n{job}");
    // In doubt, a binding is left as it is.
    assert!(
        styles::reports(guest).iter().all(|it| it.cpus.len() < 16),
        "{job}"
    );
}

/// The files are replaced as a package does it, and only then do the step's workers start. The step begins
/// with the plugin of `LAB_RELEASED_PLUGIN` and the watcher beside that, or else with copies of today's.
fn an_upgrade_leaves_a_running_watcher_working(guest: &Guest) {
    styles::prepare(guest, 4, Until::Near, true);
    let files = format!("{PLUGIN} {WATCHER}");
    guest
        .root(&format!("for file in {files}; do cp $file $file.new; done"))
        .ok();
    if let Some(plugin) = env::var_os("LAB_RELEASED_PLUGIN").map(PathBuf::from) {
        let watcher = plugin.with_file_name("gpu-affinity-watcher");
        guest.put(PLUGIN, fs::read(plugin).unwrap(), 0o644);
        guest.put(WATCHER, fs::read(watcher).unwrap(), 0o755);
    }
    let job = format!(
        "lab-batch {} {NEAR} --wrap 'cd /run/lab/gpu; worker rounds 1; : >begun
        until [ -e upgraded ]; do sleep 0.2; done; worker launch LOCAL_WORLD_SIZE worker linger=2'",
        styles::WHOLE_NODE
    );
    let script = format!(
        "cd /tmp; runuser -u alice -- {job} & job=$!
        until [ -e /run/lab/gpu/begun ]; do sleep 0.2; done
        for file in {files}; do mv $file.new $file; done
        {WATCHER} --version; /proc/$(pgrep gpu-affinity-wa)/exe --version
        : >/run/lab/gpu/upgraded; wait $job"
    );
    let job = guest.root(&script).ok();
    say(format!(
        "[{}] installed, and running: {:?}",
        guest.release, job.stdout
    ));
    assert_eq!(
        cpus(&styles::reports(guest)),
        "12-15 12-15 4-7 4-7",
        "{job}"
    );
    nothing_is_left(guest);
    let line = last_closing_line(guest);
    assert!(line.contains("watcher=ok workers=4 local=4"), "{line}");
}

pub fn last_closing_line(guest: &Guest) -> String {
    let log = guest.slurmd_log("n1");
    let mut lines = log
        .lines()
        .filter(|line| line.contains("gpu-affinity: ended"));
    lines.next_back().expect("a closing line").into()
}

/// Until its `exec`, a task is not dumpable, and a TaskProlog makes that last.
fn a_task_that_hidepid_hides_at_first_is_found_later(guest: &Guest) {
    guest.put("/usr/local/sbin/task-prolog", "#!/bin/sh\nsleep 1\n", 0o755);
    guest.configure(|site| site.slurm("TaskProlog=/usr/local/sbin/task-prolog"));
    guest.root("mount -o remount,hidepid=2 /proc").ok();
    let run = || styles::run(guest, &LAUNCHER, NEAR, Until::Near);
    let result = panic::catch_unwind(AssertUnwindSafe(run));
    guest.root("mount -o remount,hidepid=0 /proc").ok();
    let (job, workers) = result.unwrap_or_else(|panic| panic::resume_unwind(panic));
    assert_eq!(cpus(&workers), "12-15 12-15 4-7 4-7", "{job}");
}

fn without_cgroups_a_stopped_watcher_ends_with_its_job(guest: &Guest) {
    guest.configure(|site| {
        site.slurm("ProctrackType=proctrack/linuxproc")
            .slurm("TaskPlugin=task/affinity")
    });
    styles::prepare(guest, 0, Until::Started, false);
    let script = "worker rounds 2 && pkill -STOP gpu-affinity-wa && sleep 0.5";
    guest.sbatch(styles::WHOLE_NODE, script).ok();
    nothing_is_left(guest);
    let line = last_closing_line(guest);
    assert!(line.contains("watcher=stuck"), "{line}");
}

#[track_caller]
pub fn nothing_is_left(guest: &Guest) {
    guest.wait_idle();
    let left = guest.root("ps -o stat=,args= -U alice | grep -v ^Z");
    assert_eq!(left.stdout, "", "{left}");
}

/// Runs `work` while the watcher's program is in another directory.
pub fn with_watcher_moved(guest: &Guest, directory: &str, work: impl FnOnce()) {
    guest.root(&format!("mv {WATCHER} {directory}")).ok();
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    guest
        .root(&format!("mv {directory}/gpu-affinity-watcher {WATCHER}"))
        .ok();
    result.unwrap_or_else(|panic| panic::resume_unwind(panic));
}

fn the_watcher_is_the_users_and_holds_nothing_of_the_job(guest: &Guest) {
    styles::prepare(guest, 0, Until::Started, false);
    let script = r#"worker rounds 1; wait; pid=$(pgrep gpu-affinity-wa); kill -USR1 $pid; kill -TERM $pid; worker rounds 2
        ps -o user=,ppid= $pid | xargs
        readlink /proc/$pid/fd/* | grep -v 'pidfd\|^/proc\|^/sys'
        cmp /proc/{$pid,self}/cgroup && tr '\0' '\n' </proc/$pid/environ | cut -d= -f1"#;
    let job = guest.sbatch(styles::WHOLE_NODE, script).ok();
    assert_eq!(
        job.stdout,
        "alice 1\n/memfd:config (deleted)\n/memfd:tally (deleted)\n/dev/null\nGPU_AFFINITY_FACTS\nGPU_AFFINITY_POLICY\n",
        "{job}"
    );
    nothing_is_left(guest);
}

fn no_watcher_runs_where_none_is_wanted(guest: &Guest) {
    styles::prepare(guest, 0, Until::Started, false);
    let script = "for spec in workers=off report off auto; do
        srun -n1 -c16 --gpu-affinity=$spec worker rounds 1 && echo $spec; done; true";
    let job = guest
        .sbatch(
            &format!("{} --gpu-affinity=off", styles::WHOLE_NODE),
            script,
        )
        .ok();
    assert_eq!(job.stdout, "report\nauto\n", "{job}");
}

fn a_missing_watcher_harms_nothing_and_is_never_sought_in_the_users_path(guest: &Guest) {
    with_watcher_moved(guest, "/usr/local/sbin", || {
        let (job, workers) = styles::run(guest, &LAUNCHER, "--gpu-affinity=strict", Until::Rounds);
        assert_eq!(cpus(&workers), UNPLACED, "{job}");
        says_once(
            &job,
            &format!("workers are not placed: {WATCHER}: No such file"),
        );
        assert!(guest.slurmd_log("n1").contains("workers are not placed"));
    });
    with_watcher_moved(guest, "/usr/local/bin", || {
        drop(all_local(guest, &LAUNCHER))
    });
}

/// The signal comes once the workers have been steered, and they then get busy.
pub fn a_stuck_or_killed_watcher_harms_nothing(guest: &Guest) {
    for signal in ["STOP", "KILL"] {
        let script = format!(
            "worker launch LOCAL_WORLD_SIZE worker heap=1 train=2 burst=8 &
            until ls /run/lab/gpu/listed.* &>/dev/null; do sleep 0.5; done; sleep 3; pkill -{signal} gpu; wait"
        );
        let (job, workers) = styles::run(guest, &Style::new("", script.leak()), "", Until::Steps);
        assert_eq!(cpus(&workers), UNPLACED, "{job}");
        nothing_is_left(guest);
        let line = last_closing_line(guest);
        assert!(
            !line.contains("watcher=ok") && !line.contains("moved=0"),
            "{line}"
        );
    }
}

/// The workers start only once NVML hangs. A program that its user cannot read has no readable
/// variables either.
fn a_hung_nvml_and_unreadable_or_huge_environments_harm_nothing(guest: &Guest) {
    let script = r#"cd /run/lab/gpu; : >hang; install -m 111 /usr/bin/sleep unreadable
        CUDA_VISIBLE_DEVICES=0 ./unreadable 600 & hidden=$!
        cp /usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1 libcuda.so.2
        LD_PRELOAD=./libcuda.so.2 python3 -c 'import os, signal; os.open("/dev/nvidia0", os.O_PATH); signal.pause()' & opener=$!
        until [ -e asked ]; do sleep 0.2; done
        ! cat /proc/$hidden/environ 2>&- || exit
        (for n in {1..14}; do printf -v A$n %100000s; export A$n; done; worker launch LOCAL_WORLD_SIZE worker) || exit
        grep Cpus_allowed_list /proc/$hidden/status; kill $hidden $opener; wait"#;
    let (job, _) = all_local(guest, &Style::new("", script).by_driver());
    assert_eq!(job.stdout, "Cpus_allowed_list:\t0-15\n", "{job}");
    nothing_is_left(guest);
}

pub fn ten_thousand_short_lived_processes_harm_nothing(guest: &Guest) {
    let script = "CUDA_VISIBLE_DEVICES=1 worker storm 10000 & storm=$!
        worker launch LOCAL_WORLD_SIZE worker && wait $storm && worker rounds 2";
    all_local(guest, &Style::new("", script));
    nothing_is_left(guest);
}

//! A Slurm that is not on the plugin's list.

use std::process::Command;

use gpu_affinity_lab::host::{check, output, workspace};
use gpu_affinity_lab::judge::{WHOLE, untouched};
use gpu_affinity_lab::{Guest, built};

/// It is real if `LAB_SLURM` names such a Slurm. Otherwise a preloaded library makes this one's
/// programs give the API version of a release to come.
pub fn an_unchecked_release_declines_the_plugin_and_jobs_run(guest: &Guest) {
    let mut releases = Command::new(workspace().join("packaging/releases"));
    let checked = output(releases.arg(built().join("libgpu_affinity.so")));
    if checked.contains(&guest.release.to_string()) {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-nostdlib", "-o"])
            .arg(guest.share().join("future.so"));
        check(cc.arg(workspace().join("tests/lab/guest/future.c")));
        guest
            .root("cp /lab/future.so /usr/lib && echo /usr/lib/future.so >/etc/ld.so.preload")
            .ok();
    }
    let restart = guest.root("systemctl restart slurmd");
    let job = guest.sbatch(WHOLE, "srun -c2 probe");
    let asked = guest.user("srun --gpu-affinity=off true");
    guest.root("rm -f /etc/ld.so.preload").ok();

    restart.ok();
    untouched(&job.ok(), "", 4);
    assert!(
        asked.status != 0 && asked.stderr.contains("unrecognized option"),
        "{asked}"
    );
    let log = guest.slurmd_log("n1");
    let on_the_node = |line: &str| line.contains(".batch]") && line.contains("Incompatible");
    assert!(log.lines().any(on_the_node), "{log}");
}

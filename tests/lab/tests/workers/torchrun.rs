//! PyTorch's own launcher, from conda-forge.

use std::fs;
use std::time::Duration;

use gpu_affinity_lab::{Guest, User};
use gpu_affinity_testkit::conda;

use crate::styles::{self, Until, WHOLE_NODE};
use crate::{NEAR, containers, cpus};

/// Importing torch takes minutes under emulation.
const LIMIT: Duration = Duration::from_secs(1800);
const TORCHRUN: &str = "torchrun --nproc-per-node 4 --master-addr 127.0.0.1 --no-python";

pub fn real_torchrun_has_every_worker_placed(guest: &Guest) {
    let Some(prefix) = conda::environment("torchrun in the lab", &["pytorch-cpu"]) else {
        return;
    };
    containers::share(guest, &prefix, "torch");
    // The overlay remembers each path, which the shared directory would look up on the host every time.
    guest
        .root("mkdir /opt/{torch,empty} && mount -t overlay -o lowerdir=/lab/torch:/opt/empty torch /opt/torch")
        .ok();
    let script = fs::read_to_string(prefix.join("bin/torchrun")).unwrap();
    let script = script.replace(prefix.to_str().unwrap(), "/opt/torch");
    guest.put("/usr/local/bin/torchrun", script, 0o755);
    for line in [
        format!("{TORCHRUN} worker"),
        format!("srun -n1 -c16 {TORCHRUN} --max-restarts 1 worker fail"),
    ] {
        styles::prepare(guest, 4, Until::Near, false);
        let job = format!("lab-batch {WHOLE_NODE} {NEAR} --wrap '{line}'");
        let job = guest.run(User::Alice, &job, LIMIT).ok();
        assert_eq!(
            cpus(&styles::reports(guest)),
            "12-15 12-15 4-7 4-7",
            "{job}"
        );
        gpu_affinity_lab::host::say(format!("{line}: placed, in {:.0?}", job.elapsed));
    }
}

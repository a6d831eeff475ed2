//! The one place where root reads the machine.

use std::fs;
use std::path::Path;

use gpu_affinity_core::config::Site;
use gpu_affinity_core::network::Network;
use gpu_affinity_core::node::{CACHE_FILE, Node, Reader};
use gpu_affinity_core::place::{MachineError, read_machine};
use gpu_affinity_core::slurm::cgroup::StepCgroup;
use gpu_affinity_core::sys::Env;

use crate::slurm;

/// Reads the machine for a step with these variables, under one time limit, and updates the cache.
pub fn read(
    site: &Site,
    env: &Env,
    warnings: &mut Vec<String>,
) -> Result<(Node, Network), MachineError> {
    let files = Reader::new("/");
    let found = read_machine(&files, site, env).map(|node| {
        let network = Network::for_step(&files, &node);
        (node, network)
    });
    if let Some(timeout) = files.timeout() {
        warnings.push(timeout.to_string());
        move_out_of_step(&timeout.readers);
    }
    if let Err(error) = files.save() {
        slurm::log(&format!("cannot save /{CACHE_FILE}: {error}"));
    }
    found
}

/// Moves children that may outlive the step, such as stuck readers, out of the step's cgroup.
///
/// Slurm waits for a step's cgroup to empty, and drains the node if it does not. So these children
/// go to the `system` cgroup beside the jobs, where slurmstepd itself goes at its end.
/// On cgroup v1 Slurm does not wait for slurmstepd's own cgroup.
pub fn move_out_of_step(readers: &[i32]) {
    let Some(step) = StepCgroup::own().filter(|step| step.unified) else {
        return;
    };
    let beside = |above: &Path| above.join("system/cgroup.procs");
    let mut candidates = step.directory.ancestors().map(beside);
    let system = candidates.find(|it| it.exists());
    let system = system.unwrap_or("/sys/fs/cgroup/cgroup.procs".into());
    for reader in readers {
        if let Err(error) = fs::write(&system, reader.to_string())
            && error.raw_os_error() != Some(libc::ESRCH)
        {
            slurm::log(&format!("{}: {error}", system.display()));
        }
    }
}

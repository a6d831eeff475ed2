//! On a Slurm release that is newer than the plugin knows, the plugin only accepts its option.
//!
//! Nobody has checked what that release's calls mean, so the plugin makes no call about a step.

use std::sync::OnceLock;

use gpu_affinity_core::config::{Mode, Spec};
use gpu_affinity_core::slurm::releases::Release;
use gpu_affinity_core::sys::calls::exit_now;

use crate::slurm;

/// Slurm's release, if it is newer than the plugin knows. It is set while the plugin is being loaded.
pub static RELEASE: OnceLock<Release> = OnceLock::new();

fn reason(release: Release) -> String {
    format!("Slurm {release} is later than this plugin knows, so it places nothing")
}

/// In slurmstepd: logs the step's only line.
pub fn log(release: Release) {
    slurm::log(&format!("{}; install a newer package", reason(release)));
}

/// In srun, sbatch and salloc: `strict` is a promise that cannot be kept.
pub fn refuse_strict(release: Release, spec: &Spec) {
    if spec.mode() == Some(Mode::Strict) {
        slurm::print_stderr(&format!(
            "strict is refused: {}. Use --gpu-affinity=auto to run unplaced, and ask your administrator for a newer package.",
            reason(release)
        ));
        exit_now(1);
    }
}

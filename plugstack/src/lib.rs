//! The SPANK plugin behind `--gpu-affinity`: its hooks, in the order that Slurm calls them.
//!
//! No hook returns an error. Before `task_init` that can drain the node, and under `optional` it is
//! ignored. Trouble is kept for `task_init`, where a task can end itself.

mod client;
mod forked;
mod page;
mod prepare;
mod slurm;
mod sys;
mod task;
mod trade;

use std::error::Error;
use std::panic::{self, AssertUnwindSafe};

use slurm_spank::{Context, Plugin, SpankHandle};

use prepare::Launch;

#[derive(Default)]
struct GpuAffinity {
    /// The step that this slurmstepd is launching. Each task inherits a copy.
    launch: Option<Launch>,
}

type HookResult = Result<(), Box<dyn Error>>;

// SAFETY: the trait asks for care with the process's state in Slurm's threads. The one such change
// is to srun's environment, and `sys::set_own_variable` says why it is sound.
#[allow(unsafe_code)]
unsafe impl Plugin for GpuAffinity {
    fn setup(&mut self, _: &mut SpankHandle) -> HookResult {
        // Each hook reports a panic in its own way. This reaches only the plugin's copy of Rust.
        panic::set_hook(Box::new(|_| {}));
        Ok(())
    }

    /// In srun, sbatch, salloc and slurmstepd.
    fn init(&mut self, spank: &mut SpankHandle) -> HookResult {
        if matches!(
            spank.context(),
            Ok(Context::Local | Context::Allocator | Context::Remote)
        ) {
            guarded(|| slurm::register_option(spank))
                .unwrap_or_else(|panic| slurm::log_error(&panic));
        }
        Ok(())
    }

    /// In a client, as the user: checks the SPEC. In slurmstepd, as root: reads the node, once.
    fn init_post_opt(&mut self, spank: &mut SpankHandle) -> HookResult {
        let result = guarded(|| match spank.context() {
            Ok(context @ (Context::Local | Context::Allocator)) => client::check(spank, context),
            Ok(Context::Remote) => self.launch = Launch::prepare(spank),
            _ => {}
        });
        result.unwrap_or_else(|panic| slurm::log_error(&panic));
        Ok(())
    }

    /// In slurmstepd, as root, for each task while all are held: notes Slurm's binding, and trades.
    fn task_post_fork(&mut self, spank: &mut SpankHandle) -> HookResult {
        if let Some(launch) = &mut self.launch {
            guarded(|| forked::task_forked(launch, spank))
                .unwrap_or_else(|panic| slurm::log_error(&panic));
        }
        Ok(())
    }

    /// In each task, as the user, just before its program: plans, and binds or refuses.
    fn task_init(&mut self, spank: &mut SpankHandle) -> HookResult {
        if let Some(launch) = &self.launch {
            guarded(|| task::start(launch, spank)).unwrap_or_else(|panic| slurm::log_error(&panic));
        }
        Ok(())
    }

    fn report_error(&self, _: &mut SpankHandle, error: &dyn Error) {
        slurm::log_error(&error.to_string());
    }
}

/// Turns a panic into a message. One that reached slurm-spank would poison its lock, and under
/// `required` drain the node.
fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        format!("internal error: {}", text.unwrap_or("a panic"))
    })
}

/// The symbols that Slurm looks up.
#[allow(unsafe_code, missing_docs)]
mod exports {
    use slurm_spank::{Plugin, SPANK_PLUGIN};

    SPANK_PLUGIN!(
        b"gpu_affinity",
        include!(concat!(env!("OUT_DIR"), "/slurm_version.rs")),
        super::GpuAffinity
    );

    // The macro exports all twelve hooks. Slurm starts a process for each job's prolog and epilog
    // if it finds those, and under `contain_spank` one for each call of some others.
    std::arch::global_asm!(
        ".hidden slurm_spank_job_prolog",
        ".hidden slurm_spank_local_user_init",
        ".hidden slurm_spank_user_init",
        ".hidden slurm_spank_task_init_privileged",
        ".hidden slurm_spank_task_exit",
        ".hidden slurm_spank_job_epilog",
        ".hidden slurm_spank_slurmd_exit",
        ".hidden slurm_spank_exit",
        ".hidden spank_option_callback",
    );
}

//! The SPANK plugin behind `--gpu-affinity`: its hooks, in the order that Slurm calls them.
//!
//! No hook returns an error. Before `task_init` an error can drain the node, and under `optional` Slurm
//! ignores it. So a failure is remembered until `task_init`, where a task can end itself.

mod client;
mod client_variables;
mod container;
mod exports;
mod launch;
mod page;
mod passive;
mod root;
mod slurm;
mod sys;
mod task;
mod watcher_program;

use std::error::Error;
use std::panic::{self, AssertUnwindSafe};

use slurm_spank::{Context, Plugin, SpankHandle};

#[derive(Default)]
struct GpuAffinity {
    /// Held from `init` until `init_post_opt`.
    node_files: Option<root::NodeFiles>,
    /// In a task: its root directory before any plugin's `task_init`.
    root_directory: Option<container::RootDirectory>,
    /// The step that this slurmstepd is launching. Each task inherits a copy. Root's code is never
    /// given the page's reader.
    step: Option<(root::Root, page::Reader)>,
}

type HookResult = Result<(), Box<dyn Error>>;

// SAFETY: the trait asks for care with the process's state in Slurm's threads. The one such change
// is to srun's environment, and `sys::set_own_variable` says why it is sound.
#[allow(unsafe_code)]
unsafe impl Plugin for GpuAffinity {
    fn setup(&mut self, _: &mut SpankHandle) -> HookResult {
        // Each hook reports a panic in its own way. This setting affects only the plugin's copy of
        // Rust's standard library.
        panic::set_hook(Box::new(|_| {}));
        Ok(())
    }

    /// In srun, sbatch, salloc and slurmstepd.
    fn init(&mut self, spank: &mut SpankHandle) -> HookResult {
        hook(|| match spank.context() {
            Ok(Context::Local | Context::Allocator) => client::start(spank),
            Ok(Context::Remote) => {
                slurm::register_option(spank);
                if passive::RELEASE.get().is_none() {
                    self.node_files = root::NodeFiles::open(spank);
                }
            }
            _ => {}
        })
    }

    /// In a client, as the user: checks the SPEC. In slurmstepd, as root: reads the machine, once.
    fn init_post_opt(&mut self, spank: &mut SpankHandle) -> HookResult {
        hook(|| match spank.context() {
            Ok(context @ (Context::Local | Context::Allocator)) => client::check(spank, context),
            Ok(Context::Remote) => match passive::RELEASE.get() {
                Some(&release) => passive::log(release),
                None => self.step = root::prepare(spank, self.node_files.take()),
            },
            _ => {}
        })
    }

    /// In each task, as root, just after its fork: notes its root directory.
    fn task_init_privileged(&mut self, _: &mut SpankHandle) -> HookResult {
        hook(|| {
            if let Some((root, _)) = &self.step
                && root.launch.is_active()
            {
                self.root_directory = container::RootDirectory::current();
            }
        })
    }

    /// In slurmstepd, as root, for each task while all are held: settles the step's cores.
    fn task_post_fork(&mut self, spank: &mut SpankHandle) -> HookResult {
        hook(|| {
            if let Some((root, _)) = &mut self.step {
                root.task_forked(spank);
            }
        })
    }

    /// In each task, as the user, just before its program: plans, and binds or refuses.
    fn task_init(&mut self, spank: &mut SpankHandle) -> HookResult {
        let start = || {
            if let Some((root, page)) = &self.step {
                task::start(&root.launch, page, spank);
            }
        };
        let before = self.root_directory.take();
        container::outside(before, || hook(start))
    }

    /// In slurmstepd, as root, as each task ends: after the last, ends the watcher and logs its numbers.
    fn task_exit(&mut self, spank: &mut SpankHandle) -> HookResult {
        hook(|| {
            if let Some((root, _)) = &mut self.step {
                root.task_ended(spank);
            }
        })
    }

    fn report_error(&self, _: &mut SpankHandle, error: &dyn Error) {
        slurm::log_error(&error.to_string());
    }
}

/// Runs the body of a hook. A panic is logged, and the hook always succeeds.
fn hook(work: impl FnOnce()) -> HookResult {
    guarded(work).unwrap_or_else(|panic| slurm::log_error(&panic));
    Ok(())
}

/// Turns a panic into a message. A panic that reached slurm-spank would poison its lock, and under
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

//! All that slurmstepd does as root. Each part reads, calls a pure function of the core, and writes.
//!
//! `docs/architecture.md` lists the operations in order.

mod cores;
mod job;
mod logger;
mod machine;
mod node_files;
mod prepare;
mod watcher;
mod without_gpus;

pub use node_files::NodeFiles;
pub use prepare::prepare;

use gpu_affinity_core::config::{Arguments, Spec};
use slurm_spank::SpankHandle;

use crate::launch::Launch;
use crate::page;

/// Root's side of a launch.
pub struct Root {
    pub launch: Launch,
    arguments: Arguments,
    /// The SPEC that the user gave.
    spec: Option<Spec>,
    page: page::Writer,
    /// The tasks' processes, as they are forked.
    pids: Vec<i32>,
    /// How many tasks have ended.
    ended: usize,
    lock: Option<cores::JobLock>,
    logger: Option<logger::Logger>,
}

impl Root {
    /// Called after each fork. The tasks are held until the last call returns.
    pub fn task_forked(&mut self, spank: &SpankHandle) {
        self.pids.extend(spank.task_pid().ok());
        // The cores are chosen only in the last call. Slurm binds each task just before that task's call,
        // and fails if the cpuset has changed by then.
        if self.pids.len() == self.launch.step.tasks {
            let lock = self.lock.take();
            let mut cpus = cores::assign_cores(self, lock);
            if self.launch.is_active() {
                cpus.note_whole_node(&self.launch.step);
            }
            self.page.post(&cpus, &self.pids);
        }
    }

    /// Called after each task has ended.
    pub fn task_ended(&mut self, spank: &SpankHandle) {
        self.ended += 1;
        if self.ended == self.launch.step.tasks {
            watcher::end(&self.launch, spank);
            if let Some(logger) = &mut self.logger {
                logger.report_trouble();
            }
        }
    }
}

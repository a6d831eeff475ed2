//! All that slurmstepd does as root. Each part reads, calls a pure function of the core, and writes.
//!
//! `docs/architecture.md` lists the operations in order.

mod cores;
mod machine;
mod prepare;
mod watcher;

pub use prepare::prepare;

use std::io;

use gpu_affinity_core::config::{Arguments, ConfigError, Spec};
use gpu_affinity_core::limits;
use slurm_spank::SpankHandle;

use crate::launch::{Launch, Work};
use crate::{page, slurm};

/// Root's side of a launch.
pub struct Root {
    pub launch: Launch,
    arguments: Arguments,
    /// The user's words.
    spec: Option<Spec>,
    page: page::Writer,
    /// The tasks' processes, as they are forked.
    pids: Vec<i32>,
    ended: usize,
    arrival: Option<cores::Arrival>,
}

/// The plugin's own trouble, which leaves a step as Slurm made it.
#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("{0} tasks on one node are over the limit of {max}", max = limits::TASKS)]
    TooManyTasks(usize),
    #[error("cannot map a shared page: {0}")]
    Page(io::Error),
    #[error(transparent)]
    Variable(#[from] slurm::EnvError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Machine(#[from] machine::MachineError),
    #[error("{0}")]
    Panic(String),
}

impl Root {
    /// After each fork. The tasks are held until the last call returns.
    pub fn task_forked(&mut self, spank: &SpankHandle) {
        self.pids.extend(spank.task_pid().ok());
        // Slurm binds each task just before its call, and fails if the cpuset has changed by then.
        if self.pids.len() == self.launch.step.tasks {
            let arrival = self.arrival.take();
            let cpus = cores::settle(self, arrival);
            if self.page.is_mapped() {
                self.page.post(&cpus, &self.pids);
            }
        }
    }

    /// After each task has ended.
    pub fn task_ended(&mut self) {
        self.ended += 1;
        let Launch { step, settings, .. } = &self.launch;
        let may_run = settings.watches_workers() && matches!(self.launch.work, Work::Place(..));
        if may_run && self.ended == step.tasks {
            watcher::end();
        }
    }
}

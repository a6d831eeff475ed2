//! Makes the moves that the library's [`Steerer`] decides on.

use std::time::Duration;

use gpu_affinity_core::node::Core;
use gpu_affinity_core::sys::{bind, host};
use gpu_affinity_core::worker::brief_mask::MaskUse;
use gpu_affinity_core::worker::steer::{GpuProcess, Move, Obstacle, Steerer};

use crate::context::StepContext;
use crate::masks::MaskKeeper;
use crate::sampler::Look;
use crate::step::StepProcesses;

/// The step counts as settled once no thread has had to be moved for this long.
const SETTLING: Duration = Duration::from_secs(10);

pub struct Steering {
    steerer: Steerer,
    unsettled_until: Duration,
}

impl Steering {
    pub fn new(context: &StepContext) -> Self {
        let usable = |core: &Core| &core.cpus() - &context.isolated;
        Self {
            steerer: Steerer::new(context.config.node.cores.iter().map(usable).collect()),
            unsettled_until: Duration::ZERO,
        }
    }

    /// Whether threads should be looked at often.
    pub fn is_unsettled(&self, now: Duration) -> bool {
        now < self.unsettled_until
    }

    /// Steers the threads that need it. Gives the moves that were made, each with the position of its process.
    pub fn steer(
        &mut self,
        step: &StepProcesses,
        look: &Look,
        masks: &mut MaskKeeper,
        now: Duration,
    ) -> Vec<(usize, Move)> {
        let workers = look
            .holders
            .iter()
            .filter(|it| step.processes[it.0].is_worker);
        let workers = Vec::from_iter(workers.map(|(_, process)| process));
        let idle_cores = look.idle_cores.as_deref();
        let decided = self.steerer.decide(&workers, idle_cores, now);
        if decided.is_unsettled {
            self.unsettled_until = now + SETTLING;
        }
        let mut made = Vec::new();
        for wanted in decided.moves {
            let (Some(position), Ok(whole)) = (step.position(wanted.pid), bind::whole_cpuset())
            else {
                continue;
            };
            let watched = &step.processes[position];
            // The thread may still have an earlier brief mask, which must not be given back as its real one.
            if masks
                .right_mask(watched, wanted.thread, &wanted.real)
                .is_some()
            {
                continue;
            }
            let used = MaskUse {
                task: watched.task,
                pid: wanted.pid,
                thread: wanted.thread,
                real: wanted.real.clone(),
                since: host::ticks_since_boot(),
            };
            // An error means that the thread has ended, or is not the user's to move.
            if bind::steer(wanted.thread, &wanted.brief.cpus, &wanted.real, &whole).unwrap_or(false)
            {
                masks.note_move(watched, &wanted.brief, used, now);
                made.push((position, wanted));
            }
        }
        made
    }

    /// What keeps a process that is far from being steered, if anything is known to.
    pub fn obstacle(&self, process: &GpuProcess, look: &Look, now: Duration) -> Option<Obstacle> {
        match process.obstacle(look.idle_cores.as_deref()) {
            None if self.steerer.is_waiting(process.pid, now) => Some(Obstacle::PulledBack),
            seen => seen,
        }
    }
}

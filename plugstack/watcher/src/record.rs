//! Counts what becomes of the step's workers, for its closing line.

use std::time::Duration;

use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::place::forecast::{self, Prospect};
use gpu_affinity_core::place::report::{
    FarProcess, MaskSource, Rivals, Stage, StepAccounts, StepView, WorkerSample,
};
use gpu_affinity_core::sys::{CpuSet, host};
use gpu_affinity_core::worker::config::WatcherConfig;
use gpu_affinity_core::worker::driving::RanLocal;
use gpu_affinity_core::worker::lift::lifts_rank;
use gpu_affinity_core::worker::policy::Policy;

use crate::process::WatchedProcess;
use crate::sampler::Look;
use crate::steering::Steering;
use crate::step::StepProcesses;

/// The numbers are written at least this often. Root takes a watcher for stuck after several times as long.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// Keeps the step's numbers, and writes them where root can read them.
pub struct Recorder<'a> {
    config: &'a WatcherConfig,
    accounts: StepAccounts,
    /// Under `report`: the GPUs that each task's workers held, and the mask that `auto` would then give it.
    under_auto: Option<(Vec<Vec<GpuIndex>>, Vec<CpuSet>)>,
    /// When the numbers are to be written again, if they do not change.
    due: Duration,
}

impl<'a> Recorder<'a> {
    pub fn new(config: &'a WatcherConfig) -> Self {
        Self {
            config,
            accounts: StepAccounts::default(),
            under_auto: None,
            due: Duration::ZERO,
        }
    }

    /// Records a look. It was taken before this round's moves.
    pub fn add(&mut self, step: &StepProcesses, look: &Look, steering: &Steering, now: Duration) {
        self.accounts.close_ended(|id| step.has(id));
        let masks = self.masks(step, look);
        let mut loads = Vec::new();
        let mut idle_cores = look.idle_cores.clone().unwrap_or_default();
        for ((position, holder), mask) in look.holders.iter().zip(&masks) {
            let watched = &step.processes[*position];
            let near = &holder.near.all;
            let Some(main) = holder.threads.first() else {
                continue;
            };
            let mut seen = WorkerSample {
                ran: RanLocal::of(&holder.threads, near),
                ..WorkerSample::default()
            };
            let runs_near = seen.ran.is_mostly_near();
            let mut obstacle = steering.obstacle(holder, look, now);
            if !self.config.policy.acts() {
                let prospect = forecast::prospect(holder, mask, runs_near, &mut idle_cores);
                seen.near_under_auto = Some(prospect == Prospect::Near);
                obstacle = match prospect {
                    Prospect::Near => None,
                    Prospect::Far(obstacle) => obstacle,
                };
            }
            if !runs_near {
                let all = look.holders.iter().map(|it| &it.1.near.all).zip(&masks);
                seen.advice = Some(self.view().advise(&FarProcess {
                    near,
                    mask,
                    source: self.source_of(mask, &main.mask, watched),
                    stage: Stage::Running(obstacle),
                    rivals: Rivals::among(near, all),
                }));
            }
            self.accounts.add_look(watched.id(), seen, look.elapsed);
            if let Some(sample) = &look.loads
                && let Some(&load) = sample.of_holder.get(position)
            {
                loads.push((watched.id(), watched.task, load));
            }
            self.due = Duration::ZERO;
        }
        if let Some(sample) = &look.loads {
            self.accounts.add_loads(&loads, sample.elapsed);
        }
    }

    /// Who set a worker's CPU mask. Under `report`, `mask` is the one that `auto` would have given it, and
    /// may differ from its `real` one.
    fn source_of(&self, mask: &CpuSet, real: &CpuSet, watched: &WatchedProcess) -> MaskSource {
        let defaults = &watched.default_masks;
        let is_default = mask != real
            || *mask == self.config.tasks[watched.task].given
            || (defaults.holds(mask) && defaults.mpiruns() != Some(mask));
        let variables = &watched.variables;
        MaskSource::of(
            is_default,
            variables.has_openmp_binding,
            variables.is_mpi_rank,
        )
    }

    fn view(&self) -> StepView<'a> {
        StepView {
            node: &self.config.node,
            policy: &self.config.policy,
            has_watcher: true,
            facts: self.config.facts,
            job: self.config.job.as_ref(),
            cpus: Some(&self.config.pool),
        }
    }

    /// The mask of each holder's main thread. Under `report`, the one that it would have under `auto`.
    fn masks(&mut self, step: &StepProcesses, look: &Look) -> Vec<CpuSet> {
        let own = look
            .holders
            .iter()
            .map(|(_, it)| it.threads.first().map(|main| main.mask.clone()));
        let mut masks = Vec::from_iter(own.map(Option::unwrap_or_default));
        let Policy::Observe { under_auto } = &self.config.policy else {
            return masks;
        };
        let mut held = vec![Vec::new(); self.config.tasks.len()];
        for watched in look.holders.iter().map(|it| &step.processes[it.0]) {
            held[watched.task].extend(&watched.gpus.held);
        }
        self.under_auto.take_if(|(earlier, _)| *earlier != held);
        let (_, of_tasks) = self.under_auto.get_or_insert_with(|| {
            let of_tasks = forecast::task_masks(self.config, under_auto, &held);
            (held, of_tasks)
        });
        for ((position, holder), mask) in look.holders.iter().zip(&mut masks) {
            let watched = &step.processes[*position];
            let of_task = &of_tasks[watched.task];
            let is_lifted = watched.may_be_bound()
                && watched
                    .default_masks
                    .mpiruns()
                    .is_some_and(|it| lifts_rank(holder, it, of_task));
            if is_lifted || *mask == self.config.tasks[watched.task].at_launch {
                *mask = of_task.clone();
            }
        }
        masks
    }

    /// Records moves at once, since a worker may end before the next look.
    pub fn note_moves(&mut self, step: &StepProcesses) {
        for watched in step.processes.iter().filter(|it| it.was_moved) {
            if self.accounts.note_move(watched.id()) {
                self.due = Duration::ZERO;
            }
        }
    }

    /// Writes the numbers over the earlier ones in the standard output, which root reads at the step's end.
    pub fn write(&mut self, now: Duration, is_final: bool) {
        if now >= self.due || is_final {
            self.due = now + HEARTBEAT;
            let counts = self
                .accounts
                .counts(&self.view(), host::monotonic_time(), is_final);
            // If this fails, root logs that it has no numbers.
            let _ = rustix::io::pwrite(rustix::stdio::stdout(), &counts.to_bytes(), 0);
        }
    }
}

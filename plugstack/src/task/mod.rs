//! All that a task does, as the user, just before its program runs.

mod command;
mod refuse;
mod speak;
mod unlisted;
mod watcher;

use std::time::Duration;

use gpu_affinity_core::config::Mode;
use gpu_affinity_core::network::{Network, UcxSetup};
use gpu_affinity_core::node::Node;
use gpu_affinity_core::numbering::{self, Masks, VisibleGpus};
use gpu_affinity_core::place::report::StepResult;
use gpu_affinity_core::place::{PeerGpus, PlacementContext, TaskInputs, watcher_config};
use gpu_affinity_core::slurm::StepCpus;
use slurm_spank::SpankHandle;

use crate::launch::{Launch, LaunchAction};
use crate::page::OncePerNode;
use crate::{guarded, page, slurm};

/// How long a task waits for the others. Slurm releases the tasks together, so the wait is this long
/// only if a task has died.
const EXCHANGE_WAIT: Duration = Duration::from_secs(5);

/// The task that this process is about to become.
struct Task<'a> {
    launch: &'a Launch,
    page: &'a page::Reader,
    spank: &'a SpankHandle<'a>,
    rank: usize,
    /// The step's CPUs, if root could write them to the shared page.
    cpus: Option<StepCpus>,
    pids: Vec<i32>,
}

pub fn start(launch: &Launch, page: &page::Reader, spank: &SpankHandle) {
    let rank = usize::try_from(spank.task_id().unwrap_or(0)).unwrap_or(0);
    let (cpus, pids) = page.posted().unzip();
    let task = Task {
        launch,
        page,
        spank,
        rank,
        cpus,
        pids: pids.unwrap_or_default(),
    };
    if rank == 0 {
        for warning in &launch.warnings {
            task.warn(warning);
        }
    }
    if task.cpus.as_ref().is_some_and(|cpus| cpus.moved) {
        slurm::change_env(spank, &launch.step.stale_binding(true))
            .unwrap_or_else(|error| slurm::log(&error.to_string()));
        if rank == 0 {
            task.warn_if_displaced();
        }
    }
    match &launch.action {
        LaunchAction::Off if rank == 0 => task.log(StepResult::Kept, None, None),
        LaunchAction::Nothing | LaunchAction::Off => {}
        LaunchAction::Watch(node) => task.watch(node),
        LaunchAction::Broken(trouble) => task.give_up(trouble.into(), &trouble.to_string(), false),
        LaunchAction::Place(node, network) => match guarded(|| task.place(node, network)) {
            Ok(Ok(())) => {}
            Ok(Err(why)) => task.give_up("task", &why, true),
            Err(why) => task.give_up("panic", &why, true),
        },
    }
}

impl Task<'_> {
    fn place(&self, node: &Node, network: &Network) -> Result<(), String> {
        let launch = self.launch;
        let Launch {
            settings,
            step,
            site,
            ..
        } = launch;
        let cpus = self
            .cpus
            .as_ref()
            .ok_or("slurmstepd did not note the tasks' CPUs")?;
        let env = slurm::env(self.spank);
        let visible = VisibleGpus::read(node, numbering::openable(node), &env, Masks::All);
        let peers = if step.needs_gpu_exchange(&env) {
            self.page
                .exchange_gpus(self.rank, &visible.gpus, EXCHANGE_WAIT)
        } else {
            PeerGpus::Alike
        };
        let ucx = || {
            let search = || UcxSetup::read(&env);
            let found = self
                .page
                .once(OncePerNode::FindUcx, self.rank, EXCHANGE_WAIT, search);
            found.unwrap_or_default()
        };
        let context = PlacementContext {
            node,
            network,
            nic: &site.nic,
            settings,
            ucx: &ucx,
        };
        let finding = self.finding(&env);
        slurm::change_env(self.spank, &self.mark_for_steps(&finding))
            .map_err(|error| error.to_string())?;
        let inputs = TaskInputs {
            finding: &finding,
            context,
            step,
            cpus,
            env: &env,
            visible: &visible,
            peers: &peers,
        };
        let outcome = inputs.decide(self.rank).unwrap_or_else(|refusal| {
            self.refuse(
                &refusal.to_string(),
                (StepResult::Refused, (&refusal.reason).into()),
                false,
            )
        });
        let mut warnings = Vec::new();
        if settings.mode != Mode::Report {
            let warning = outcome
                .apply()
                .map_err(|error| format!("task {}: {error}", self.rank))?;
            if self.rank == 0 {
                warnings.extend(warning);
            }
            slurm::change_env(self.spank, &outcome.changes).map_err(|error| error.to_string())?;
        }
        if self.rank == 0 {
            if let Some(config) = watcher_config(&inputs, &outcome, &self.pids) {
                warnings.extend(watcher::start(&config, launch));
            }
            self.log(outcome.result, Some(&outcome), None);
        }
        for line in outcome.kind.iter().chain(&outcome.real_masks) {
            self.print_stderr(line);
        }
        for message in outcome.messages.iter().chain(&warnings) {
            self.warn(message);
        }
        Ok(())
    }
}

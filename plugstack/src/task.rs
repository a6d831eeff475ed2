//! In each task, as the user, just before its program runs.

use std::time::Duration;

use gpu_affinity_core::bind;
use gpu_affinity_core::config::Mode;
use gpu_affinity_core::env::Env;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::report::{LogLine, Verdict};
use gpu_affinity_core::step::{Briefing, Kind, Masks, Scene, Selection, Siblings};
use slurm_spank::SpankHandle;

use crate::prepare::{Launch, Work};
use crate::{guarded, slurm, sys};

/// `EX_CONFIG` of sysexits.h.
const REFUSED: i32 = 78;
/// Slurm releases the tasks together, so only one that has died takes this long.
const MEETING_WAIT: Duration = Duration::from_secs(5);
const SCANCEL_WAIT: Duration = Duration::from_secs(5);

struct Task<'a> {
    launch: &'a Launch,
    spank: &'a SpankHandle<'a>,
    rank: usize,
    briefing: Option<Briefing>,
}

pub fn start(launch: &Launch, spank: &SpankHandle) {
    let rank = spank
        .task_id()
        .ok()
        .and_then(|rank| usize::try_from(rank).ok())
        .unwrap_or(0);
    let task = Task {
        launch,
        spank,
        rank,
        briefing: launch.page.as_ref().and_then(|page| page.briefing()),
    };
    if rank == 0 {
        launch
            .warnings
            .iter()
            .for_each(|warning| task.warn(warning));
    }
    if task
        .briefing
        .as_ref()
        .is_some_and(|briefing| briefing.moved)
    {
        slurm::change_env(spank, &launch.step.stale_binding(true))
            .unwrap_or_else(|error| slurm::log(&error));
    }
    match &launch.work {
        Work::Off if rank == 0 => task.log(Verdict::Kept, None),
        Work::Nothing | Work::Off => {}
        Work::Broken(why) => task.give_up(why),
        Work::Place(node) => guarded(|| task.place(node))
            .and_then(|placed| placed)
            .unwrap_or_else(|why| task.give_up(&why)),
    }
}

impl Task<'_> {
    fn place(&self, node: &Node) -> Result<(), String> {
        let Launch {
            step,
            policy,
            site,
            page,
            ..
        } = self.launch;
        let (page, briefing) = page
            .as_ref()
            .zip(self.briefing.as_ref())
            .ok_or("slurmstepd did not note the tasks' CPUs")?;
        let env: Env = slurm::env(self.spank);
        let selection = Selection::read(node, bind::openable(node), &env, Masks::Slurms);
        let siblings = if step.must_meet(&env) {
            page.meet(self.rank, &selection.gpus, MEETING_WAIT)
        } else {
            Siblings::Alike
        };
        let scene = Scene {
            step,
            node,
            policy,
            nic: &site.nic,
            briefing,
            env: &env,
            selection: &selection,
            siblings: &siblings,
        };
        let decision = scene
            .decide(self.rank)
            .unwrap_or_else(|refusal| self.refuse(&refusal.to_string(), Verdict::Refused));
        if policy.mode != Mode::Report {
            bind::apply(&decision.placement, decision.binds_cpus)
                .map_err(|error| format!("task {}: {error}", self.rank))?;
            slurm::change_env(self.spank, &decision.changes)?;
        }
        if self.rank == 0 {
            self.log(decision.verdict, Some(decision.local));
            decision
                .messages
                .iter()
                .for_each(|message| self.warn(message));
        }
        Ok(())
    }

    /// The plugin's own trouble leaves the task as Slurm made it, unless the user typed `strict`.
    fn give_up(&self, why: &str) {
        if self.launch.insists() {
            self.refuse(
                &format!("strict placement is impossible: {why}"),
                Verdict::Error,
            );
        }
        self.once(Duration::ZERO, || {
            self.log(Verdict::Error, None);
            self.warn(&format!("not placed: {why}"));
        });
    }

    /// Ends the task itself, because under `optional` Slurm would ignore an error and run it.
    fn refuse(&self, message: &str, verdict: Verdict) -> ! {
        self.once(SCANCEL_WAIT + Duration::from_secs(1), || {
            self.log(verdict, None);
            slurm::tell(&self.on_this_node(message));
            slurm::log(message);
            self.end_step_elsewhere();
        });
        sys::exit_now(REFUSED)
    }

    fn end_step_elsewhere(&self) {
        let step = &self.launch.step;
        if let Kind::Srun(id) = step.kind
            && (step.nodes > 1 || step.env.contains_key("SLURM_HET_SIZE"))
        {
            let name = format!("{}.{id}", step.job);
            let why = match gpu_affinity_core::slurm::run(
                &self.launch.site.slurm,
                "scancel",
                &[&name],
                SCANCEL_WAIT,
            ) {
                Ok(output) if output.status.success() => return,
                Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
                Err(error) => error.to_string(),
            };
            slurm::tell(&self.on_this_node(&format!(
                "the step may still run on other nodes; scancel {name}: {why}"
            )));
        }
    }

    fn once(&self, limit: Duration, speak: impl FnOnce()) {
        match &self.launch.page {
            Some(page) => page.once(limit, speak),
            None if self.rank == 0 => speak(),
            None => {}
        }
    }

    /// To the user if they gave a SPEC or the site wants `verbose`, and else only to the log.
    fn warn(&self, message: &str) {
        if self.launch.spec.is_some() || self.launch.policy.verbose {
            slurm::tell(&self.on_this_node(message));
        }
        slurm::log(&format!(
            "job {}: {}",
            self.launch.step.job,
            message.lines().next().unwrap_or("")
        ));
    }

    fn log(&self, verdict: Verdict, local: Option<(usize, usize)>) {
        let traded = self
            .briefing
            .as_ref()
            .is_some_and(|briefing| briefing.traded);
        slurm::log(
            &LogLine {
                step: &self.launch.step,
                mode: self.launch.policy.mode,
                verdict,
                local,
                traded,
            }
            .to_string(),
        );
    }

    fn on_this_node(&self, message: &str) -> String {
        match self.spank.getenv_lossy("SLURMD_NODENAME") {
            Ok(Some(node)) => format!("{node}: {message}"),
            _ => message.to_owned(),
        }
    }
}

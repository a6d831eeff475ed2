//! The pipeline as one task of a Slurm step runs it.

use super::{PlacementContext, PlannedStep, TaskActions, WatcherOrders, place, record};
use crate::config::{Mode, Visible};
use crate::node::GpuIndex;
use crate::numbering::{Order, VisibleGpus, deal};
use crate::place::report::{Advice, Change, StepResult, task_table};
use crate::plan::{self, CommandKind, Note, NumaIndex, Refusal, Request};
use crate::script::{CommandSigns, Sign};
use crate::slurm::{Step, StepCpus, StepType, flags};
use crate::sys::{Env, quoted};
use crate::worker::facts::{NoTrade, StepFacts};
use crate::worker::policy::WATCHED_VARIABLE;

/// What a task has learnt about the GPUs of the step's other tasks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PeerGpus {
    /// Slurm bound no GPUs to tasks, so every task has the same GPUs as this one.
    Alike,
    /// Every task reported its GPUs. They are listed by local rank.
    Met(Vec<Vec<GpuIndex>>),
    /// Some task did not report its GPUs in time.
    Missing,
}

/// What a task knows in `task_init`.
pub struct TaskInputs<'a> {
    /// The machine and the settings in force.
    pub context: PlacementContext<'a>,
    /// The task's step.
    pub step: &'a Step,
    /// The signs that were found in the step's command.
    pub finding: &'a CommandSigns,
    /// The step's CPUs, as root reported them.
    pub cpus: &'a StepCpus,
    /// The task's environment variables.
    pub env: &'a Env,
    /// The GPUs that those variables select.
    pub visible: &'a VisibleGpus,
    /// The other tasks' GPUs.
    pub peers: &'a PeerGpus,
}

impl TaskInputs<'_> {
    /// Decides the CPUs, memory policy, variables and messages of the task with this local rank.
    pub fn decide(&self, rank: usize) -> Result<TaskActions, Refusal> {
        let settings = self.context.settings;
        let judgement =
            self.step
                .judge(self.finding, settings, self.visible, self.bound().is_some());
        let request = self.request(judgement.handling);
        let placed =
            place(self.context, request).map_err(|refusal| refusal.beside(&self.cpus.busy()))?;
        let mut changes = self.step.stale_binding(placed.plan.binds_cpus);
        let has_any = placed.plan.binds_cpus || !placed.plan.tasks[rank].gpus.is_empty();
        if has_any && self.context.settings.mode != Mode::Report {
            changes.extend(placed.variables(rank, self.visible, self.env));
            if judgement.handling != CommandKind::BindsItself {
                changes.extend(self.step.forced_mem_bind(self.env));
                if self.has_watcher() {
                    changes.insert(WATCHED_VARIABLE.into(), Some("yes".into()));
                }
            }
        }
        let is_plain = judgement.handling == CommandKind::Plain;
        let mut local = None;
        let mut cause = None;
        let mut messages = Vec::new();
        let mut watching = None;
        let mut real_masks = None;
        if rank == 0 {
            let before = self.local_before(&placed);
            let facts = self.facts(&placed);
            if is_plain {
                local = Some((before, placed.plan.local_tasks()));
            }
            watching = self.watching(&placed, judgement.sign.as_ref(), facts);
            let advice = placed.advice(self.cpus.job.as_ref(), facts, watching.is_some());
            cause = placed.cause(advice);
            messages = self.messages(&placed, before, advice);
            real_masks = self.real_masks(&placed);
        }
        let is_shell = self.is_shell(&placed);
        let mut outcome = placed.outcome(rank, record::recorded(self.env, changes), messages);
        outcome.local = local;
        outcome.cause = cause;
        outcome.real_masks = real_masks;
        // The watcher places a launcher's workers in any case, so a doubt about their GPUs is not worth a message.
        let is_worth_telling = settings.typed_mode.is_some()
            && match judgement.handling {
                CommandKind::Plain => false,
                CommandKind::BindsItself => true,
                _ => {
                    outcome.result != StepResult::Launcher
                        && matches!(self.step.kind, StepType::Srun(_))
                }
            };
        let is_asked_for =
            settings.verbose && (!is_shell || judgement.handling == CommandKind::BindsItself);
        if rank == 0 && (is_asked_for || is_worth_telling) {
            outcome.kind = Some(judgement.explain(settings));
        }
        outcome.watching = watching;
        if outcome.result == StepResult::Kept && self.cpus.traded {
            outcome.result = StepResult::Placed;
        }
        Ok(outcome)
    }

    fn has_watcher(&self) -> bool {
        self.context.settings.watches_workers() && !self.step.waits_for_children()
    }

    fn watching(
        &self,
        placed: &PlannedStep,
        sign: Option<&Sign>,
        facts: StepFacts,
    ) -> Option<WatcherOrders> {
        if !self.has_watcher() {
            return None;
        }
        let granted = flags::count(self.env, "SLURM_CPUS_ON_NODE");
        let pool = placed.worker_pool(granted);
        Some(WatcherOrders {
            policy: placed.policy(sign, granted),
            pool: pool.unwrap_or_else(|| self.cpus.given.iter().collect()),
            facts,
        })
    }

    fn facts(&self, placed: &PlannedStep) -> StepFacts {
        let mut facts = placed.facts(self.cpus.job.as_ref());
        let count = |name| flags::count(&self.step.env, name);
        facts.is_confined = self.cpus.cpuset.is_some();
        facts.holds_node |= self.step.job_holds(&self.context.node.cpus());
        if !matches!(self.step.kind, StepType::Srun(_)) {
            let in_all = count("SLURM_NTASKS").unwrap_or(1);
            let on_node = in_all.div_ceil(count("SLURM_JOB_NUM_NODES").unwrap_or(1));
            facts.is_script = true;
            facts.is_launcher = true;
            facts.tasks_asked_for = count("SLURM_NTASKS_PER_NODE").unwrap_or(on_node);
        }
        if self.step.env.contains_key("SLURM_CPU_FREQ_REQ") {
            facts.no_trade.get_or_insert(NoTrade::SrunOption);
        } else if self.step.spares_siblings(self.context.settings) {
            facts.no_trade.get_or_insert(NoTrade::ScriptBinds);
        } else if !self.cpus.busy().is_empty() {
            facts.no_trade.get_or_insert(NoTrade::Siblings);
        }
        facts
    }

    /// Whether the task is a job's script or shell that keeps its CPUs. It holds no GPU itself.
    fn is_shell(&self, placed: &PlannedStep) -> bool {
        !matches!(self.step.kind, StepType::Srun(_)) && !placed.plan.binds_cpus
    }

    fn real_masks(&self, placed: &PlannedStep) -> Option<String> {
        let tasks = &placed.plan.tasks;
        let have_changed = tasks.iter().map(|task| &task.cpus).ne(&self.cpus.given);
        if !flags::prints_masks(&self.step.env)
            || !have_changed
            || self.context.settings.mode == Mode::Report
        {
            return None;
        }
        let each = tasks
            .iter()
            .enumerate()
            .map(|(rank, task)| format!("task {rank} has {}", task.cpus));
        Some(format!(
            "the CPU masks that Slurm printed no longer hold: {}",
            Vec::from_iter(each).join("; ")
        ))
    }

    /// Each task's GPUs as Slurm bound them, if it did.
    pub(super) fn bound(&self) -> Option<&[Vec<GpuIndex>]> {
        let PeerGpus::Met(each) = self.peers else {
            return None;
        };
        (flags::binds_gpus(self.env) || each.iter().any(|gpus| *gpus != each[0])).then_some(each)
    }

    /// The planner's request. Unless Slurm bound GPUs to the tasks, the visible GPUs are dealt out among them.
    fn request(&self, handling: CommandKind) -> Request {
        let PlacementContext { node, settings, .. } = self.context;
        let request = |gpus| {
            self.cpus
                .request(self.step, settings, handling, gpus, self.env)
        };
        if let Some(each) = self.bound() {
            return request(each.to_vec());
        }
        let devices = match (
            settings.visible,
            super::order(&request(Vec::new()), settings),
        ) {
            _ if *self.peers == PeerGpus::Missing => Vec::new(),
            (Visible::All, Order::AsGiven) => self.visible.by_device_number(node, self.env),
            (Visible::All, Order::Pci) if !settings.mode.is_hard() => {
                self.visible.in_new_order(node, settings, self.env)
            }
            _ => self.visible.gpus.clone(),
        };
        request(deal(&devices, self.step.tasks))
    }

    /// How many tasks would be local on the CPUs that Slurm gave them.
    fn local_before(&self, placed: &PlannedStep) -> usize {
        let given = placed.request.tasks_on(&self.cpus.given);
        let machine = NumaIndex::new(self.context.node);
        plan::local_tasks(&machine, &given, self.context.settings)
    }

    fn messages(
        &self,
        placed: &PlannedStep,
        local_before: usize,
        advice: Option<Advice>,
    ) -> Vec<String> {
        let settings = self.context.settings;
        let by_srun = matches!(self.step.kind, StepType::Srun(_));
        let mut messages = Vec::new();
        // Where a shell or a launcher runs says nothing of its workers.
        let is_shell = self.is_shell(placed);
        if placed.shows_table() && !placed.is_launcher() && !is_shell {
            messages.push(self.table(placed, local_before));
        }
        if settings.verbose {
            messages.extend(self.remarks(placed));
        }
        if *self.peers == PeerGpus::Missing {
            messages.push("locality is unknown: a task did not report its GPUs in time".into());
        } else if placed.plan.tasks.iter().any(|task| task.gpus.is_empty()) {
            messages.push("locality is unknown: it is not certain which GPUs Slurm's variables select, so those variables are left as they are".into());
        }
        let will_be_steered = advice.is_some_and(|it| it.remedy.change == Some(Change::Steering));
        let is_wanted =
            (settings.typed_mode.is_some() || settings.verbose) && !(is_shell && will_be_steered);
        let advice = if is_wanted { advice } else { None };
        let told = advice.map(|advice| advice.cause);
        messages.extend(placed.notes(|note| {
            placed.is_due(note, told)
                && (by_srun || !matches!(note, Note::Launcher | Note::Unconfined))
        }));
        if settings.verbose {
            messages.extend(placed.ports_down());
        }
        messages.extend(placed.reason(advice));
        messages.extend(placed.launcher_warning());
        let needs_watcher = placed.is_launcher() || placed.request.handling != CommandKind::Plain;
        if self.step.waits_for_children()
            && settings.workers
            && settings.mode >= Mode::Auto
            && needs_watcher
        {
            messages.push("workers are not placed: under --wait-for-children a watcher would keep its task from ending; start each through `gpu-affinity exec`".into());
        }
        messages
    }

    fn table(&self, placed: &PlannedStep, local_before: usize) -> String {
        let local = placed.plan.local_tasks();
        let all = placed.plan.tasks.len();
        let count = match self.context.settings.mode {
            _ if placed.request.handling != CommandKind::Plain => {
                "locality is not known at the launch".into()
            }
            Mode::Report => format!(
                "report changes nothing, so {local_before} of {all} tasks are local; auto would have {local} of {all} tasks local"
            ),
            _ => format!("{local} of {all} tasks local"),
        };
        let traded = if self.cpus.traded {
            ", on cores traded inside the job"
        } else {
            ""
        };
        let rows = match self.bound() {
            Some(_) => placed.rows(None, &Env::new()),
            None => placed.rows(Some(self.visible), self.env),
        };
        format!("{count}{traded}\n{}", task_table(&rows))
    }

    /// What `verbose` adds about the user's other flags.
    fn remarks(&self, placed: &PlannedStep) -> Vec<String> {
        let mut remarks = Vec::new();
        let hidden = |gpu| !self.visible.openable.contains(gpu);
        if self
            .bound()
            .is_some_and(|each| each.iter().flatten().any(hidden))
        {
            remarks.push("a device cgroup hides each task's peers, which stops direct GPU-to-GPU transfers; use --gpu-bind=none, or from Slurm 23.11 --gres-flags=allow-task-sharing".into());
        }
        let moves =
            placed.plan.binds_cpus || (self.cpus.traded && placed.request.handling.places_tasks());
        if let Some(typed) = flags::cpu_distribution(&self.step.env)
            && moves
        {
            remarks.push(format!(
                "--distribution {} still chooses each task's node, but its GPU chooses its CPUs; --gpu-affinity=off keeps Slurm's",
                quoted(typed)
            ));
        }
        remarks
    }
}

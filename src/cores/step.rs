//! Turns Slurm's description of a step into a [`NewStep`], and its [`CoreAssignment`] into what its tasks are
//! told.

use super::{CoreAssignment, GpuStep, NewStep, assign_cores};
use crate::config::{Mode, Settings};
use crate::node::Node;
use crate::numbering::{VisibleGpus, deal};
use crate::plan::trade::{moved, started_on};
use crate::plan::{CommandKind, CpuBind, MemBind, Pool, Request, TradableCpus};
use crate::script::CommandSigns;
use crate::slurm::{Step, StepCpus, flags};
use crate::sys::{CpuSet, Env};

impl NewStep {
    /// A step that is not to be placed. `None` if Slurm gave it or its job no cpuset.
    pub fn of(
        step: &Step,
        finding: &CommandSigns,
        settings: &Settings,
        cpus: &StepCpus,
    ) -> Option<Self> {
        let request = cpus.request(step, settings, CommandKind::Plain, Vec::new(), &Env::new());
        let mut new = Self {
            job: cpus.job.clone()?,
            job_gpus: None,
            cpuset: cpus.cpuset.clone()?,
            overlaps: step.overlaps(),
            stays: finding.binds_itself(settings)
                || request.cpu_bind == CpuBind::Explicit
                || request.mem_bind == MemBind::Fixed
                || sets_frequency(step),
            has_gpus: step.has_gpus(),
            placed: None,
        };
        new.follow(settings);
        Some(new)
    }

    /// Makes the step stay on Slurm's CPUs if the settings allow no trade.
    pub fn follow(&mut self, settings: &Settings) {
        self.stays |= settings.mode < Mode::Auto || !settings.trade;
    }

    /// Whether it holds all of its job's CPUs, and so has none to trade for or to avoid.
    pub fn is_whole_job(&self) -> bool {
        self.job.is_subset(&self.cpuset)
    }
}

impl GpuStep {
    /// A step with these GPUs, or `None` if it cannot trade. Root's code takes no input from the tasks, so it
    /// divides the GPUs among them itself.
    pub fn of(
        step: &Step,
        finding: &CommandSigns,
        settings: &Settings,
        cpus: &StepCpus,
        visible: &VisibleGpus,
    ) -> Option<Self> {
        let handling = step.judge(finding, settings, visible, false).handling;
        let gpus = deal(&visible.gpus, step.tasks);
        if sets_frequency(step) || step.spares_siblings(settings) {
            return None;
        }
        Some(Self {
            request: cpus.request(step, settings, handling, gpus, &Env::new()),
            settings: *settings,
            keep_local: flags::gpus_may_be_uneven(&step.env),
        })
    }
}

/// Slurm applies `--cpu-freq` to the cores that it chose, before the plugin can move the step.
fn sets_frequency(step: &Step) -> bool {
    step.env.contains_key("SLURM_CPU_FREQ_REQ")
}

impl CoreAssignment {
    /// What the tasks are told, given their CPUs as Slurm set them. `has_script` is whether the job
    /// has a batch or interactive step on this node.
    pub fn step_cpus(&self, step: &Step, given: &StepCpus, has_script: bool) -> StepCpus {
        let moves = &self.record.reported;
        let cpuset = moves.apply(&self.record.given);
        let job = given.job.clone().unwrap_or_default();
        StepCpus {
            held: given.given.iter().map(|mask| moves.apply(mask)).collect(),
            cpuset: Some(cpuset.clone()),
            tradable: (!sets_frequency(step)).then(|| TradableCpus {
                job_is_fixed: has_script
                    || step.env.contains_key("SLURM_JOB_GPUS")
                    || cpuset != job,
                job: &job - &self.busy,
                step: cpuset,
                keep_local: flags::gpus_may_be_uneven(&step.env),
            }),
            moved: !self.record.moves.is_empty(),
            traded: self.traded,
            ..given.clone()
        }
    }
}

/// For a dry run: `request` as its tasks would find it, as the only step of a job with these CPUs.
/// The step has `count` usable CPUs, in whole cores, and is taken to start on the job's first.
pub fn alone(
    node: &Node,
    job: &CpuSet,
    count: usize,
    request: &Request,
    settings: &Settings,
) -> Request {
    let request = started_on(node, node.cores.iter(), job, count, request);
    alone_from(node, job, request, settings)
}

/// Like [`alone`], for a step that starts on the CPUs that `request` has.
pub fn alone_from(node: &Node, job: &CpuSet, request: Request, settings: &Settings) -> Request {
    let step = NewStep {
        job: job.clone(),
        cpuset: request.pool.cpus().cloned().unwrap_or_default(),
        has_gpus: true,
        placed: Some(GpuStep {
            request: request.clone(),
            settings: *settings,
            keep_local: false,
        }),
        ..NewStep::default()
    };
    let moves = assign_cores(Some(node), &[], &step).record.reported;
    let held = moves.apply(&step.cpuset);
    Request {
        pool: Pool::Step(held.clone()),
        tradable: Some(TradableCpus::within(job, held)),
        ..moved(&request, &step.cpuset, &moves)
    }
}

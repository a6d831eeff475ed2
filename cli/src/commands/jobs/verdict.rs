//! Whether a job is local, and if not, why.

use std::cmp::Reverse;

use gpu_affinity_core::config::Within;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::place::report::{
    Advice, FarCause, FarProcess, MaskSource, Remedy, Rivals, ShortRemedy, Stage, StepView,
};
use gpu_affinity_core::plan::{Locality, NumaIndex};
use gpu_affinity_core::script::openmp_binds;
use gpu_affinity_core::sys::{CpuSet, printable};
use gpu_affinity_core::worker::LocalRank;
use gpu_affinity_core::worker::facts::StepFacts;
use gpu_affinity_core::worker::load::Load;
use gpu_affinity_core::worker::policy::{OwnBinding, Policy};
use itertools::Itertools;

use super::rows::{Row, UnjudgedJob};

/// A process whose CPU mask has far CPUs still counts as local if it runs next to its GPU for this share of its
/// time.
const LOCAL_SHARE: f64 = 0.8;

/// A job with GPUs, with the verdict on each of its processes.
#[derive(Debug)]
pub struct Job {
    pub id: u32,
    pub user: String,
    pub rows: Vec<Row>,
    /// For each row: how far its farthest CPU is, and whether it is local, if known.
    pub localities: Vec<(Locality, Option<bool>)>,
    /// The advice that most of its far processes get.
    pub advice: Option<Advice>,
    /// How far from their GPUs the far processes were seen to run, at worst.
    pub far_at: Option<Locality>,
    /// If some processes are short of CPUs: the most CPUs that any task wants, and what would help.
    pub short: Option<(usize, ShortRemedy)>,
    /// Sentences on watchers that are gone, and on ranks that crowd each other.
    pub warnings: Vec<String>,
}

/// How many of a job's processes are local, far, and of unknown locality.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub local: usize,
    pub far: usize,
    pub unknown: usize,
}

impl Job {
    pub fn judge(node: &Node, within: Within, job: UnjudgedJob) -> Self {
        let UnjudgedJob { id, user, rows } = job;
        let map = NumaIndex::new(node);
        let judge = |row: &Row| match map.locality(&row.gpus, &row.cpus) {
            Locality::Unknown => (Locality::Unknown, None),
            known => {
                let runs_near = row.ran_local.is_some_and(|share| share >= LOCAL_SHARE);
                (known, Some(known.is_within(within) || runs_near))
            }
        };
        let localities: Vec<_> = rows.iter().map(judge).collect();
        let near: Vec<CpuSet> = rows
            .iter()
            .map(|row| map.local_cpus(&row.gpus, within))
            .collect();
        let far = (0..rows.len()).filter(|&index| localities[index].1 == Some(false));
        let advice = far.clone().map(|index| advise(node, &rows, &near, index));
        let counted = advice.sorted().dedup_with_count();
        let most_common = counted.min_by_key(|&(count, _)| Reverse(count));
        let ran_at = far.map(|index| map.locality(&rows[index].gpus, &rows[index].ran_on));
        let steps = || rows.chunk_by(|a, b| a.step == b.step);
        Self {
            id,
            user,
            advice: most_common.map(|it| it.1),
            far_at: ran_at.filter(|&it| it != Locality::Unknown).max(),
            short: short_advice(node, &rows),
            warnings: steps()
                .flat_map(lost_watcher)
                .chain(steps().flat_map(|step| crowding(node, step)))
                .collect(),
            rows,
            localities,
        }
    }

    pub fn cause(&self) -> Option<FarCause> {
        self.advice.map(|advice| advice.cause)
    }

    pub fn counts(&self) -> Counts {
        let count = |wanted| self.localities.iter().filter(|it| it.1 == wanted).count();
        Counts {
            local: count(Some(true)),
            far: count(Some(false)),
            unknown: count(None),
        }
    }

    /// The locality of the job's farthest process, among those whose locality is known.
    pub fn locality(&self) -> Option<Locality> {
        let known = self.localities.iter().filter(|it| it.1.is_some());
        known.map(|it| it.0).max()
    }

    /// Why the job is far, as a clause. If a line of its script chose the CPUs, the clause names that line.
    pub fn reason(&self) -> Option<String> {
        let cause = self.cause()?;
        if cause == FarCause::BindsItself {
            for policy in self.rows.iter().filter_map(|row| row.policy.as_ref()) {
                if let Some(OwnBinding::Command(sign)) = policy.own_binding() {
                    return Some(printable(sign));
                }
            }
        }
        Some(cause.reason().into())
    }

    /// How many of the job's processes are short of CPUs. `None` if no process could be measured.
    pub fn short_of_cpus(&self) -> Option<usize> {
        if self.rows.iter().all(|row| row.load.is_none()) {
            return None;
        }
        let loads = self.rows.iter().filter_map(|row| row.load);
        Some(loads.filter(|load| load.is_short()).count())
    }

    pub fn verdict(&self) -> &'static str {
        let Counts {
            local,
            far,
            unknown,
        } = self.counts();
        if far > 0 {
            "far"
        } else if unknown > 0 {
            "unknown"
        } else if local > 0 {
            "local"
        } else {
            "idle"
        }
    }
}

/// Calls `ask` with a view of the step that `row` belongs to. The facts about the step come from its watcher. If it
/// has no watcher, they are inferred from the rows.
fn with_step<T>(node: &Node, rows: &[Row], row: &Row, ask: impl Fn(StepView) -> T) -> T {
    let job = row.cpusets.job.as_ref();
    let cpus = row.cpusets.step.as_ref();
    let in_step = rows.iter().filter(|it| it.step == row.step).count();
    let is_script = row.step.parse::<u32>().is_err();
    let tasks = if row.is_worker || is_script {
        1
    } else {
        in_step
    };
    let inferred = StepFacts {
        holds_node: job.is_some_and(|job| node.cpus().is_subset(job)),
        is_confined: job.is_some() || cpus.is_none(),
        is_script,
        is_launcher: row.is_worker || is_script,
        tasks,
        cpus_per_task: row.cpus.len(),
        tasks_asked_for: tasks,
        ..StepFacts::default()
    };
    ask(StepView {
        node,
        policy: row.policy.as_ref().unwrap_or(&Policy::Steer(None)),
        has_watcher: row.policy.is_some(),
        facts: row.facts.unwrap_or(inferred),
        job,
        cpus,
    })
}

/// The cause and remedy for the far row at `index`. `near` has the CPUs next to each row's GPUs.
fn advise(node: &Node, rows: &[Row], near: &[CpuSet], index: usize) -> Advice {
    let row = &rows[index];
    let placed_on = row.env.get("GPU_AFFINITY_CPUS");
    let is_default = placed_on.map_or(!row.is_worker, |cpus| *cpus == row.cpus.to_string())
        || row.cpusets.step.as_ref() == Some(&row.cpus);
    let in_step = near.iter().zip(rows).filter(|(_, it)| it.step == row.step);
    let process = FarProcess {
        near: &near[index],
        mask: row.main_thread_cpus(),
        source: MaskSource::of(
            is_default,
            openmp_binds(&row.env),
            LocalRank::is_mpi_rank(&row.env),
        ),
        stage: Stage::Running(row.obstacle),
        rivals: Rivals::among(
            &near[index],
            in_step.map(|(near, it)| (near, it.main_thread_cpus())),
        ),
    };
    let advice = with_step(node, rows, row, |step| step.advise(&process));
    let is_placed = row.policy.as_ref().map_or(row.was_placed, Policy::acts);
    let watcher = Remedy {
        watcher: true,
        ..Remedy::default()
    };
    match advice.cause {
        // Had the plugin placed the step, it would have chosen other CPUs, which cannot be known here.
        FarCause::StepCpus | FarCause::Share if !is_placed => Advice {
            cause: FarCause::NotPlaced,
            remedy: watcher,
        },
        FarCause::Share
            if row.policy.is_none()
                && process.rivals.count * row.cpus.len() <= process.near.len() =>
        {
            Advice {
                cause: FarCause::OtherGpu,
                remedy: watcher,
            }
        }
        _ => advice,
    }
}

/// How many CPUs the task of the busiest short process wants, and what would help. `None` if no process is
/// short of CPUs.
fn short_advice(node: &Node, rows: &[Row]) -> Option<(usize, ShortRemedy)> {
    let demand = |row: &Row| row.load.unwrap_or_default().demand();
    let short = rows
        .iter()
        .filter(|row| row.load.is_some_and(Load::is_short));
    let row = short.max_by(|a, b| demand(a).total_cmp(&demand(b)))?;
    with_step(node, rows, row, |step| {
        // A launcher's workers share its CPUs.
        let in_step = rows.iter().filter(|it| it.step == row.step);
        let wanted = if step.facts.is_launcher {
            in_step.map(demand).sum()
        } else {
            demand(row)
        };
        let wanted = wanted.round().max(1.0) as usize;
        Some((wanted, step.advise_short(wanted)))
    })
}

fn lost_watcher(step: &[Row]) -> Option<String> {
    let row = step.iter().find(|row| row.lacks_watcher)?;
    Some(format!(
        "the watcher of step {} is gone, so nothing steers its threads",
        printable(&row.step)
    ))
}

/// A warning for each set of CPUs that several of a step's ranks are crowded on, while the step has CPUs that no
/// rank uses.
fn crowding(node: &Node, step: &[Row]) -> Vec<String> {
    let all = step[0].cpusets.step.clone().unwrap_or_default();
    let idle = &all - &step.iter().map(|row| &row.cpus).collect();
    let describe = |(cpus, rows): (&CpuSet, Vec<&Row>)| {
        let on_one_core = node
            .cores
            .iter()
            .any(|core| core.threads_in(cpus).count() == cpus.len());
        let is_short = rows
            .iter()
            .any(|row| row.load.is_some_and(|load| load.is_short()));
        let is_crowded = rows.len() > 1 && (on_one_core || is_short || rows.len() > cpus.len());
        (is_crowded && !idle.is_empty()).then(|| {
            format!(
                "{} processes of step {} are all bound to CPUs {cpus}, while none has CPUs {idle}",
                rows.len(),
                printable(&rows[0].step)
            )
        })
    };
    let groups = step.iter().into_group_map_by(|row| &row.cpus);
    groups.into_iter().filter_map(describe).sorted().collect()
}

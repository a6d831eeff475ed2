//! Decides why a process is far from its GPU, and what would help.
//!
//! The launch, the watcher, `jobs` and `plan` each gather the facts, and all come here. They add a cause of
//! their own only for what they alone know, as `jobs` does for a step that the plugin never placed.

use serde::{Deserialize, Serialize};

use super::FarCause;
use super::remedy::{Change, Remedy, ShortRemedy};
use crate::node::Node;
use crate::sys::{CpuSet, limits};
use crate::worker::facts::{LeftUnbound, NoTrade, StepFacts};
use crate::worker::policy::{OwnBinding, Policy};
use crate::worker::steer::Obstacle;

/// Why a process is far, and what would help.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Advice {
    /// The first thing that keeps the process from being near.
    pub cause: FarCause,
    /// All that has to change.
    pub remedy: Remedy,
}

/// What advice needs to know about a step on one node.
#[derive(Debug, Clone, Copy)]
pub struct StepView<'a> {
    /// The machine.
    pub node: &'a Node,
    /// The step's policy. If it has no watcher, the policy that a watcher would have.
    pub policy: &'a Policy,
    /// Whether the step has a watcher.
    pub has_watcher: bool,
    /// What the step asked for and was given.
    pub facts: StepFacts,
    /// The job's CPUs, if they are known.
    pub job: Option<&'a CpuSet>,
    /// The step's CPUs, if they are known.
    pub cpus: Option<&'a CpuSet>,
}

/// Who gave a process its CPU mask.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MaskSource {
    /// Slurm, the plugin or the watcher.
    Launch,
    /// Its OpenMP runtime.
    OpenMp,
    /// An MPI launcher.
    Mpirun,
    /// The program itself.
    Program,
}

impl MaskSource {
    /// Works out who gave a process its CPU mask. `is_default` says that the mask is one that nobody chose.
    pub fn of(is_default: bool, has_openmp_binding: bool, is_mpi_rank: bool) -> Self {
        if has_openmp_binding {
            Self::OpenMp
        } else if is_default {
            Self::Launch
        } else if is_mpi_rank {
            Self::Mpirun
        } else {
            Self::Program
        }
    }
}

/// Whether a process has started to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It has yet to run.
    Launch,
    /// It runs. The value is the obstacle that keeps it from being steered, if one is known.
    Running(Option<Obstacle>),
}

/// The step's processes that compete for the same near CPUs as a far process. The far process is one of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rivals {
    /// How many they are.
    pub count: usize,
    /// How many of them may run on some of those CPUs.
    pub served: usize,
}

impl Rivals {
    /// Counts the rivals for the CPUs `near`. `all` gives each process's near CPUs and its CPU mask.
    pub fn among<'a>(near: &CpuSet, all: impl Iterator<Item = (&'a CpuSet, &'a CpuSet)>) -> Self {
        let masks = Vec::from_iter(all.filter(|(its, _)| *its == near).map(|(_, mask)| mask));
        Self {
            count: masks.len(),
            served: masks.iter().filter(|mask| mask.intersects(near)).count(),
        }
    }
}

/// A process that is far from its GPU.
#[derive(Debug, Clone, Copy)]
pub struct FarProcess<'a> {
    /// The CPUs next to its GPUs.
    pub near: &'a CpuSet,
    /// The CPUs that its main thread may run on. At the launch, this includes the CPUs that a lift could give it.
    pub mask: &'a CpuSet,
    /// Who gave it that CPU mask.
    pub source: MaskSource,
    /// Whether it runs yet.
    pub stage: Stage,
    /// The processes that compete for the same near CPUs.
    pub rivals: Rivals,
}

impl StepView<'_> {
    /// Why this process is far, and what would help.
    pub fn advise(&self, process: &FarProcess) -> Advice {
        if process.near.is_empty() {
            return Advice {
                cause: FarCause::Unknown,
                remedy: Remedy::of(Change::AskAdministrator),
            };
        }
        let has_near_cpu = process.mask.intersects(process.near);
        let watcher_acts = self.has_watcher && self.policy.acts();
        match process.stage {
            Stage::Running(obstacle) if has_near_cpu && (watcher_acts || obstacle.is_some()) => {
                self.why_not_steered(process, obstacle)
            }
            Stage::Running(_) if has_near_cpu => Advice {
                cause: FarCause::NotPlaced,
                remedy: Remedy {
                    watcher: true,
                    ..Remedy::default()
                },
            },
            Stage::Launch if has_near_cpu => Advice {
                cause: self.why_mask_is_far(process),
                remedy: if self.has_watcher {
                    Remedy::of(Change::Steering)
                } else {
                    Remedy {
                        watcher: true,
                        ..Remedy::default()
                    }
                },
            },
            _ => Advice {
                cause: self.why_mask_is_far(process),
                remedy: self.nearer_mask(process),
            },
        }
    }

    /// What would help a task that wanted this many CPUs, and waited for them.
    pub fn advise_short(&self, wanted: usize) -> ShortRemedy {
        let StepFacts {
            tasks,
            cpus_per_task,
            tasks_asked_for,
            is_script,
            ..
        } = self.facts;
        if wanted <= cpus_per_task {
            return match self.policy {
                Policy::Bind { .. } => ShortRemedy::UseAuto,
                _ => ShortRemedy::Unbind,
            };
        }
        let tasks = tasks.max(1);
        let asked_for = tasks_asked_for.max(1);
        let most = self.node.cpus().len() / asked_for;
        let each = (wanted * tasks).div_ceil(asked_for).min(most);
        let suggested = each.min(limits::CPUS as usize) as u16;
        if each * asked_for <= cpus_per_task * tasks {
            ShortRemedy::FewerThreads
        } else if is_script
            || self.facts.holds_node
            || self.job.is_some_and(|job| each * asked_for <= job.len())
        {
            ShortRemedy::MoreCpus(suggested)
        } else {
            ShortRemedy::LargerJob(suggested)
        }
    }

    fn why_not_steered(&self, process: &FarProcess, obstacle: Option<Obstacle>) -> Advice {
        let (cause, remedy) = match obstacle {
            Some(Obstacle::ManyBusyThreads) => (FarCause::Busy, Remedy::default()),
            Some(Obstacle::NoIdleCore | Obstacle::PulledBack)
                if self.has_only_part_of_a_near_core(process) =>
            {
                (FarCause::Share, self.other_share(process))
            }
            Some(Obstacle::NoIdleCore) => (FarCause::Busy, self.larger_job(process)),
            Some(Obstacle::FarMemory) => {
                (FarCause::MemoryPolicy, Remedy::of(Change::DropMemoryPolicy))
            }
            Some(Obstacle::RealTime) => (FarCause::RealTime, Remedy::of(Change::BindUnderNear)),
            Some(Obstacle::PulledBack) => (FarCause::PulledBack, Remedy::of(Change::BindUnderNear)),
            None => (FarCause::Brief, Remedy::of(Change::NoneNeeded)),
        };
        Advice {
            cause,
            remedy: self.with_watcher(remedy),
        }
    }

    fn why_mask_is_far(&self, process: &FarProcess) -> FarCause {
        let near = process.near;
        let count_near = |cpus: Option<&CpuSet>| cpus.map_or(near.len(), |it| (it & near).len());
        let in_job = count_near(self.job);
        let in_step = count_near(self.cpus);
        let wanted = self.cpus_wanted(process).min(near.len());
        match (self.policy.own_binding(), process.source) {
            _ if in_job == 0 => FarCause::JobCpus,
            (Some(OwnBinding::Command(_)), _) => FarCause::BindsItself,
            (Some(OwnBinding::SrunOption), _) => FarCause::UserBinding,
            (_, MaskSource::OpenMp) if in_step > 0 => FarCause::OpenmpBinding,
            (_, MaskSource::Mpirun) if in_step > 0 => FarCause::LauncherBinding,
            (_, MaskSource::Program) if in_step > 0 => FarCause::ProgramBinding,
            _ if !self.facts.is_confined => FarCause::Unconfined,
            _ if self.facts.left_unbound == Some(LeftUnbound::Overcommitted) => {
                FarCause::Overcommitted
            }
            _ if in_step < wanted.min(in_job) => match self.facts.no_trade {
                Some(NoTrade::ScriptBinds) => FarCause::ScriptBinds,
                _ => FarCause::StepCpus,
            },
            _ if in_job < wanted => FarCause::JobCpus,
            _ if self.facts.left_unbound == Some(LeftUnbound::Uneven) => FarCause::Uneven,
            _ => FarCause::Share,
        }
    }

    /// The remedy for a process whose CPU mask has no CPU next to its GPU.
    fn nearer_mask(&self, process: &FarProcess) -> Remedy {
        let whole_node = self.job_lacks_cores(process);
        let job_has_none = self.job.is_some_and(|job| !job.intersects(process.near));
        if process.rivals.served >= self.node.count_cores(process.near)
            || (job_has_none && !whole_node)
        {
            return Remedy::default();
        }
        let change = match (self.policy.own_binding(), process.source) {
            (Some(OwnBinding::Command(_)), _) => Some(Change::DropCommandBinding),
            (_, MaskSource::OpenMp) => Some(Change::DropOpenMpBinding),
            (_, MaskSource::Mpirun) => Some(Change::DropMpirunBinding),
            (None, MaskSource::Program) => Some(Change::DropProgramBinding),
            _ => self.other_cpus(process, whole_node),
        };
        self.with_watcher(Remedy {
            change,
            ..self.larger_job(process)
        })
    }

    /// Whether a task's share has only a part of one near core, although there is a whole core for each rival.
    fn has_only_part_of_a_near_core(&self, process: &FarProcess) -> bool {
        let usable = process.mask & process.near;
        let cores = self.node.cores_of(&usable);
        process.source == MaskSource::Launch
            && !self.facts.is_script
            && process.rivals.count <= self.node.count_cores(process.near)
            && self.node.count_cores(&usable) == 1
            && cores != usable
    }

    /// The remedy for a task whose share has too little of a near core.
    fn other_share(&self, process: &FarProcess) -> Remedy {
        let larger = self.larger_job(process);
        Remedy {
            change: self.other_cpus(process, larger.whole_node),
            ..larger
        }
    }

    /// The remedy of asking for the whole node, or an empty remedy if that would not help.
    fn larger_job(&self, process: &FarProcess) -> Remedy {
        let whole_node = self.job_lacks_cores(process);
        Remedy {
            whole_node,
            task_count: whole_node && !self.facts.is_script,
            ..Remedy::default()
        }
    }

    /// How the step could get near CPUs for each of its processes, in a job that has them.
    fn other_cpus(&self, process: &FarProcess, job_grows: bool) -> Option<Change> {
        let available = if job_grows || self.facts.holds_node {
            self.node.cpus().len()
        } else {
            self.job.map_or(0, CpuSet::len)
        };
        let each = (available / self.facts.tasks.max(1)).min(limits::CPUS as usize);
        let share = if each > self.facts.cpus_per_task {
            Change::ShareJob(each as u16)
        } else {
            Change::ShareStep
        };
        let would_fit = self.facts.is_confined && self.cpus_wanted(process) <= process.near.len();
        match self.facts.no_trade {
            // A script has all its job's CPUs.
            _ if self.facts.is_script => None,
            _ if !would_fit => Some(share),
            _ if self.policy.own_binding().is_some() => Some(Change::DropSrunBinding),
            Some(NoTrade::Forbidden) => Some(Change::AllowTrade),
            Some(NoTrade::SrunOption) => Some(Change::DropSrunOption),
            Some(NoTrade::Unread | NoTrade::ScriptBinds) => Some(Change::TradeUnderNear),
            Some(NoTrade::Siblings) if !job_grows => Some(Change::StartFirst),
            _ if job_grows && !self.facts.is_launcher => None,
            _ => Some(share),
        }
    }

    /// Whether `--exclusive` would give the job near cores that its processes could use.
    fn job_lacks_cores(&self, process: &FarProcess) -> bool {
        let usable = process
            .rivals
            .count
            .min(self.node.count_cores(process.near));
        let has = |job: &CpuSet| self.node.count_cores(&(job & process.near));
        let lacks = match self.job {
            Some(job) => has(job) < usable,
            // Without a cpuset, only a job that holds the node may use more than Slurm bound it to.
            None => !process.mask.intersects(process.near) && process.source == MaskSource::Launch,
        };
        lacks && !self.facts.holds_node
    }

    /// How many near CPUs a process and its rivals would need for their CPU masks to be wholly local.
    fn cpus_wanted(&self, process: &FarProcess) -> usize {
        if self.facts.is_launcher {
            process.rivals.count
        } else {
            process.rivals.count * self.facts.cpus_per_task
        }
    }

    /// Adds a watcher to the remedy if the step has none that acts. Most changes help only if a watcher then steers.
    fn with_watcher(&self, remedy: Remedy) -> Remedy {
        let is_under_near = matches!(
            remedy.change,
            Some(Change::TradeUnderNear | Change::BindUnderNear)
        );
        let lacks_watcher = !self.has_watcher || !self.policy.acts();
        Remedy {
            watcher: lacks_watcher && !is_under_near && remedy != Remedy::default(),
            ..remedy
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::fixture::{nvidia, sparse};

    /// For four confined tasks of `each` CPUs, of which two have their GPUs next to CPUs 12-15.
    fn with_step<T>(job: &str, step: &str, each: usize, ask: impl Fn(StepView) -> T) -> T {
        let (job, step): (CpuSet, CpuSet) = (job.parse().unwrap(), step.parse().unwrap());
        ask(StepView {
            node: &sparse(nvidia),
            policy: &Policy::Swap,
            has_watcher: true,
            facts: StepFacts {
                holds_node: job.len() == 16,
                is_confined: true,
                tasks: 4,
                cpus_per_task: each,
                tasks_asked_for: 4,
                ..StepFacts::default()
            },
            job: Some(&job),
            cpus: Some(&step),
        })
    }

    #[test]
    fn a_remedy_knows_the_job_and_says_where_nothing_would_help() {
        for (job, step, each, served, cause, remedy) in [
            ("0-15", "0-15", 4, 1, "share", "give srun --cpu-bind=none,"),
            (
                "0-15",
                "4-15",
                3,
                1,
                "share",
                "give srun --cpu-bind=none and the largest -c that the job allows, here -c4,",
            ),
            (
                "0-7",
                "0-7",
                2,
                0,
                "job-cpus",
                "submit the job with --exclusive",
            ),
            (
                "0-11",
                "0-11",
                3,
                0,
                "job-cpus",
                "submit the job with --exclusive and its number of tasks (-n), and give srun",
            ),
            ("0-15", "0-15", 4, 2, "share", "nothing would help"),
        ] {
            let process = FarProcess {
                near: &(12..16).collect(),
                mask: &(4..6).collect(),
                source: MaskSource::Launch,
                stage: Stage::Running(None),
                rivals: Rivals { count: 2, served },
            };
            let advice = with_step(job, step, each, |step| step.advise(&process));
            assert!(
                advice.cause.word() == cause && advice.remedy.to_string().starts_with(remedy),
                "{job} {step}: {advice:?}"
            );
        }
    }

    #[test]
    fn a_task_with_half_of_a_busy_core_is_told_to_share() {
        let process = FarProcess {
            near: &(12..16).collect(),
            mask: &"8-9,15".parse().unwrap(),
            source: MaskSource::Launch,
            stage: Stage::Running(Some(Obstacle::NoIdleCore)),
            rivals: Rivals {
                count: 2,
                served: 2,
            },
        };
        let advice = with_step("0-15", "4-15", 3, |step| step.advise(&process));
        assert_eq!(advice.remedy, Remedy::of(Change::ShareJob(4)));
    }

    #[test]
    fn a_short_task_is_never_told_to_ask_for_what_it_has_or_for_more_than_the_node_has() {
        for (job, each, wanted, expected) in [
            ("0-15", 4, 3, ShortRemedy::Unbind),
            ("0-15", 2, 3, ShortRemedy::MoreCpus(3)),
            ("0-7", 2, 9, ShortRemedy::LargerJob(4)),
            ("0-15", 4, 9, ShortRemedy::FewerThreads),
        ] {
            assert_eq!(
                with_step(job, job, each, |step| step.advise_short(wanted)),
                expected
            );
        }
    }
}

//! The names of release 0.1.0 for a trade of cores.

use crate::cpuset::CpuSet;
use crate::node::{GpuIndex, Node};
use crate::numbering::VisibleGpus;
use crate::plan::Offer;
use crate::slurm::{Kind, Step, StepCpus, flags};

/// What is re-exported from `plan`.
#[path = "swap.rs"]
pub(crate) mod plan;

/// What the cgroups say of the job around a step.
#[deprecated(note = "use cores::NewStep")]
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Surroundings {
    /// The step's cpuset.
    pub step: CpuSet,
    /// The job's cpuset.
    pub job: CpuSet,
    /// Whether the job has a batch or interactive step on this node.
    pub has_script: bool,
    /// Whether root sees the job's devices, as on cgroup v2, and not the step's.
    pub sees_jobs_devices: bool,
}

impl Step {
    /// What the job's only srun step may trade for. It must hold all the job's GPUs here, or it
    /// could take the cores that a later step needs. `selection` is root's, not a task's.
    #[deprecated(note = "use cores::settle, under which any step may trade")]
    pub fn offer(
        &self,
        node: &Node,
        selection: &VisibleGpus,
        around: &Surroundings,
    ) -> Option<Offer> {
        let held = self.gpu_count()?;
        let cards = |gpus: &mut dyn Iterator<Item = GpuIndex>| {
            gpus.map(|gpu| node.gpu(gpu).device_file())
                .collect::<std::collections::BTreeSet<_>>()
                .len()
        };
        let of_job = self
            .env
            .get("SLURM_JOB_GPUS")
            .map(|list| list.split(',').count());
        let holds_all = held == node.gpus.len()
            || (around.sees_jobs_devices && held == cards(&mut selection.openable.iter().copied()))
            // The variable describes the node that the job's script runs on.
            || (around.has_script && of_job == Some(held))
            // An srun that made its own job asked for the job's GPUs.
            || (!around.sees_jobs_devices && !around.has_script && of_job.is_none() && self.kind == Kind::Srun(0));
        (holds_all && matches!(self.kind, Kind::Srun(_))).then(|| Offer {
            step: around.step.clone(),
            job: around.job.clone(),
            job_is_fixed: around.has_script || of_job.is_some() || around.step != around.job,
            keep_local: flags::gpus_may_be_uneven(&self.env),
        })
    }
}

/// The step's CPUs, as root found and left them.
#[deprecated(note = "use slurm::StepCpus")]
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Briefing {
    /// The CPUs that Slurm gave each task.
    pub given: Vec<CpuSet>,
    /// The CPUs that each has after any trade. Under `report`, those that it would have.
    pub held: Vec<CpuSet>,
    /// The step's cpuset, likewise, if Slurm set one.
    pub cpuset: Option<CpuSet>,
    /// What the step could trade for, if it is allowed to.
    pub offer: Option<Offer>,
    /// Whether the step's cpuset was rewritten.
    pub moved: bool,
    /// Whether that was a trade of its own, or under `report` would have been.
    pub traded: bool,
}

impl Briefing {
    /// The most words that [`Briefing::encode`] gives for this many tasks.
    pub fn capacity(tasks: usize) -> usize {
        2 + (2 * tasks + 3) * (1 + crate::limits::CPUS as usize / 64)
    }

    /// As words for the shared page: flags, the task count, then each set after its length.
    pub fn encode(&self) -> Vec<u64> {
        let (offer, cpuset) = (
            self.offer.clone().unwrap_or_default(),
            self.cpuset.clone().unwrap_or_default(),
        );
        let flags = [
            self.moved,
            self.traded,
            offer.job_is_fixed,
            offer.keep_local,
        ];
        let mut words = vec![
            flags
                .iter()
                .rev()
                .fold(0, |bits, &flag| bits << 1 | u64::from(flag)),
            self.given.len() as u64,
        ];
        for set in [&cpuset, &offer.step, &offer.job]
            .into_iter()
            .chain(&self.given)
            .chain(&self.held)
        {
            words.push(set.words().len() as u64);
            words.extend(set.words());
        }
        words
    }

    /// The reverse of [`Briefing::encode`].
    pub fn decode(words: &[u64]) -> Option<Self> {
        let (&[flags, tasks], mut rest) = words.split_first_chunk()?;
        let mut next = || {
            let (&length, tail) = rest.split_first()?;
            let (set, tail) = tail.split_at_checked(usize::try_from(length).ok()?)?;
            rest = tail;
            Some(CpuSet::from_words(set.to_vec()))
        };
        let flag = |bit: u32| flags >> bit & 1 == 1;
        let (cpuset, step, job) = (next()?, next()?, next()?);
        Some(Self {
            given: (0..tasks).map(|_| next()).collect::<Option<_>>()?,
            held: (0..tasks).map(|_| next()).collect::<Option<_>>()?,
            cpuset: (!cpuset.is_empty()).then_some(cpuset),
            offer: (!job.is_empty()).then(|| Offer {
                step,
                job,
                job_is_fixed: flag(2),
                keep_local: flag(3),
            }),
            moved: flag(0),
            traded: flag(1),
        })
    }
}

impl From<&Briefing> for StepCpus {
    fn from(briefing: &Briefing) -> Self {
        let Briefing {
            given,
            held,
            cpuset,
            offer,
            moved,
            traded,
        } = briefing.clone();
        let job = offer.as_ref().map(|offer| offer.job.clone());
        Self {
            given,
            held,
            cpuset,
            job,
            offer,
            moved,
            traded,
        }
    }
}

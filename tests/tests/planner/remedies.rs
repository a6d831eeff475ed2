//! Every remedy that a refusal suggests, when applied, succeeds.

use gpu_affinity_core::config::{Mode, Settings, Within};
use gpu_affinity_core::cores::{self, GpuStep, NewStep};
use gpu_affinity_core::plan::{CpuBind, Pool, Refusal, RefusalFix, Request};
use gpu_affinity_core::sys::CpuSet;
use proptest::prelude::*;

use crate::case::{Case, placeable};
use crate::trades::offered;

/// What the user typed, and the job that it got.
#[derive(Clone)]
struct Command {
    case: Case,
    job: Vec<u32>,
    policy: Settings,
    cpu_bind: CpuBind,
    dry_run: bool,
    /// Which of the job's cores Slurm gives the step.
    seed: u32,
}

impl Command {
    fn run(&self) -> Result<(), Refusal> {
        let (case, node) = (&self.case, self.case.node());
        let job = case.threads_of(&self.job);
        // Slurm's choice depends on its release, the GPUs' sockets and `--distribution`.
        let mut shuffled = self.job.clone();
        shuffled.sort_by_key(|core| (core + 1).wrapping_mul(self.seed));
        shuffled.truncate((case.tasks * case.need.unwrap_or(1)).div_ceil(case.threads as usize));
        let step = case.threads_of(&shuffled);
        let on = |pool: &CpuSet| Request {
            cpu_bind: self.cpu_bind,
            ..offered(case, pool, &job, false)
        };
        let settings = self.policy;
        let new = NewStep {
            job: job.clone(),
            cpuset: step.clone(),
            placed: Some(GpuStep {
                request: on(&step),
                settings,
                keep_local: false,
            }),
            ..NewStep::default()
        };
        let request = match self.dry_run {
            true => Request {
                pool: Pool::Job(job.clone()),
                tradable: None,
                ..on(&job)
            },
            false => on(&cores::assign_cores(Some(&node), &[], &new).record.held()),
        };
        crate::case::placed(&node, &request, &settings).map(drop)
    }

    fn with(mut self, remedy: RefusalFix) -> Self {
        match remedy {
            RefusalFix::FewerCpus { cpus, .. } => self.case.need = Some(cpus),
            RefusalFix::Exclusive => self.job = (0..self.case.core_count()).collect(),
            RefusalFix::DropCpuBind => self.cpu_bind = CpuBind::Unset,
            RefusalFix::Trade => self.policy.trade = true,
            RefusalFix::WithinSocket => self.policy.within = Within::Socket,
            RefusalFix::Auto => self.policy.mode = Mode::Auto,
        }
        self
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_remedy_works(case in placeable(4), [dry_run, trade, enforced] in any::<[bool; 3]>(), seed in any::<u32>(), masked in proptest::bool::weighted(0.2)) {
        let policy = Settings { trade, floor: if enforced { Mode::Strict } else { Mode::Off }, ..case.policy(Mode::Strict) };
        let cpu_bind = if masked { CpuBind::Explicit } else { CpuBind::Unset };
        // Slurm starts no step that asks for more than its job holds.
        let most = if dry_run { usize::MAX } else { case.share() };
        let case = Case { need: case.need.map(|need| need.min(most)), ..case };
        let command = Command { job: case.cores(), case, policy, cpu_bind, dry_run, seed };
        for remedy in command.run().err().map(|refusal| refusal.remedies).unwrap_or_default() {
            prop_assert!(!(enforced && remedy == RefusalFix::Auto));
            prop_assert_eq!(command.clone().with(remedy).run(), Ok(()), "{}", remedy);
        }
    }
}

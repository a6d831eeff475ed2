//! What a refused user can change. A remedy is offered only after planning with it has worked.

use std::fmt;

use super::locality::NumaIndex;
use super::reason::RefusalReason;
use super::request::{CpuBind, CpuRequest, Pool, Request, TradableCpus};
use super::trade::{self, TradeLimits};
use super::{choose_cpus, cpus};
use crate::config::{Mode, Settings, Within};
use crate::node::{Core, GpuIndex};
use crate::sys::CpuSet;

/// One change to the command line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefusalFix {
    /// Fewer CPUs for each task.
    FewerCpus {
        /// The value for `-c`.
        cpus: usize,
        /// Whether `--cpus-per-gpu` must go, since Slurm takes only one of the two.
        replaces_per_gpu: bool,
        /// Whether the job would shrink with the step unless it is told not to.
        with_exclusive: bool,
    },
    /// The whole node, to trade within.
    Exclusive,
    /// No `--cpu-bind`.
    DropCpuBind,
    /// `trade=yes`.
    Trade,
    /// `within=socket`.
    WithinSocket,
    /// `auto`, which never refuses.
    Auto,
}

impl fmt::Display for RefusalFix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::FewerCpus {
                cpus,
                replaces_per_gpu,
                with_exclusive,
            } => {
                let instead = if replaces_per_gpu {
                    " in place of --cpus-per-gpu"
                } else {
                    ""
                };
                let whole = if with_exclusive {
                    " in a job that holds the whole node"
                } else {
                    ""
                };
                write!(f, "-c{cpus}{instead}{whole}")
            }
            Self::Exclusive => f.write_str("--exclusive"),
            Self::DropCpuBind => f.write_str("without --cpu-bind"),
            Self::Trade => f.write_str("--gpu-affinity=strict,trade=yes"),
            Self::WithinSocket => f.write_str("--gpu-affinity=strict,within=socket"),
            Self::Auto => f.write_str("--gpu-affinity=auto"),
        }
    }
}

/// The changes that would each let a refused step run.
pub(super) fn remedies(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
    reason: &RefusalReason,
) -> Vec<RefusalFix> {
    let mut remedies = Vec::new();
    if let RefusalReason::TooFewLocal { need, .. } = *reason {
        if let Some(fewer) = fewer_cpus(machine, request, settings, need) {
            remedies.push(fewer);
        }
        if works_on_whole_node(machine, request, settings) {
            remedies.push(RefusalFix::Exclusive);
        }
        let trading = Settings {
            trade: true,
            ..*settings
        };
        if !settings.trade && works(machine, request, &trading) {
            remedies.push(RefusalFix::Trade);
        }
    }
    let unbound = Request {
        cpu_bind: CpuBind::Unset,
        ..request.clone()
    };
    if matches!(reason, RefusalReason::FarBinding(_)) && works(machine, &unbound, settings) {
        remedies.push(RefusalFix::DropCpuBind);
    }
    let wider = Settings {
        within: Within::Socket,
        ..*settings
    };
    if settings.within == Within::Numa && works(machine, request, &wider) {
        remedies.push(RefusalFix::WithinSocket);
    }
    if settings.floor < Mode::Strict && fits(machine, request) {
        remedies.push(RefusalFix::Auto);
    }
    remedies
}

/// Whether the step runs as it is, or after a trade.
fn works(machine: &NumaIndex, request: &Request, settings: &Settings) -> bool {
    choose_cpus(machine, request, settings).is_ok()
        || trade::best(machine, request, settings, &TradeLimits::default()).is_some()
}

/// Whether the job has the CPUs that its tasks ask for, wherever those are.
fn fits(machine: &NumaIndex, request: &Request) -> bool {
    match (&request.pool, request.need.cpus()) {
        (Pool::Job(job), Some(each)) => {
            each * request.tasks.len() <= cpus::usable(machine, request, job).len()
        }
        _ => true,
    }
}

/// The largest `-c` below `need` with which the step would run, if there is one.
fn fewer_cpus(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
    need: usize,
) -> Option<RefusalFix> {
    let asking = |each: usize| Request {
        need: CpuRequest::PerTask(each),
        ..request.clone()
    };
    let in_job = |job: &CpuSet, each| {
        let mut request = asking(each);
        request.pool = Pool::Job(job.clone());
        choose_cpus(machine, &request, settings).is_ok()
    };
    let (job, tradable) = match &request.pool {
        Pool::Job(job) => (job, None),
        // Slurm would give a smaller step other cores, and only a trade makes up for that.
        _ if trade::is_allowed(request, settings) => {
            let tradable = request.tradable.as_ref()?;
            (&tradable.job, Some(tradable))
        }
        _ => return None,
    };
    let with_exclusive = tradable.is_some_and(|tradable| !tradable.job_is_fixed);
    let counts: Vec<usize> = (1..need.min(job.len() + 1)).collect();
    let fitting = counts.partition_point(|&each| in_job(job, each));
    let cpus = counts[..fitting].iter().rev().copied().find(|&each| {
        tradable.is_none_or(|tradable| {
            trades_into_place(machine, &asking(each), settings, tradable, each)
        })
    })?;
    Some(RefusalFix::FewerCpus {
        cpus,
        replaces_per_gpu: matches!(request.need, CpuRequest::PerGpu(_)),
        with_exclusive,
    })
}

/// Whether a step with `each` CPUs per task works wherever in the job Slurm puts it. Slurm's choice
/// depends on its release and on the other steps, so a lucky start does not count: the trade itself
/// must work, from the job's first cores and from its last.
fn trades_into_place(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
    tradable: &TradableCpus,
    each: usize,
) -> bool {
    let starting_on = |cores: &mut dyn Iterator<Item = &Core>| {
        let count = each * request.tasks.len();
        let mut smaller = trade::started_on(machine.node, cores, &tradable.job, count, request);
        smaller.tradable = smaller.pool.cpus().map(|step| TradableCpus {
            step: step.clone(),
            ..tradable.clone()
        });
        trade::runs_if_traded(machine, &smaller, settings)
    };
    let cores = &machine.node.cores;
    starting_on(&mut cores.iter()) && starting_on(&mut cores.iter().rev())
}

/// Whether the step would run in a job that holds the whole node. Such a job has every GPU, and Slurm may give
/// the step other GPUs than it has. So every set of as many neighbouring GPUs is tried too.
fn works_on_whole_node(machine: &NumaIndex, request: &Request, settings: &Settings) -> bool {
    let all = machine.node.cpus();
    let whole = match (&request.pool, &request.tradable) {
        (Pool::Job(job), _) if *job != all => Request {
            pool: Pool::Job(all),
            ..request.clone()
        },
        // Slurm would give the step other cores as well, and only a trade makes up for that.
        (_, Some(tradable)) if tradable.job != all && trade::is_allowed(request, settings) => {
            Request {
                tradable: Some(TradableCpus {
                    job: all,
                    ..tradable.clone()
                }),
                ..request.clone()
            }
        }
        _ => return false,
    };
    let used = request.gpus();
    let mut gpus: Vec<GpuIndex> = machine.node.gpu_indices().collect();
    gpus.sort_by_key(|&gpu| &machine.node.gpu(gpu).pci.numa);
    let works_with = |others: &[GpuIndex]| {
        let mut request = whole.clone();
        for gpu in request.tasks.iter_mut().flat_map(|task| &mut task.gpus) {
            *gpu = others[used.range(..*gpu).count()];
        }
        works(machine, &request, settings)
    };
    let may_differ = (1..gpus.len()).contains(&used.len());
    works(machine, &whole, settings) && (!may_differ || gpus.windows(used.len()).all(works_with))
}

//! What a refused user can change. A remedy is offered only after planning with it has worked.

use std::collections::BTreeSet;
use std::fmt;

use super::reach::Map;
use super::refusal::Cause;
use super::request::{CpuBind, MemBind, Need, Offer, Pool, Request};
use super::{choose_cpus, cpus, trade_on};
use crate::config::{Mode, Policy, Within};
use crate::cpuset::CpuSet;

/// One change to the command line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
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

impl fmt::Display for Remedy {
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

pub(super) fn remedies(
    map: &Map,
    request: &Request,
    policy: &Policy,
    cause: &Cause,
) -> Vec<Remedy> {
    let mut remedies = Vec::new();
    let mut offer_if = |remedy, works: bool| remedies.extend(works.then_some(remedy));
    if let Cause::TooFewLocal { need, .. } = *cause {
        if let Some(fewer) = fewer_cpus(map, request, policy, need) {
            offer_if(fewer, true);
        }
        offer_if(
            Remedy::Exclusive,
            on_whole_node(map, request).is_some_and(|whole| works(map, &whole, policy)),
        );
        offer_if(
            Remedy::Trade,
            !policy.trade
                && works(
                    map,
                    request,
                    &Policy {
                        trade: true,
                        ..*policy
                    },
                ),
        );
    }
    let unbound = Request {
        cpu_bind: CpuBind::Unset,
        ..request.clone()
    };
    offer_if(
        Remedy::DropCpuBind,
        matches!(cause, Cause::FarBinding(_)) && works(map, &unbound, policy),
    );
    let wider = Policy {
        within: Within::Socket,
        ..*policy
    };
    offer_if(
        Remedy::WithinSocket,
        policy.within == Within::Numa && works(map, request, &wider),
    );
    offer_if(
        Remedy::Auto,
        policy.floor < Mode::Strict && fits(map, request),
    );
    remedies
}

/// Whether the step runs as it is, or after a trade.
fn works(map: &Map, request: &Request, policy: &Policy) -> bool {
    choose_cpus(map, request, policy).is_ok() || trade_on(map, request, policy).is_some()
}

/// Whether the job has the CPUs that its tasks ask for, wherever those are.
fn fits(map: &Map, request: &Request) -> bool {
    match (&request.pool, request.need.cpus()) {
        (Pool::Job(job), Some(each)) => {
            each * request.tasks.len() <= cpus::usable(map, request, job).len()
        }
        _ => true,
    }
}

fn fewer_cpus(map: &Map, request: &Request, policy: &Policy, need: usize) -> Option<Remedy> {
    let asking = |each: usize| Request {
        need: Need::PerTask(each),
        ..request.clone()
    };
    let in_job = |job: &CpuSet, each| {
        choose_cpus(
            map,
            &Request {
                pool: Pool::Job(job.clone()),
                ..asking(each)
            },
            policy,
        )
        .is_ok()
    };
    let (job, offer) = match &request.pool {
        Pool::Job(job) => (job, None),
        // Slurm would give a smaller step other cores, and only a trade makes up for that.
        _ => request
            .offer
            .as_ref()
            .filter(|_| policy.trade && request.mem_bind == MemBind::Unset)
            .map(|offer| (&offer.job, Some(offer)))?,
    };
    let with_exclusive = offer.is_some_and(|offer| !offer.job_is_fixed);
    let counts: Vec<usize> = (1..need.min(job.len() + 1)).collect();
    let mut possible = counts[..counts.partition_point(|&each| in_job(job, each))]
        .iter()
        .rev()
        .copied();
    let cpus = possible.find(|&each| {
        offer.is_none_or(|offer| trades_into_place(map, &asking(each), policy, offer, each))
    })?;
    Some(Remedy::FewerCpus {
        cpus,
        replaces_per_gpu: matches!(request.need, Need::PerGpu(_)),
        with_exclusive,
    })
}

/// Whether a step of `each` CPUs a task works, on the first cores of the job as Slurm gives them.
fn trades_into_place(
    map: &Map,
    request: &Request,
    policy: &Policy,
    offer: &Offer,
    each: usize,
) -> bool {
    let usable = cpus::usable(map, request, &offer.job);
    let (mut step, mut missing) = (CpuSet::default(), each * request.tasks.len());
    for core in &map.node.cores {
        if missing > 0 {
            step.extend(
                core.threads
                    .iter()
                    .copied()
                    .filter(|&cpu| offer.job.contains(cpu)),
            );
            missing = missing.saturating_sub(
                core.threads
                    .iter()
                    .filter(|&&cpu| usable.contains(cpu))
                    .count(),
            );
        }
    }
    let offer = Some(Offer {
        step: step.clone(),
        ..offer.clone()
    });
    let mut smaller = Request {
        pool: Pool::Step(step.clone()),
        offer,
        ..request.clone()
    };
    smaller
        .tasks
        .iter_mut()
        .for_each(|task| task.cpus = step.clone());
    works(map, &smaller, policy)
}

/// The request as `--exclusive` would make it. That job holds every GPU, so its step can trade only
/// if it uses them all.
fn on_whole_node(map: &Map, request: &Request) -> Option<Request> {
    let used: BTreeSet<_> = request.tasks.iter().flat_map(|task| &task.gpus).collect();
    let all = map.node.cpus();
    if used.len() < map.node.gpus.len() {
        return None;
    }
    match (&request.pool, &request.offer) {
        (Pool::Job(job), _) if *job != all => Some(Request {
            pool: Pool::Job(all),
            ..request.clone()
        }),
        (_, Some(offer)) if offer.job != all => Some(Request {
            offer: Some(Offer {
                job: all,
                ..offer.clone()
            }),
            ..request.clone()
        }),
        _ => None,
    }
}

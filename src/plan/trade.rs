//! Whether a step gains by trading its cores for as many others, and for which.

use super::cpus::{self, Budget};
use super::locality::NumaIndex;
use super::moves::Moves;
use super::picker::{CorePicker, CpusAroundGpus};
use super::request::{CommandKind, CpuBind, MemBind, Pool, Request, Task, TradableCpus};
use super::{choose_cpus, is_launcher, keeps_user_binding};
use crate::config::{Mode, Settings, Within};
use crate::node::{Core, GpuIndex, Node};
use crate::sys::CpuSet;

/// What the job's other steps mean for a trade.
#[derive(Debug, Clone, Default)]
pub(crate) struct TradeLimits {
    /// The step's CPUs that it must keep.
    pub pinned: CpuSet,
    /// The CPUs that other GPUs are likely to need, which it takes last.
    pub wanted: CpuSet,
    /// Whether the step has to move in any case, so that a trade need only be no worse.
    pub displaced: bool,
}

/// Each GPU's slice, as CPUs.
pub(crate) fn slice_cpus(machine: &NumaIndex) -> Vec<CpuSet> {
    let threads = |&core: &usize| machine.node.cores[core].threads.iter().copied();
    (machine.slices().iter())
        .map(|cores| cores.iter().flat_map(threads).collect())
        .collect()
}

/// Whether the mode and the user's own bindings let the step trade.
pub(crate) fn is_allowed(request: &Request, policy: &Settings) -> bool {
    // `--cpu-bind=none` ties a launcher to no particular CPUs, so its workers gain by a trade as any others do.
    let unbound_launcher = request.cpu_bind == CpuBind::Unbound && is_launcher(request);
    policy.mode != Mode::Off
        && policy.trade
        && !request.handling.may_name_cpus()
        && request.mem_bind != MemBind::Fixed
        && (unbound_launcher || !keeps_user_binding(request, policy))
}

/// The trade within the request's offer that brings the step nearest to its GPUs, if any gains.
pub(crate) fn best(
    machine: &NumaIndex,
    request: &Request,
    settings: &Settings,
    limits: &TradeLimits,
) -> Option<Moves> {
    let trade = Trade::new(machine, request, settings)?;
    let moves = trade.pick(limits).filter(|moves| !moves.is_empty())?;
    // `None`, for a step that would be refused, is less than any score.
    let before = trade.score(&Moves::default());
    let after = Some(trade.score(&moves)?);
    (after > before || (limits.displaced && after == before)).then_some(moves)
}

/// Whether the step would run on the cores that a trade picks, however it fares on its own.
pub(super) fn runs_if_traded(machine: &NumaIndex, request: &Request, settings: &Settings) -> bool {
    Trade::new(machine, request, settings)
        .and_then(|trade| trade.score(&trade.pick(&TradeLimits::default())?))
        .is_some()
}

/// The request once the step, which was on `cpus`, has moved.
pub(crate) fn moved(request: &Request, cpus: &CpuSet, moves: &Moves) -> Request {
    let task = |task: &Task| Task {
        gpus: task.gpus.clone(),
        cpus: moves.apply(&task.cpus),
    };
    Request {
        tasks: request.tasks.iter().map(task).collect(),
        pool: Pool::Step(moves.apply(cpus)),
        tradable: None,
        ..*request
    }
}

/// The request for a step of `count` usable CPUs, on the first of `cores` that its job has.
pub(crate) fn started_on<'a>(
    node: &Node,
    cores: impl Iterator<Item = &'a Core>,
    job: &CpuSet,
    count: usize,
    request: &Request,
) -> Request {
    let usable = node.limit_threads(job, request.threads_per_core.unwrap_or(usize::MAX));
    let mut step = CpuSet::default();
    let mut in_order: Vec<u32> = Vec::new();
    for core in cores {
        if in_order.len() < count {
            step.extend(core.threads_in(job));
            in_order.extend(core.threads.iter().filter(|&&cpu| usable.contains(cpu)));
        }
    }
    let mut request = Request {
        pool: Pool::Step(step),
        ..request.clone()
    };
    let per_task = (count / request.tasks.len().max(1)).max(1);
    let masks = in_order.chunks(per_task).cycle();
    for (task, mask) in request.tasks.iter_mut().zip(masks) {
        task.cpus = mask.iter().copied().collect();
    }
    request
}

/// Whether the step would run on the CPUs that it has.
pub(crate) fn runs(machine: &NumaIndex, request: &Request, policy: &Settings) -> bool {
    choose_cpus(machine, request, policy).is_ok()
}

/// Whether it is not known which of the step's CPUs will serve which of its GPUs.
fn trades_as_a_set(request: &Request) -> bool {
    is_launcher(request) || request.handling == CommandKind::GpuUncertain
}

/// A launcher's GPUs, with one GPU of each NUMA node first, so that even a few cores are spread over all those
/// NUMA nodes.
fn launched_on(machine: &NumaIndex, request: &Request) -> Vec<GpuIndex> {
    let mut gpus = Vec::from_iter(request.gpus());
    let all = gpus.clone();
    let numa = |gpu| &machine.node.gpu(gpu).pci.numa;
    gpus.sort_by_cached_key(|&gpu| {
        let is_earlier_neighbour = |other: &&GpuIndex| **other < gpu && numa(**other) == numa(gpu);
        all.iter().filter(is_earlier_neighbour).count()
    });
    gpus
}

/// A step that may trade, with what is needed to pick its new cores and to score them.
struct Trade<'a> {
    machine: &'a NumaIndex<'a>,
    request: &'a Request,
    settings: &'a Settings,
    /// The settings that the step tries first. Under `near` they are those of `strict`.
    policy: Settings,
    tradable: &'a TradableCpus,
    /// The CPUs around each task's GPUs, or around each GPU of a launcher.
    homes: Vec<CpusAroundGpus>,
}

impl<'a> Trade<'a> {
    /// `None` if the step may not trade, or has nothing to come near to.
    fn new(
        machine: &'a NumaIndex<'a>,
        request: &'a Request,
        settings: &'a Settings,
    ) -> Option<Self> {
        let tradable = request.tradable.as_ref()?;
        let policy = match settings.mode {
            Mode::Near => settings.under(Mode::Strict),
            _ => *settings,
        };
        let is_known = |task: &Task| !machine.gpu_numa(&task.gpus).is_empty();
        if !is_allowed(request, &policy) || !request.tasks.iter().any(is_known) {
            return None;
        }
        let slices = slice_cpus(machine);
        let home = |gpus: &[GpuIndex]| CpusAroundGpus::new(machine, &slices, gpus);
        Some(Self {
            machine,
            request,
            settings,
            policy,
            tradable,
            homes: if trades_as_a_set(request) {
                launched_on(machine, request).chunks(1).map(home).collect()
            } else {
                request.tasks.iter().map(|task| home(&task.gpus)).collect()
            },
        })
    }

    /// Picks the step's new cores, and returns the moves to them.
    fn pick(&self, limits: &TradeLimits) -> Option<Moves> {
        let usable = cpus::usable(self.machine, self.request, &self.tradable.job);
        let mut picker = CorePicker::new(self.machine, self.tradable, &usable, &limits.wanted);
        picker.keep(&limits.pinned);
        // A script that picks GPUs may have been written for the cores that Slurm gives.
        if self.tradable.keep_local || self.request.handling == CommandKind::GpuUncertain {
            picker.keep(&self.homes.iter().map(|home| self.local(home)).collect());
        }
        let mut unserved: Vec<&CpusAroundGpus> = Vec::new();
        if !trades_as_a_set(self.request) {
            let ideal = self.ideal(&usable)?;
            let mut tasks: Vec<(&CpusAroundGpus, &CpuSet)> =
                self.homes.iter().zip(&ideal).collect();
            // Tasks that fit in their slices are served first, and then those that fit in their NUMA nodes.
            tasks.sort_by_key(|(home, cpus)| {
                [&home.slice, &home.numa].map(|near| !cpus.is_subset(near))
            });
            for (home, cpus) in tasks {
                if !(cpus.is_subset(self.local(home)) && picker.serve(home, cpus)) {
                    unserved.push(home);
                }
            }
        }
        picker.fill(&unserved);
        picker.fill(&self.homes.iter().collect::<Vec<_>>());
        Some(picker.moves())
    }

    /// The CPUs that the tasks would get if the step held every CPU on offer.
    fn ideal(&self, usable: &CpuSet) -> Option<Vec<CpuSet>> {
        let own = moved(self.request, &self.tradable.step, &Moves::default());
        let budget = Budget {
            pool: usable.clone(),
            ..Budget::of(self.machine, &own)?
        };
        let assign = |policy| cpus::assign(self.machine, &own.tasks, &budget, policy).ok();
        assign(&self.policy).or_else(|| assign(self.settings))
    }

    fn local<'h>(&self, home: &'h CpusAroundGpus) -> &'h CpuSet {
        match self.policy.within {
            Within::Numa => &home.numa,
            Within::Socket => &home.socket,
        }
    }

    /// How near the step is to its GPUs after these moves. Scores compare entry by entry, and a greater one is
    /// nearer. `None` if the step would be refused.
    fn score(&self, moves: &Moves) -> Option<[usize; 5]> {
        let request = moved(self.request, &self.tradable.step, moves);
        if trades_as_a_set(&request) {
            return Some(self.launchers_score(request.pool.cpus()?));
        }
        let choice = if self.settings.mode == Mode::Strict {
            // `under_mode` would look for remedies, which looks for trades, which would come back here.
            choose_cpus(self.machine, &request, &self.policy).ok()?
        } else {
            super::under_mode(self.machine, &request, self.settings).ok()?
        };
        let masks = || request.tasks.into_iter().map(|task| task.cpus).collect();
        let cpus: Vec<CpuSet> = choice.cpus.unwrap_or_else(masks);
        let count = |is_near: &dyn Fn(&CpusAroundGpus, &CpuSet) -> bool| {
            let tasks = self.homes.iter().zip(&cpus);
            tasks.filter(|(home, cpus)| is_near(home, cpus)).count()
        };
        // `strict` and `near` leave CPUs idle rather than give a task far ones.
        let kept = match self.policy.mode {
            Mode::Strict => cpus.iter().map(CpuSet::len).sum(),
            _ => 0,
        };
        let local = count(&|home, cpus| cpus.is_subset(self.local(home)));
        Some([
            local,
            kept,
            count(&|home, cpus| cpus.is_subset(&home.numa)),
            count(&|home, cpus| cpus.is_subset(&home.socket)),
            count(&|home, cpus| cpus.is_subset(&home.slice)),
        ])
    }

    /// The score of a step that trades as a set. A launcher's workers will share its CPUs, so it matters most
    /// that each GPU has its part of them nearby.
    fn launchers_score(&self, cpus: &CpuSet) -> [usize; 5] {
        let part = cpus.len().div_ceil(self.homes.len());
        let served = |home: &CpusAroundGpus| {
            let neighbours = self.homes.iter().filter(|other| other.numa == home.numa);
            part.min((cpus & &home.numa).len().div_ceil(neighbours.count()))
        };
        let within = |near: fn(&CpusAroundGpus) -> &CpuSet| {
            (&self.homes.iter().map(near).collect::<CpuSet>() & cpus).len()
        };
        [
            self.homes.iter().filter(|home| served(home) > 0).count(),
            self.homes.iter().map(served).sum(),
            within(|home| &home.numa),
            within(|home| &home.socket),
            within(|home| &home.slice),
        ]
    }
}

//! Looks at where the workers' threads run, and measures their load.

use std::collections::HashMap;
use std::time::Duration;

use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::sys::{CpuSet, Pid, bind, host, process};
use gpu_affinity_core::worker::driving::{DrivingThread, ThreadSampler};
use gpu_affinity_core::worker::load::{CpuMeter, Load, Meter};
use gpu_affinity_core::worker::steer::{GpuProcess, NearCpus, has_far_memory};

use crate::context::StepContext;
use crate::pace::{Backoff, LOOK, SAMPLE};
use crate::process::{ProcessId, WatchedProcess};
use crate::step::StepProcesses;

/// The kernel's clock ticks are too coarse for a shorter sample of a load.
const SHORTEST: Duration = Duration::from_millis(180);
/// `/proc/stat` is expensive to read on a large node. It is read only for so long after something has needed it.
const IDLE_CORES_WANTED: Duration = Duration::from_secs(10);
/// For a process younger than this, all its CPU time so far counts as its present load.
const YOUNG: Duration = Duration::from_secs(1);

/// What one look has found.
pub struct Look {
    /// The time since the look before.
    pub elapsed: Duration,
    /// The processes that hold a GPU, each with its position among the step's.
    pub holders: Vec<(usize, GpuProcess)>,
    /// The CPUs of each core that was idle, less any isolated ones. `None` if that was not measured.
    pub idle_cores: Option<Vec<CpuSet>>,
    /// The processes' loads, which only every few looks measure.
    pub loads: Option<Loads>,
    /// Whether this kernel tells how long threads wait.
    pub is_measurable: bool,
}

/// The loads since the last sample, in CPUs.
pub struct Loads {
    pub elapsed: Duration,
    /// The load of each process that holds a GPU, together with its descendants, by its position.
    pub of_holder: HashMap<usize, Load>,
    /// The load of all the measured processes of each task, by its rank.
    pub of_task: Vec<Load>,
}

/// A process whose load is being measured.
struct Metered {
    meter: Meter,
    /// The process's CPU time when the meter last looked.
    cpu_time: Duration,
    load: Option<Load>,
}

/// What is remembered of a process that holds a GPU.
struct Holder {
    gpus: Vec<GpuIndex>,
    near: NearCpus,
    threads: ThreadSampler,
    has_far_memory: bool,
    /// When to read its memory policy again.
    policy_reads: Backoff,
}

pub struct Sampler<'a> {
    context: &'a StepContext<'a>,
    is_measurable: bool,
    holders: HashMap<ProcessId, Holder>,
    meters: HashMap<ProcessId, Metered>,
    /// `None` while no idle core is wanted.
    cpus: Option<CpuMeter>,
    cpus_wanted_until: Duration,
    last_look: Option<Duration>,
    last_sample: Duration,
    next_sample: Duration,
    is_starting: bool,
}

impl<'a> Sampler<'a> {
    pub fn new(context: &'a StepContext<'a>) -> Self {
        // A thread's figures can be zero until it has first left its CPU.
        std::thread::sleep(Duration::from_micros(1));
        let own_meter = Meter::start(context.files, std::process::id() as Pid, Duration::ZERO);
        Self {
            context,
            is_measurable: own_meter.is_some(),
            holders: HashMap::new(),
            meters: HashMap::new(),
            cpus: None,
            cpus_wanted_until: Duration::ZERO,
            last_look: None,
            last_sample: Duration::ZERO,
            next_sample: Duration::ZERO,
            is_starting: false,
        }
    }

    /// Whether there is anything to look at.
    pub fn has_work(&self) -> bool {
        self.last_look.is_some()
    }

    /// Whether the last look only began a measurement, which the next is needed to finish.
    pub fn is_starting(&self) -> bool {
        self.is_starting
    }

    /// Whether the next look measures loads, for which the processes' CPU clocks must be fresh.
    pub fn is_sample_due(&self, now: Duration) -> bool {
        self.has_work() && now >= self.next_sample
    }

    /// Makes the next looks measure which cores are idle.
    pub fn find_idle_cores(&mut self, now: Duration) {
        self.cpus_wanted_until = now + IDLE_CORES_WANTED;
    }

    /// `None` if no look is due. All the processes of a task that `has_share` are measured.
    pub fn look(
        &mut self,
        step: &StepProcesses,
        has_share: impl Fn(usize) -> bool,
        now: Duration,
    ) -> Option<Look> {
        let is_wanted = |it: &WatchedProcess| !it.gpus.held.is_empty() || has_share(it.task);
        if !step.processes.iter().any(is_wanted) {
            self.last_look = None;
            self.cpus = None;
            self.is_starting = false;
            self.last_sample = now;
            return None;
        } else if self.last_look.is_some_and(|last| now < last + LOOK) {
            return None;
        }
        let elapsed = now - self.last_look.unwrap_or(now);
        self.last_look = Some(now);
        self.holders.retain(|&id, _| step.has(id));
        let mut loads = None;
        if now >= self.next_sample {
            loads = Some(self.sample(step, has_share, now));
        }
        let mut holders = Vec::new();
        for (position, watched) in step.processes.iter().enumerate() {
            if !watched.gpus.held.is_empty() {
                holders.push((position, self.look_at(watched, now)));
            }
        }
        if holders
            .iter()
            .any(|(_, it)| could_be_nearer(it, self.context.config.policy.acts()))
        {
            self.find_idle_cores(now);
        }
        let idle_cores = self.idle_cores(now);
        let is_unmeasured = holders.iter().any(|(_, it)| it.busy_cpus.is_none());
        self.is_starting =
            (self.is_measurable && is_unmeasured) || (self.cpus.is_some() && idle_cores.is_none());
        Some(Look {
            elapsed,
            holders,
            idle_cores,
            loads,
            is_measurable: self.is_measurable,
        })
    }

    fn look_at(&mut self, watched: &WatchedProcess, now: Duration) -> GpuProcess {
        let StepContext { files, config, .. } = *self.context;
        let id = watched.id();
        let pid = watched.process.pid;
        let gpus = &watched.gpus.held;
        if self.holders.get(&id).is_some_and(|it| it.gpus != *gpus) {
            self.holders.remove(&id);
        }
        let holder = self.holders.entry(id).or_insert_with(|| {
            // What it did before it took its GPU says nothing of its needs now.
            if let Some(meter) = Meter::start(files, pid, now) {
                self.meters.insert(
                    id,
                    Metered {
                        meter,
                        cpu_time: watched.cpu_time,
                        load: None,
                    },
                );
                self.next_sample = self.next_sample.min(now + SHORTEST);
            }
            Holder {
                gpus: gpus.clone(),
                near: NearCpus::of(
                    &config.node,
                    &self.context.machine,
                    gpus,
                    config.settings.within,
                ),
                threads: ThreadSampler::default(),
                has_far_memory: false,
                policy_reads: Backoff::start(now),
            }
        });
        if holder.policy_reads.take_look(watched.cpu_time, now) {
            let named = process::policy_nodes(files, pid);
            holder.has_far_memory = has_far_memory(&config.node, &holder.near, &named);
        }
        let metered = self.meters.get(&id);
        let busiest = metered.map_or(&[][..], |it| it.meter.busiest());
        GpuProcess {
            pid,
            near: holder.near.clone(),
            busy_cpus: metered.and_then(|it| it.load).map(|load| load.running),
            has_far_memory: holder.has_far_memory,
            threads: holder
                .threads
                .look(files, pid, busiest, |thread| bind::cpus_of(thread).ok()),
        }
    }

    fn idle_cores(&mut self, now: Duration) -> Option<Vec<CpuSet>> {
        if now >= self.cpus_wanted_until {
            self.cpus = None;
            return None;
        }
        let has_earlier = self.cpus.is_some();
        let busy = self
            .cpus
            .get_or_insert_default()
            .advance(self.context.files);
        let cores = busy.idle_cores(&self.context.config.node);
        has_earlier.then(|| {
            cores
                .iter()
                .map(|core| core - &self.context.isolated)
                .collect()
        })
    }

    fn sample(
        &mut self,
        step: &StepProcesses,
        has_share: impl Fn(usize) -> bool,
        now: Duration,
    ) -> Loads {
        let mut loads = Loads {
            elapsed: now - std::mem::replace(&mut self.last_sample, now),
            of_holder: HashMap::new(),
            of_task: vec![Load::default(); self.context.config.tasks.len()],
        };
        self.next_sample = now + SAMPLE;
        self.meters.retain(|&id, _| step.has(id));
        // For each process, its own position if it holds a GPU, or else that of its nearest ancestor that does.
        let mut holder_of: Vec<Option<usize>> = Vec::new();
        for (position, watched) in step.processes.iter().enumerate() {
            let holder = if watched.gpus.held.is_empty() {
                step.parent(position).and_then(|parent| holder_of[parent])
            } else {
                Some(position)
            };
            holder_of.push(holder);
            if holder.is_none() && !has_share(watched.task) {
                self.meters.remove(&watched.id());
            } else if let Some(load) = self.measure(watched, now) {
                loads.of_task[watched.task] += load;
                if let Some(holder) = holder {
                    *loads.of_holder.entry(holder).or_default() += load;
                }
            }
        }
        loads
    }

    /// `None` until a process has been watched for long enough.
    fn measure(&mut self, watched: &WatchedProcess, now: Duration) -> Option<Load> {
        let (files, pid) = (self.context.files, watched.process.pid);
        let Some(metered) = self.meters.get_mut(&watched.id()) else {
            return self.start_meter(watched, now);
        };
        if now < metered.meter.last_look() + SHORTEST {
            self.next_sample = self.next_sample.min(now + SHORTEST);
        } else if metered.cpu_time == watched.cpu_time {
            metered.meter.skip(now);
            metered.load = Some(Load::default());
        } else {
            metered.cpu_time = watched.cpu_time;
            metered.load = metered.meter.advance(files, pid, now);
        }
        metered.load
    }

    /// Begins to measure a process. A young one gets a load at once, or a stream of short programs would
    /// never show any.
    fn start_meter(&mut self, watched: &WatchedProcess, now: Duration) -> Option<Load> {
        let (files, pid) = (self.context.files, watched.process.pid);
        let ticks = host::ticks_since_boot().saturating_sub(watched.process.started) + 1;
        let age = Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32;
        let mut meter = Meter::since_start(now.saturating_sub(age));
        let load = meter.advance(files, pid, now)?;
        let load = if age < YOUNG.min(now) {
            Some(load)
        } else {
            None
        };
        self.meters.insert(
            watched.id(),
            Metered {
                meter,
                cpu_time: watched.cpu_time,
                load,
            },
        );
        load
    }
}

/// Whether a driving thread is at work away from the best CPUs that it may have. Under `report`
/// `masks_hold` is false, since `auto` might have given the thread another mask.
fn could_be_nearer(process: &GpuProcess, masks_hold: bool) -> bool {
    let is_away = |thread: &DrivingThread| {
        let may_have =
            |cpus: &&CpuSet| cpus.intersects(&thread.mask) || (!masks_hold && !cpus.is_empty());
        let best = [&process.near.preferred, &process.near.all]
            .into_iter()
            .find(may_have);
        !thread.is_dormant() && best.is_some_and(|cpus| !cpus.contains(thread.state.cpu))
    };
    process.threads.iter().any(is_away)
}

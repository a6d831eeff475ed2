//! The watcher's loop.

use std::time::{Duration, Instant};

use gpu_affinity_core::sys::{Directory, bind, calls, process};
use gpu_affinity_core::worker::config::WatcherConfig;
use gpu_affinity_core::worker::policy::Policy;
use gpu_affinity_services::nvml::NvmlError;

use crate::binding::Binding;
use crate::context::StepContext;
use crate::drivers::Nvidia;
use crate::masks::MaskKeeper;
use crate::pace::{self, Budget, cpu_time};
use crate::pages::PageMigrator;
use crate::record::Recorder;
use crate::sampler::{Look, Sampler};
use crate::steering::Steering;
use crate::step::StepProcesses;
use crate::task_cpus::{self, Shares, Swaps};
use crate::verbose::VerboseLog;

const BY_VARIABLES: &str = "a worker's GPU is taken from its variables";

/// Places the step's workers, and returns when its last task has ended.
pub fn run(config: &WatcherConfig) {
    ignore_the_jobs_signals();
    let files = Directory::live();
    let context = StepContext::new(&files, config);
    // The watcher inherits the first task's CPUs, and should not burden that task alone.
    let own = match config.policy {
        Policy::Observe { .. } => config.tasks.iter().map(|task| &task.at_launch).collect(),
        _ => config.pool.clone(),
    };
    let _ = bind::give_back(0, &own, &context.allowed);
    let mut watch = Watch::new(&context);
    // Scans have a budget of their own, so that thousands of processes do not hold up a worker.
    let mut scans = Budget::default();
    let mut looks = Budget::default();
    let mut next_scan = Duration::ZERO;
    let mut next_refresh = Duration::ZERO;
    let start = Instant::now();
    while let Some(task) = watch.step.live_task() {
        let now = start.elapsed();
        let before = cpu_time();
        // To read a process's CPU clock, the kernel walks all its threads. A round that only looks for
        // threads to steer does without that.
        let is_refresh = now >= next_refresh || watch.sampler.is_sample_due(now);
        let is_scan = is_refresh && now >= next_scan;
        let has_changed = if is_scan {
            watch.step.scan(now)
        } else if is_refresh {
            watch.step.refresh_active(now)
        } else {
            false
        };
        let scanned = if is_scan { cpu_time() } else { before };
        watch.round(has_changed, now);

        let mut pause = watch.pause_between_refreshes(now);
        // A scan that has left new processes unread goes on as soon as its budget allows.
        let has_backlog = watch.step.has_backlog();
        if is_scan {
            let wanted = if has_backlog { pace::FAST } else { pause };
            next_scan = now + scans.pause(wanted, scanned - before);
        }
        if has_backlog {
            pause = pause.min(next_scan.saturating_sub(now).max(pace::FAST));
        }
        if is_refresh || now + pause < next_refresh {
            next_refresh = now + pause;
        }
        if watch.steering.is_unsettled(now) {
            pause = pause.min(pace::LOOK);
        }
        process::sleep_while_alive(task, looks.pause(pause, cpu_time() - scanned));
    }
    watch.record.write(start.elapsed(), true);
}

/// Slurm may send a job's signals to all of its processes, and they are meant for the program. A job
/// that handles SIGTERM runs on, and so must its watcher.
fn ignore_the_jobs_signals() {
    use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    let usual = [
        SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU,
    ];
    let real_time = libc::SIGRTMIN()..=libc::SIGRTMAX();
    for signal in usual.into_iter().chain(real_time) {
        calls::ignore_signal(signal);
    }
}

/// How the step's policy changes CPU masks, with the state that it needs.
enum MaskChanges<'a> {
    None,
    Lift(Shares),
    Swap(Swaps),
    Bind(Binding<'a>),
}

/// All the watcher's state.
struct Watch<'a> {
    context: &'a StepContext<'a>,
    step: StepProcesses<'a>,
    nvidia: Nvidia,
    sampler: Sampler<'a>,
    changes: MaskChanges<'a>,
    steering: Steering,
    masks: MaskKeeper<'a>,
    pages: PageMigrator<'a>,
    record: Recorder<'a>,
    log: VerboseLog<'a>,
}

impl<'a> Watch<'a> {
    fn new(context: &'a StepContext<'a>) -> Self {
        let config = context.config;
        Self {
            context,
            step: StepProcesses::new(context),
            nvidia: Nvidia::default(),
            sampler: Sampler::new(context),
            changes: match config.policy {
                Policy::Observe { .. } | Policy::Steer(_) => MaskChanges::None,
                Policy::Lift => MaskChanges::Lift(Shares::new(config)),
                Policy::Swap => MaskChanges::Swap(Swaps::default()),
                Policy::Bind { .. } => MaskChanges::Bind(Binding::new(context)),
            },
            steering: Steering::new(context),
            masks: MaskKeeper::new(context),
            pages: PageMigrator::new(config),
            record: Recorder::new(config),
            log: VerboseLog::new(config),
        }
    }

    /// One round: it observes, changes masks and steers, and records what it saw.
    fn round(&mut self, processes_have_changed: bool, now: Duration) {
        let has_changed = self.find_gpus(now) || processes_have_changed;
        let has_share = |task| matches!(&self.changes, MaskChanges::Lift(it) if it.has_share(task));
        let look = self.sampler.look(&self.step, has_share, now);
        if self.context.config.policy.acts() {
            self.change_masks(look.as_ref(), has_changed, now);
            if let Some(look) = &look {
                self.steer(look, now);
            }
            self.masks.check(&self.step, look.as_ref(), now);
        }
        if let Some(look) = &look {
            self.record.add(&self.step, look, &self.steering, now);
        }
        self.record.note_moves(&self.step);
        self.record.write(now, false);
    }

    /// Finds which GPUs each process holds. True if that has changed for any.
    fn find_gpus(&mut self, now: Duration) -> bool {
        let (context, config) = (self.context, self.context.config);
        let mut has_changed = false;
        for watched in &mut self.step.processes {
            watched.read_devices_if_due(context, now);
        }
        match self.nvidia.advance(config, &mut self.step.processes, now) {
            Ok(()) => {}
            // On a node without NVML every step would log this, so only `verbose` says it.
            Err(error @ NvmlError::Unavailable(_)) => {
                self.log.say(&format!("{error}; {BY_VARIABLES}"))
            }
            Err(error) => log::warn!("{}: {error}; {BY_VARIABLES}", config.host),
        }
        for watched in &mut self.step.processes {
            has_changed |= watched.update_hold(config, |gpus| self.nvidia.is_silent_on(gpus), now);
        }
        has_changed
    }

    fn change_masks(&mut self, look: Option<&Look>, has_changed: bool, now: Duration) {
        let (config, step) = (self.context.config, &mut self.step);
        let mut replacements = match &mut self.changes {
            MaskChanges::Bind(binding) => {
                return binding.advance(step, has_changed, &mut self.pages, &mut self.log, now);
            }
            MaskChanges::Swap(swaps) if has_changed => {
                swaps.decide(config, step, self.masks.of_tasks())
            }
            MaskChanges::Lift(shares) => {
                let lifts = look.map(|look| shares.decide(config, step, look, now));
                if shares.some_are_short() {
                    self.sampler.find_idle_cores(now);
                }
                lifts.unwrap_or_default()
            }
            MaskChanges::Swap(_) | MaskChanges::None => Vec::new(),
        };
        if let Some(look) = look {
            replacements.extend(task_cpus::lift_ranks(step, look, self.masks.of_tasks()));
        }
        self.masks.replace(step, &replacements, now);
        for replacement in &replacements {
            self.log.say(&replacement.describe(step));
            for watched in step.processes.iter_mut().filter(|it| replacement.swaps(it)) {
                watched.was_moved = true;
                watched.default_masks.inherit(&replacement.to);
                self.pages
                    .follow(watched, &watched.gpus.held, &replacement.to);
            }
        }
    }

    fn steer(&mut self, look: &Look, now: Duration) {
        for (position, done) in self.steering.steer(&self.step, look, &mut self.masks, now) {
            let watched = &mut self.step.processes[position];
            watched.was_moved = true;
            if done.thread == done.pid && !watched.was_steered {
                watched.was_steered = true;
                let what = format!("steered next to it, and keeps CPUs {}", done.real);
                self.log.of_process(watched, &watched.gpus.held, &what);
                self.pages.follow_steering(watched, &done);
            }
        }
    }

    fn pause_between_refreshes(&self, now: Duration) -> Duration {
        let binds_soon = matches!(&self.changes, MaskChanges::Bind(it) if it.expects_workers(now));
        let holds_a_gpu = || (self.step.processes.iter()).any(|it| !it.gpus.held.is_empty());
        if binds_soon || self.nvidia.is_waiting() {
            pace::FAST
        } else if !self.context.config.was_given_gpus && !holds_a_gpu() {
            pace::WITHOUT_GPU
        } else if now < pace::OPENING || self.sampler.is_starting() {
            pace::LOOK
        } else if self.sampler.has_work() {
            pace::SAMPLE
        } else {
            pace::SLOW
        }
    }
}

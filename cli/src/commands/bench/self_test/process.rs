//! Looks at a live GPU process as `jobs` and the watcher do, and compares that with what it did.

use std::time::{Duration, Instant};

use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::sys::child::{Child, answer};
use gpu_affinity_core::sys::{CpuSet, Directory, Files, Pid, bind, counted, printable, process};
use gpu_affinity_core::worker::driver::{OpenDevices, really_used};
use gpu_affinity_services::nvml::{Accounts, Query};

use super::child::{self, Event, PINNED_KIB, Started};
use super::line::{Line, Trial};
use super::steering;
use crate::commands::bench::devices::Bench;
use crate::commands::bench::runtime::Api;
use crate::commands::jobs::drivers::Drivers;

/// The kernel's fixed number for the PID namespace that it starts with.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";
/// How often the process uses its GPU after a move, before the move is looked at again.
const ROUNDS: usize = 25;

/// The running GPU process that the self-test examines.
struct TestProcess<'a> {
    bench: &'a Bench<'a>,
    child: Child,
    /// The CPUs on which it started.
    cpus: CpuSet,
    /// This command's other CPUs.
    other_cpus: CpuSet,
    /// Why it stopped working, if it did.
    failure: Option<String>,
}

/// The results of the trials on a GPU process.
pub struct ProcessResults {
    pub lines: Vec<Line>,
    pub driver_version: Option<i32>,
    /// What broke, and so kept some lines from being tried.
    pub failure: Option<String>,
}

pub fn run(bench: &Bench, api: Api) -> ProcessResults {
    let changes = bench.usual_changes(api);
    let gpus = bench.expected(api, &changes).unwrap_or_default();
    let mut started = TestProcess::start(bench, api);
    let driver_version = started.as_ref().ok().and_then(|it| it.1.driver_version);
    let mut line = |assumption, trial: &dyn Fn(&mut TestProcess, &Started) -> Trial| {
        let started = started
            .as_mut()
            .map_err(|why| format!("the GPU process failed: {why}"));
        Line::new(
            assumption,
            started.and_then(|(tested, facts)| trial(tested, facts)),
        )
    };
    let lines = vec![
        line("a GPU process has a GPU's device file open", &|it, _| {
            Ok(it.has_device_open(api))
        }),
        line("the driver lists it on its GPU", &|it, _| {
            it.is_listed(&gpus)
        }),
        line("a stray context on device 0 does not mislead", &|it, _| {
            it.is_judged_rightly(&gpus)
        }),
        line("pinned buffers count as its memory", &|_, facts| {
            let kib = facts.pinned_kib.clone().map_err(|why| printable(&why))?;
            let detail = format!("{} MiB showed of {}", kib >> 10, PINNED_KIB >> 10);
            Ok((kib >= PINNED_KIB * 9 / 10, detail))
        }),
        line("its threads keep its CPUs, or take all", &|it, _| {
            it.threads_stay_or_roam()
        }),
        line("a move of its threads holds", &|it, _| it.move_holds()),
        line("a steered thread stays where it was put", &|it, _| {
            it.steering_holds(gpus.last().copied())
        }),
    ];
    let process_failure = match &started {
        Ok((tested, _)) => tested.failure.as_ref(),
        Err(why) => Some(why),
    };
    let failure = match process_failure {
        Some(why) => Some(format!("the GPU process failed: {why}")),
        None if api == Api::Cuda => nvml_failure(bench, &gpus),
        None => None,
    };
    ProcessResults {
        lines,
        driver_version,
        failure,
    }
}

/// Why NVML cannot list the processes on these GPUs, although CUDA works on them.
fn nvml_failure(bench: &Bench, gpus: &[GpuIndex]) -> Option<String> {
    let query = Accounts::ask(&bench.node.gpus, |gpu| gpus.contains(&gpu), "", bench.limit);
    match query.and_then(Query::wait) {
        Ok(accounts) => {
            let gpu = bench.node.gpu(*accounts.unknown.first()?);
            Some(format!("NVML gives an error for GPU {gpu}"))
        }
        Err(error) => Some(printable(&error.to_string())),
    }
}

impl<'a> TestProcess<'a> {
    fn start(bench: &'a Bench, api: Api) -> Result<(Self, Started), String> {
        let own = bind::cpus_of(0).map_err(|why| why.to_string())?;
        let cpus: CpuSet = own.iter().take(own.len().div_ceil(2)).collect();
        let changes = bench.usual_changes(api);
        let work = || {
            if let Err(why) = child::run(api, &changes, &cpus) {
                answer(&Event::Failed(why));
            }
        };
        let mut tested = Self {
            bench,
            child: Child::fork(&[], work).map_err(|why| why.to_string())?,
            other_cpus: &own - &cpus,
            cpus,
            failure: None,
        };
        match tested.events(1)?.into_iter().next() {
            Some(Event::Ready(started)) => Ok((tested, started)),
            _ => Err("it did not start".into()),
        }
    }

    /// Waits for at least `count` events from the process.
    fn events(&mut self, count: usize) -> Result<Vec<Event>, String> {
        let start = Instant::now();
        let mut events = Vec::new();
        while events.len() < count {
            let has_ended = self.child.wait(Duration::from_millis(20)).is_ok();
            events.extend(self.child.answers());
            if let Some(Event::Failed(why)) = events.last() {
                return Err(printable(why));
            }
            if has_ended {
                return Err("the runtime crashed".into());
            }
            if start.elapsed() > self.bench.limit {
                return Err("the runtime gave no answer".into());
            }
        }
        Ok(events)
    }

    /// Whether the process has a GPU's device file open and, for CUDA, has loaded libcuda.so. The watcher asks the
    /// driver only about such a process.
    fn has_device_open(&self, api: Api) -> (bool, String) {
        let files = Directory::live();
        let pid = self.child.pid();
        let open = OpenDevices::read(&files, pid);
        let count = match api {
            Api::Cuda => open.nvidia,
            Api::Hip => open.render.len(),
        };
        let has_library = api != Api::Cuda || process::has_mapped(&files, pid, "libcuda.so");
        let lack = if has_library {
            ""
        } else {
            ", and no libcuda.so"
        };
        (count > 0 && has_library, format!("it has {count}{lack}"))
    }

    /// The GPUs on which the driver lists the process, the GPUs that we conclude it uses, and a description of its
    /// memory on each.
    fn accounts(
        &self,
        gpus: &[GpuIndex],
    ) -> Result<(Vec<GpuIndex>, Vec<GpuIndex>, String), String> {
        let files = Directory::live();
        let node = &self.bench.node;
        let first = gpus.first().ok_or("we cannot foretell which GPU it has")?;
        let drivers = Drivers::ask(&files, node, Some(node.gpu_indices().collect()));
        let usage = drivers.usage(&files, node, self.child.pid());
        if usage.is_empty() && !drivers.list_all {
            return Err(drivers.silence);
        } else if usage.is_empty()
            && files
                .link("proc/self/ns/pid")
                .is_ok_and(|it| it != FIRST_PID_NAMESPACE)
        {
            return Err(
                "this runs in a container, where processes have other numbers than the driver's"
                    .into(),
            );
        }
        let figures = usage.iter().map(|it| {
            let mib = it
                .bytes
                .map_or("no figure".into(), |bytes| format!("{} MiB", bytes >> 20));
            format!("{mib} on {}", node.gpu(it.gpu))
        });
        let figures = Vec::from_iter(figures).join(", ");
        let listed = usage.iter().map(|it| it.gpu).collect();
        let figures = if usage.is_empty() {
            "it is on none".into()
        } else {
            figures
        };
        Ok((listed, really_used(&usage, Some(*first), &[]), figures))
    }

    fn is_listed(&self, gpus: &[GpuIndex]) -> Trial {
        let (listed, _, figures) = self.accounts(gpus)?;
        Ok((gpus.last().is_some_and(|own| listed.contains(own)), figures))
    }

    fn is_judged_rightly(&self, gpus: &[GpuIndex]) -> Trial {
        let [_, .., own] = gpus else {
            return Err("it takes two GPUs".into());
        };
        let (_, used, _) = self.accounts(gpus)?;
        let names = self.bench.node.gpu_names(&used).join(" ");
        Ok((used == [*own], format!("we take it to use [{names}]")))
    }

    fn threads(&self) -> Result<Vec<(Pid, CpuSet)>, String> {
        if self.other_cpus.is_empty() {
            return Err("it takes two CPUs".into());
        }
        let threads = process::threads(&Directory::live(), self.child.pid()).into_iter();
        Ok(threads
            .filter_map(|it| Some((it, bind::cpus_of(it).ok()?)))
            .collect())
    }

    /// Whether each thread has either the process's first CPUs or all CPUs. A thread with any other CPU mask would
    /// look like one that the user has bound.
    fn threads_stay_or_roam(&self) -> Trial {
        let threads = self.threads()?;
        let all = &self.cpus | &self.other_cpus;
        let staying = threads.iter().filter(|it| it.1 == self.cpus).count();
        let roaming = threads.iter().filter(|it| all.is_subset(&it.1)).count();
        let others = threads.len() - staying - roaming;
        let detail = format!(
            "of {}, {roaming} roam and {others} chose CPUs",
            counted(threads.len(), "thread")
        );
        Ok((others == 0, detail))
    }

    fn steering_holds(&mut self, gpu: Option<GpuIndex>) -> Trial {
        if self.other_cpus.is_empty() {
            return Err("it takes two CPUs".into());
        }
        let node = &self.bench.node;
        let pid = self.child.pid();
        let own = &self.cpus | &self.other_cpus;
        let mut next_cpus = || {
            let events = self
                .events(1)
                .inspect_err(|why| self.failure = Some(why.clone()))?;
            let cpu = |event| match event {
                Event::Worked(cpu) => Some(cpu),
                _ => None,
            };
            Ok(events.into_iter().filter_map(cpu).collect())
        };
        steering::holds(node, gpu, pid, &own, &mut next_cpus)
    }

    fn move_holds(&mut self) -> Trial {
        let moved = Vec::from_iter(self.threads()?.into_iter().map(|it| it.0));
        for &thread in &moved {
            // A thread that has ended meanwhile needs no move.
            let _ = bind::set_cpus(thread, &self.other_cpus);
        }
        // Discards the events from before the move.
        self.child.answers::<Event>();
        self.events(ROUNDS)
            .inspect_err(|why| self.failure = Some(why.clone()))?;
        let threads = self.threads()?;
        let back = threads
            .iter()
            .filter(|it| moved.contains(&it.0) && it.1 != self.other_cpus)
            .count();
        Ok((
            back == 0,
            format!("{back} of {} left again", counted(moved.len(), "thread")),
        ))
    }
}

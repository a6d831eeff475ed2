//! A node, a kernel and a few GPU programs. The watcher's decisions act on them through [`World::look`].
//!
//! The world keeps its own sets of CPUs, and checks each move against them as it is made.

use std::collections::BTreeSet;
use std::time::Duration;

use gpu_affinity_core::sys::CpuSet;
use gpu_affinity_core::sys::process::Thread as Stat;
use gpu_affinity_core::worker::brief_mask::{MaskUse, Suspect, UsedMasks};
use gpu_affinity_core::worker::driving::DrivingThread;
use gpu_affinity_core::worker::steer::{GpuProcess, Move, NearCpus, Steerer};

pub const LOOK: Duration = Duration::from_millis(100);

pub type Cpus = BTreeSet<u32>;

#[derive(Debug, Clone)]
pub struct Thread {
    pub id: i32,
    pub cpu: u32,
    pub mask: Cpus,
    /// The mask that it would have with no watcher.
    pub rightful: Cpus,
    /// A mask that it has read, and will set again.
    pub saved: Option<Cpus>,
    pub is_runnable: bool,
    pub is_real_time: bool,
    pub born: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Program {
    pub near: Cpus,
    pub preferred: Cpus,
    pub busy_cpus: f64,
    pub has_far_memory: bool,
    /// The main thread comes first. Only the first four drive the GPU.
    pub threads: Vec<Thread>,
}

/// What a program does in the moment in which one of its threads has a brief mask.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Race {
    Nothing,
    StartsThread,
    SavesMask,
}

#[derive(Default)]
pub struct World {
    pub threads_per_core: u32,
    /// The step's CPUs.
    pub step: Cpus,
    /// CPUs that others keep busy.
    pub taken: Cpus,
    pub programs: Vec<Program>,
    pub looks: u64,
    pub moves: u32,
    pub last_id: i32,
    pub steerer: Steerer,
    pub used: UsedMasks,
}

pub fn theirs(cpus: &Cpus) -> CpuSet {
    cpus.iter().copied().collect()
}

impl World {
    /// A step with these CPUs, and no program yet.
    pub fn new(threads_per_core: u32, step: Cpus) -> Self {
        let core = |number| (number * threads_per_core..(number + 1) * threads_per_core).collect();
        let numbers = BTreeSet::from_iter(step.iter().map(|cpu| cpu / threads_per_core));
        Self {
            threads_per_core,
            step,
            steerer: Steerer::new(numbers.into_iter().map(core).collect()),
            ..Self::default()
        }
    }

    pub fn new_thread(&mut self, cpu: u32, mask: &Cpus) -> Thread {
        self.last_id += 1;
        Thread {
            id: self.last_id,
            cpu,
            mask: mask.clone(),
            rightful: mask.clone(),
            saved: None,
            is_runnable: true,
            is_real_time: false,
            born: self.looks,
        }
    }

    fn core_of(&self, cpu: u32) -> u32 {
        cpu / self.threads_per_core
    }

    fn busy_cores(&self) -> BTreeSet<u32> {
        let threads = self.programs.iter().flat_map(|it| &it.threads);
        let running = threads.filter(|it| it.is_runnable).map(|it| &it.cpu);
        running
            .chain(&self.taken)
            .map(|&cpu| self.core_of(cpu))
            .collect()
    }

    /// One round of the watcher: it steers, and then mends what a race has left.
    pub fn look(&mut self, race: Race) {
        self.looks += 1;
        let (busy, size) = (self.busy_cores(), self.threads_per_core);
        let cores = self
            .step
            .iter()
            .map(|&cpu| self.core_of(cpu))
            .collect::<BTreeSet<_>>();
        let idle = cores
            .difference(&busy)
            .map(|core| (core * size..(core + 1) * size).collect());
        let seen = Vec::from_iter(self.programs.iter().map(sample));
        let now = LOOK * self.looks as u32;
        let decided = self
            .steerer
            .decide(&Vec::from_iter(&seen), Some(&Vec::from_iter(idle)), now);
        // A main thread may also take the core of a far main thread.
        let far = self
            .programs
            .iter()
            .filter(|it| !it.near.contains(&it.threads[0].cpu));
        let exchangeable = BTreeSet::from_iter(far.map(|it| self.core_of(it.threads[0].cpu)));
        let mut given = BTreeSet::new();
        for wanted in &decided.moves {
            let cores = BTreeSet::from_iter(wanted.brief.cpus.iter().map(|cpu| self.core_of(cpu)));
            let is_exchange = wanted.thread == wanted.pid && cores.is_subset(&exchangeable);
            assert!(
                is_exchange || cores.is_disjoint(&busy),
                "a busy core: {wanted:?}"
            );
            assert!(cores.is_disjoint(&given), "one core twice: {wanted:?}");
            given.extend(cores);
            self.make(wanted, race);
        }
        self.mend();
    }

    fn make(&mut self, wanted: &Move, race: Race) {
        let brief: Cpus = wanted.brief.cpus.iter().collect();
        let mut born = self.new_thread(*brief.first().unwrap(), &brief);
        let program = self
            .programs
            .iter_mut()
            .find(|it| it.threads[0].id == wanted.pid)
            .unwrap();
        assert!(
            program.busy_cpus < 5.0 && !program.has_far_memory,
            "{program:?}"
        );
        let thread = program
            .threads
            .iter_mut()
            .find(|it| it.id == wanted.thread)
            .unwrap();
        assert!(thread.is_runnable && !thread.is_real_time, "{thread:?}");
        assert!(
            brief.is_subset(&program.near) && brief.is_subset(&thread.mask),
            "{wanted:?}"
        );
        let is_better =
            brief.is_subset(&program.preferred) && !program.preferred.contains(&thread.cpu);
        assert!(
            is_better || !program.near.contains(&thread.cpu),
            "no gain: {wanted:?}"
        );

        thread.cpu = born.cpu;
        thread.mask = wanted.real.iter().collect();
        (born.rightful, born.is_runnable) = (thread.rightful.clone(), false);
        match race {
            Race::Nothing => {}
            Race::StartsThread => program.threads.push(born),
            Race::SavesMask => thread.saved = Some(brief),
        }
        let used = MaskUse {
            task: 0,
            pid: wanted.pid,
            thread: wanted.thread,
            real: wanted.real.clone(),
            since: self.looks,
        };
        self.used.add(&wanted.brief, used);
        self.moves += 1;
    }

    fn mend(&mut self) {
        for program in &mut self.programs {
            for position in 0..program.threads.len() {
                let (threads, thread) = (&program.threads, &program.threads[position]);
                let suspect = Suspect {
                    task: 0,
                    thread: thread.id,
                    started: thread.born,
                    descends_from: &|pid| pid == threads[0].id,
                };
                let mask_of = |id| {
                    threads
                        .iter()
                        .find(|it| it.id == id)
                        .map(|it| theirs(&it.mask))
                };
                if let Some(real) = self
                    .used
                    .real_mask(&suspect, &theirs(&thread.mask), mask_of)
                {
                    program.threads[position].mask = real.iter().collect();
                }
            }
        }
    }
}

fn sample(program: &Program) -> GpuProcess {
    let thread = |it: &Thread| DrivingThread {
        id: it.id,
        state: Stat {
            is_runnable: it.is_runnable,
            is_real_time: it.is_real_time,
            cpu: it.cpu,
            ..Stat::default()
        },
        mask: theirs(&it.mask),
        ran: 5,
    };
    GpuProcess {
        pid: program.threads[0].id,
        near: NearCpus {
            all: theirs(&program.near),
            preferred: theirs(&program.preferred),
        },
        busy_cpus: Some(program.busy_cpus),
        has_far_memory: program.has_far_memory,
        threads: program.threads.iter().take(4).map(thread).collect(),
    }
}

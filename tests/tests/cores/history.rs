//! A job's steps, which start, race, lose their records and die in a random order.

use gpu_affinity_core::config::{Mode, Settings};
use gpu_affinity_core::cores::{
    self, CoreAssignment, CoreMap, CoreRecord, GpuStep, NewStep, Sibling,
};
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::numbering::deal;
use gpu_affinity_core::plan::{CpuRequest, Pool, Request, Task};
use gpu_affinity_core::sys::CpuSet;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::machine::{Cores, Machine};
use crate::rules;
use crate::slurm::{Allocator, Ask};

#[derive(Debug, Clone)]
pub struct Srun {
    pub ask: Ask,
    pub mode: Mode,
    /// Whether srun tells the node of `--overlap`. One without the plugin does not.
    pub announces: bool,
    /// Whether the machine can be read.
    pub has_node: bool,
}

#[derive(Debug, Clone)]
enum Event {
    /// Slurm starts a step, with the free GPUs that these bits pick.
    Start(Srun, u8),
    /// A starting step settles, under the lock.
    Settle(usize),
    /// A starting step that could not have the lock does the next part of settling.
    Race(usize),
    /// A step's tasks die.
    Die(usize),
    /// Slurm learns that a step has ended.
    Release(usize),
    /// A running step's record becomes unreadable.
    Damage(usize),
}

#[derive(Debug, Clone)]
struct History {
    machine: Machine,
    job_bits: u64,
    rounds_each_task: bool,
    /// Whether records are damaged. Nothing then says which CPUs Slurm gave the step,
    /// so these histories have no `--overlap` that the plugin does not know of.
    has_damage: bool,
    events: Vec<Event>,
}

#[derive(Debug, Clone)]
enum Phase {
    Starting,
    Decided(Vec<Sibling>, CoreAssignment),
    Recorded(Vec<Sibling>, CoreAssignment),
    Running(CpuSet),
    Dead,
}

#[derive(Debug, Clone)]
pub struct Step {
    pub srun: Srun,
    pub given: Cores,
    phase: Phase,
    record: Option<String>,
}

impl Step {
    /// Its cpuset, once its tasks run.
    pub fn running_on(&self) -> Option<&CpuSet> {
        match &self.phase {
            Phase::Running(cpus) => Some(cpus),
            _ => None,
        }
    }

    /// Where its record says that it runs, if that can be read.
    pub fn recorded_on(&self) -> Option<CpuSet> {
        Some(self.record.as_ref()?.parse::<CoreRecord>().ok()?.held())
    }

    /// Whether it has written a record that it may yet change.
    fn is_racing(&self) -> bool {
        self.record.is_some() && !matches!(self.phase, Phase::Running(_) | Phase::Dead)
    }

    pub fn known_to_overlap(&self) -> bool {
        self.srun.ask.overlap && self.srun.announces
    }

    pub fn is_damaged(&self) -> bool {
        self.record.as_deref() == Some(DAMAGED)
    }
}

const DAMAGED: &str = "2 from a later release";

pub struct Job {
    pub slurm: Allocator,
    pub steps: Vec<Step>,
    node: Node,
    /// Whether a step could read neither the machine nor some record. Nothing then says which CPUs
    /// are one core, and steps are only promised CPUs of their own.
    pub has_guessed: bool,
}

/// How often the histories reached what the rules are about.
#[derive(Debug, Default)]
struct Seen {
    assignment: u64,
    traded: u64,
    displaced: u64,
    retried: u64,
}

impl Job {
    fn cpus(&self) -> CpuSet {
        self.slurm.machine.cpus(&self.slurm.job)
    }

    fn start(&mut self, mut srun: Srun, gpu_bits: u8) {
        let is_free = |gpu: &usize| {
            let holds = |step: &Step| !step.srun.ask.overlap && step.srun.ask.gpus.contains(gpu);
            srun.ask.overlap || !self.steps.iter().any(holds)
        };
        let gpus = (0..self.slurm.machine.gpus.len()).filter(is_free);
        srun.ask.gpus = gpus.filter(|gpu| gpu_bits >> gpu & 1 == 1).collect();
        if let Some(given) = self.slurm.allocate(&srun.ask) {
            self.steps.push(Step {
                srun,
                given,
                phase: Phase::Starting,
                record: None,
            });
        }
    }

    /// What the plugin reads from the other steps' cgroups.
    fn siblings(&self, own: usize) -> Vec<Sibling> {
        let others = self
            .steps
            .iter()
            .enumerate()
            .filter(|(index, _)| *index != own);
        let live = others.filter(|(_, step)| !matches!(step.phase, Phase::Dead));
        let sibling = |(_, step): (usize, &Step)| {
            let cpuset = || step.running_on().unwrap().clone();
            Some(Sibling::read(Some(step.record.as_ref()?), false, cpuset).0)
        };
        live.filter_map(sibling).collect()
    }

    fn new_step(&self, step: &Step) -> NewStep {
        let (Srun { ask, mode, .. }, machine) = (&step.srun, &self.slurm.machine);
        let cpus: Vec<u32> = step
            .given
            .iter()
            .flat_map(|core| Vec::from_iter(machine.cpus([core]).iter()))
            .collect();
        let masks = cpus
            .chunks((cpus.len() / ask.tasks as usize).max(1))
            .cycle();
        let gpus: Vec<GpuIndex> = ask.gpus.iter().copied().map(GpuIndex).collect();
        let task = |(gpus, mask): (_, &[u32])| Task {
            gpus,
            cpus: mask.iter().copied().collect(),
        };
        let placed = GpuStep {
            request: Request {
                tasks: deal(&gpus, ask.tasks as usize)
                    .into_iter()
                    .zip(masks)
                    .map(task)
                    .collect(),
                pool: Pool::Step(machine.cpus(&step.given)),
                need: CpuRequest::PerTask(ask.cpus_per_task as usize),
                ..Request::default()
            },
            settings: Settings {
                mode: *mode,
                ..Settings::default()
            },
            keep_local: false,
        };
        NewStep {
            job: self.cpus(),
            job_gpus: None,
            cpuset: machine.cpus(&step.given),
            overlaps: step.known_to_overlap(),
            stays: *mode < Mode::Auto,
            has_gpus: !gpus.is_empty(),
            placed: (!gpus.is_empty() && *mode != Mode::Off && step.srun.has_node)
                .then_some(placed),
        }
    }

    /// Reads and decides, or writes the record, or checks it against those written meanwhile.
    fn advance(&mut self, index: usize, seen: &mut Seen) {
        let (now, step) = (self.siblings(index), &self.steps[index]);
        let phase = match step.phase.clone() {
            Phase::Starting => {
                let node = Some(&self.node).filter(|_| step.srun.has_node);
                let assignment = cores::assign_cores(node, &now, &self.new_step(step));
                let is_unreadable = |sibling| matches!(sibling, &Sibling::Unreadable(_));
                self.has_guessed |= node.is_none() && now.iter().any(is_unreadable);
                Phase::Decided(now, assignment)
            }
            Phase::Decided(before, assignment) => {
                let (step, record) = (&mut self.steps[index], &assignment.record);
                step.record = Some(record.to_string());
                Phase::Recorded(before, assignment)
            }
            Phase::Recorded(before, assignment) => {
                // The plugin gives up once nothing changes any more.
                let is_racing = |(other, step): (usize, &Step)| other != index && step.is_racing();
                let may_change = before != now || self.steps.iter().enumerate().any(is_racing);
                if may_change && CoreMap::new(&self.cpus(), &now).clashes_with(&assignment.record) {
                    seen.retried += 1;
                    self.steps[index].record = None;
                    Phase::Starting
                } else {
                    seen.assignment += 1;
                    seen.traded += u64::from(assignment.traded);
                    seen.displaced +=
                        u64::from(!assignment.traded && !assignment.record.moves.is_empty());
                    Phase::Running(assignment.record.held())
                }
            }
            other => other,
        };
        self.steps[index].phase = phase;
    }

    /// One of the steps in such a phase.
    fn choose(&self, choice: usize, is: impl Fn(&Phase) -> bool) -> Option<usize> {
        let steps: Vec<usize> = (0..self.steps.len())
            .filter(|&index| is(&self.steps[index].phase))
            .collect();
        steps.get(choice.checked_rem(steps.len())?).copied()
    }

    fn play(&mut self, event: &Event, has_damage: bool, seen: &mut Seen) -> Option<()> {
        let is_settling = |phase: &Phase| !matches!(phase, Phase::Running(_) | Phase::Dead);
        match *event {
            Event::Start(ref srun, gpu_bits) => {
                let announces = srun.announces || has_damage;
                self.start(
                    Srun {
                        announces,
                        ..srun.clone()
                    },
                    gpu_bits,
                );
            }
            Event::Settle(choice) => {
                let index = self.choose(choice, |phase| matches!(phase, Phase::Starting))?;
                let is_calm = !self.steps.iter().any(Step::is_racing);
                (0..3).for_each(|_| self.advance(index, seen));
                if is_calm && !self.has_guessed {
                    rules::hold_for_the_new_step(self, index);
                }
            }
            Event::Race(choice) => self.advance(self.choose(choice, is_settling)?, seen),
            Event::Die(choice) => {
                let index = self.choose(choice, |_| true)?;
                self.steps[index].phase = Phase::Dead;
            }
            Event::Release(choice) => {
                let index = self.choose(choice, |phase| matches!(phase, Phase::Dead))?;
                let step = self.steps.remove(index);
                self.slurm.release(&step.srun.ask, &step.given);
            }
            Event::Damage(choice) => {
                let index = self.choose(choice, |phase| matches!(phase, Phase::Running(_)))?;
                let step = &mut self.steps[index];
                if has_damage && !step.srun.ask.overlap {
                    step.record = Some(DAMAGED.into());
                }
            }
        }
        Some(())
    }
}

fn machines() -> impl Strategy<Value = Machine> {
    let shape = (
        1..=2u32,
        1..=4u32,
        1..=6u32,
        1..=2u32,
        any::<bool>(),
        vec(0..8u32, 1..=8),
    );
    shape.prop_map(
        |(sockets, numa_per_socket, cores_per_numa, threads, adjacent, gpus)| Machine {
            sockets,
            numa_per_socket,
            cores_per_numa,
            threads,
            adjacent,
            gpus: gpus
                .iter()
                .map(|numa| numa % (sockets * numa_per_socket))
                .collect(),
        },
    )
}

fn events() -> impl Strategy<Value = Event> {
    let chance = proptest::bool::weighted;
    let modes = prop_oneof![5 => Just(Mode::Auto), 2 => Just(Mode::Strict), 2 => Just(Mode::Off), 1 => Just(Mode::Report)];
    let shape = (
        prop_oneof![Just(1u32), 1..=4u32],
        1..=4u32,
        chance(0.04),
        chance(0.25),
        chance(0.2),
    );
    let gpus = prop_oneof![Just(0u8), (0..8u8).prop_map(|gpu| 1 << gpu), any::<u8>()];
    let start = (shape, modes, chance(0.7), chance(0.95), gpus).prop_map(
        |(shape, mode, announces, has_node, gpus)| {
            let (tasks, cpus_per_task, whole, overlap, block) = shape;
            let ask = Ask {
                tasks,
                cpus_per_task,
                gpus: Vec::new(),
                whole,
                overlap,
                block,
            };
            Event::Start(
                Srun {
                    ask,
                    mode,
                    announces,
                    has_node,
                },
                gpus,
            )
        },
    );
    let step = || 0..16usize;
    prop_oneof![
        8 => start,
        6 => step().prop_map(Event::Settle),
        6 => step().prop_map(Event::Race),
        3 => step().prop_map(Event::Die),
        3 => step().prop_map(Event::Release),
        1 => step().prop_map(Event::Damage),
    ]
}

#[test]
fn the_six_rules_hold_after_every_event() {
    let cases = std::env::var("PROPTEST_CASES").map_or(1000, |cases| cases.parse().unwrap());
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 5000,
        ..Config::default()
    });
    let jobs =
        prop_oneof![2 => Just(u64::MAX), 1 => any::<(u64, u64)>().prop_map(|(a, b)| a | b | 1)];
    let histories = (machines(), jobs, any::<[bool; 2]>(), vec(events(), 1..80)).prop_map(
        |(machine, job_bits, [rounds_each_task, has_damage], events)| History {
            machine,
            job_bits,
            rounds_each_task,
            has_damage,
            events,
        },
    );
    let seen = std::cell::RefCell::new(Seen::default());
    let result = runner.run(&histories, |history| {
        let in_job = |core: &u32| history.job_bits >> core & 1 == 1;
        let mut job = Job {
            node: history.machine.node(),
            slurm: Allocator {
                job: history.machine.cores().into_iter().filter(in_job).collect(),
                machine: history.machine,
                rounds_each_task: history.rounds_each_task,
                used: Cores::new(),
            },
            steps: Vec::new(),
            has_guessed: false,
        };
        for event in &history.events {
            job.play(event, history.has_damage, &mut seen.borrow_mut());
            rules::hold_for_the_running_steps(&job);
        }
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("{error:?}"));
    let seen = seen.into_inner();
    eprintln!("{cases} histories: {seen:?}");
    assert!(
        cases < 1000 || seen.traded.min(seen.displaced).min(seen.retried) > 0,
        "{seen:?}"
    );
}

//! Seeded histories of random nodes, programs and kernels.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::world::{Cpus, Program, Race, World};

const HISTORIES: u64 = 10_000;

struct Dice(TestRng);

impl Dice {
    fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(
            RngAlgorithm::ChaCha,
            &seed.to_le_bytes().repeat(4),
        ))
    }

    fn below(&mut self, count: u32) -> u32 {
        self.0.next_u32() % count
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.below(count) == 0
    }

    fn pick(&mut self, cpus: &Cpus) -> u32 {
        *cpus
            .iter()
            .nth(self.below(cpus.len() as u32) as usize)
            .unwrap()
    }
}

/// A step that has some of the cores of two to four NUMA nodes, and up to three programs.
fn world(dice: &mut Dice) -> World {
    let (threads_per_core, numa_nodes) = (1 + dice.below(2), 2 + dice.below(3));
    let numa_size = threads_per_core * (1 + dice.below(5));
    let cores =
        (0..numa_nodes * numa_size / threads_per_core).filter(|&core| core == 0 || !dice.one_in(5));
    let step: Cpus = cores
        .flat_map(|core| core * threads_per_core..(core + 1) * threads_per_core)
        .collect();
    let mut world = World::new(threads_per_core, step.clone());
    for _ in 0..=dice.below(3) {
        let first = numa_size * dice.below(numa_nodes);
        let mask = if dice.one_in(3) {
            step.iter()
                .copied()
                .filter(|&cpu| cpu == 0 || dice.one_in(2))
                .collect()
        } else {
            step.clone()
        };
        let mut program = Program {
            near: (first..first + numa_size).collect(),
            busy_cpus: if dice.one_in(10) { 8.0 } else { 1.0 },
            has_far_memory: dice.one_in(10),
            ..Program::default()
        };
        if dice.one_in(4) {
            program.preferred = (first..first + threads_per_core).collect();
        }
        for _ in 0..=dice.below(3) {
            let mut thread = world.new_thread(dice.pick(&mask), &mask);
            thread.is_real_time = dice.one_in(20);
            program.threads.push(thread);
        }
        world.programs.push(program);
    }
    world
}

/// Threads sleep and wake, the kernel moves them, and saved masks are set again.
fn let_time_pass(world: &mut World, dice: &mut Dice) {
    if dice.one_in(10) {
        world.taken = world
            .step
            .iter()
            .copied()
            .filter(|_| dice.one_in(4))
            .collect();
    }
    for thread in world.programs.iter_mut().flat_map(|it| &mut it.threads) {
        thread.is_runnable = dice.one_in(2);
        if dice.one_in(4)
            && let Some(saved) = thread.saved.take()
        {
            thread.mask = saved;
        }
        if dice.one_in(6) || !thread.mask.contains(&thread.cpu) {
            thread.cpu = dice.pick(&thread.mask);
        }
    }
}

#[test]
fn no_mask_ends_smaller_and_none_leaves_the_step() {
    let (mut moves, mut born) = (0, 0);
    for seed in 0..HISTORIES {
        let dice = &mut Dice::new(seed);
        let mut world = world(dice);
        for _ in 0..30 {
            let_time_pass(&mut world, dice);
            world
                .look([Race::Nothing, Race::StartsThread, Race::SavesMask][dice.below(3) as usize]);
            for thread in world.programs.iter().flat_map(|it| &it.threads) {
                assert!(
                    thread.mask.is_subset(&world.step),
                    "seed {seed}: {thread:?}"
                );
            }
        }
        for thread in world.programs.iter_mut().flat_map(|it| &mut it.threads) {
            thread.is_runnable = false;
            thread.mask = thread.saved.take().unwrap_or(thread.mask.clone());
        }
        world.look(Race::Nothing);
        for thread in world.programs.iter().flat_map(|it| &it.threads) {
            assert_eq!(thread.mask, thread.rightful, "seed {seed}: {thread:?}");
            born += u32::from(thread.born > 0);
        }
        moves += world.moves;
    }
    println!("{moves} moves, in which {born} threads were born");
    assert!(moves > 30_000 && born > 10_000);
}

#[test]
fn moves_against_a_kernel_that_always_undoes_them_grow_with_the_logarithm_of_the_time() {
    let mut most = 0;
    for seed in 0..HISTORIES {
        let dice = &mut Dice::new(seed);
        let mut world = world(dice);
        let start = world.programs.clone();
        // Each thread may be moved towards its near CPUs, and towards the preferred ones.
        let goals = 2 * start.iter().map(|it| it.threads.len() as u32).sum::<u32>();
        // The looks grow rarer, so that a history covers a day.
        while world.looks < 1 << 20 {
            world.programs = start.clone();
            world.look(Race::Nothing);
            // Waits that grow by an eighth allow six more moves each time that the time doubles.
            assert!(
                world.moves <= goals * (5 + 6 * world.looks.ilog2()),
                "seed {seed}: {} moves",
                world.moves
            );
            world.looks += world.looks * u64::from(dice.below(100)) / 100;
        }
        most = most.max(world.moves);
    }
    assert!(most > 30, "{most}");
}

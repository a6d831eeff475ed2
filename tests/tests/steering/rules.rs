//! Single rules, on a node of two NUMA nodes with four cores of two hardware threads each.

use std::time::Duration;

use gpu_affinity_core::node::Node;
use gpu_affinity_core::sys::{CpuSet, Directory};
use gpu_affinity_core::worker::lift::{CpuDemand, Share};
use gpu_affinity_core::worker::steer::Steerer;
use gpu_affinity_testkit::machines;

use crate::world::{Program, Race, World};

/// Programs whose GPUs are next to CPUs 8-15, with one thread each, on CPUs 0, 2 and so on.
fn world(programs: u32) -> World {
    let mut world = World::new(2, (0..16).collect());
    for number in 0..programs {
        let threads = vec![world.new_thread(2 * number, &(0..16).collect())];
        world.programs.push(Program {
            near: (8..16).collect(),
            busy_cpus: 1.0,
            threads,
            ..Program::default()
        });
    }
    world
}

fn cpus(world: &World) -> Vec<u32> {
    world
        .programs
        .iter()
        .flat_map(|it| &it.threads)
        .map(|it| it.cpu)
        .collect()
}

/// Gives the share of these looks at which the thread was near. The kernel takes it away at every
/// `period`th.
fn near_share(world: &mut World, looks: u32, period: u32) -> f64 {
    let mut near = 0;
    for look in 0..looks {
        if look % period == 0 {
            world.programs[0].threads[0].cpu = 0;
        }
        near += u32::from(cpus(world)[0] >= 8);
        world.look(Race::Nothing);
    }
    f64::from(near) / f64::from(looks)
}

#[test]
fn a_core_with_one_busy_hardware_thread_is_not_idle_and_main_threads_come_first() {
    let mut world = world(2);
    let helper = world.new_thread(4, &(0..16).collect());
    world.programs[0].threads.push(helper);
    world.taken = [8, 11].into();
    world.look(Race::Nothing);
    assert_eq!(cpus(&world), [13, 4, 15]);
}

#[test]
fn preferred_cores_count_as_near_while_one_is_idle() {
    let mut world = world(2);
    world
        .programs
        .iter_mut()
        .for_each(|it| it.preferred = [12, 13].into());
    world.look(Race::Nothing);
    let [first, second] = cpus(&world)[..] else {
        unreachable!()
    };
    assert!(
        first == 13 && second >= 8 && second / 2 != 6,
        "{first} {second}"
    );
    world.programs.remove(0);
    world.look(Race::Nothing);
    assert_eq!(cpus(&world), [13]);
}

#[test]
fn a_thread_that_stays_for_two_seconds_is_moved_back_at_once_for_an_hour() {
    assert!(near_share(&mut world(1), 36_000, 20) > 0.94);
}

#[test]
fn undone_moves_are_few_at_every_look_of_an_hour_and_are_forgotten_after_a_quiet_minute() {
    let mut world = world(1);
    near_share(&mut world, 36_000, 1);
    assert!((60..=80).contains(&world.moves), "{}", world.moves);
    world.programs[0].threads[0].cpu = 8;
    (0..600).for_each(|_| world.look(Race::Nothing));
    assert!(near_share(&mut world, 200, 20) > 0.94);
}

/// While PyTorch imports its modules, the kernel can keep taking it back to where it started.
#[test]
fn a_minute_of_undone_moves_costs_at_most_ten_seconds_of_what_follows() {
    for looks in 550..650 {
        let mut world = world(1);
        near_share(&mut world, looks, 1);
        assert!(near_share(&mut world, 600, 600) > 5.0 / 6.0, "{looks}");
    }
}

/// The kernel takes the thread away at every look for two minutes, and then at every third.
#[test]
fn short_stays_end_the_waits_that_a_restless_start_has_earned() {
    let mut world = world(1);
    near_share(&mut world, 1200, 1);
    near_share(&mut world, 900, 3);
    assert!(near_share(&mut world, 300, 3) > 0.6);
}

#[test]
fn a_helper_thread_takes_no_core_that_a_main_thread_needs() {
    let mut world = world(1);
    world.taken = [8, 10, 12].into();
    // The main thread has to wait, since the kernel has undone its moves.
    near_share(&mut world, 600, 1);
    let helper = world.new_thread(4, &(0..16).collect());
    world.programs[0].threads.push(helper);
    world.programs[0].threads[0].cpu = 0;
    (0..100).for_each(|_| world.look(Race::Nothing));
    assert_eq!(cpus(&world), [15, 4]);
    // Its core looks idle while it waits for its GPU.
    world.programs[0].threads[0].is_runnable = false;
    world.look(Race::Nothing);
    assert_eq!(cpus(&world), [15, 4]);
}

/// Two programs, each on the one core that is next to the other's GPU.
fn crossed() -> World {
    let mut world = world(2);
    world.programs[0].near = [2, 3].into();
    world.programs[1].near = [0, 1].into();
    world
}

#[test]
fn main_threads_on_each_others_cores_change_places() {
    let mut world = crossed();
    world.look(Race::Nothing);
    assert_eq!(cpus(&world), [3, 1]);
}

#[test]
fn no_thread_changes_places_with_one_that_cannot_leave_or_is_on_an_isolated_cpu() {
    let mut bound = crossed();
    bound.programs[1].threads[0].mask = [2, 3].into();
    let mut isolated = crossed();
    isolated.steerer = Steerer::new(vec![CpuSet::from_iter([0, 1]), CpuSet::default()]);
    for mut world in [bound, isolated] {
        world.look(Race::Nothing);
        assert_eq!(cpus(&world), [0, 2]);
    }
}

#[test]
fn a_share_is_lifted_after_a_second_of_too_few_cores_beside_an_idle_one() {
    let tree = machines::lab_dense_nvidia().tree();
    let node = Node::discover(&Directory(tree.path().into())).unwrap();
    // The share is four CPUs on two cores. Gives the number of the sample after which it is lifted.
    let lifted_after = |demands: &[f64], idle_core: &str| {
        let mut share = Share::new(&node, &(8..12).collect(), &(0..16).collect());
        let (idle, sample): (CpuSet, _) = (idle_core.parse().unwrap(), Duration::from_millis(400));
        (1..).zip(demands).find_map(|(number, &cpus)| {
            let demand = CpuDemand {
                cpus,
                since: sample * (number - 1),
            };
            share
                .is_too_small(demand, std::slice::from_ref(&idle), sample * number)
                .then_some(number)
        })
    };
    assert_eq!(lifted_after(&[3.0; 9], "0-1"), Some(3));
    assert_eq!(
        lifted_after(&[9.0, 9.0, 1.0, 9.0, 9.0, 9.0], "0-1"),
        Some(6)
    );
    assert_eq!(lifted_after(&[2.1; 9], "0-1"), None);
    assert_eq!(lifted_after(&[9.0; 9], "10-11"), None);
}

//! A plan that reads only the cores it depends on is the plan of the whole machine.

use std::cell::Cell;
use std::io;

use gpu_affinity_core::config::{Arguments, Settings};
use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::node::{Directory, Files, GpuIndex, Grain, Node, Outline};
use gpu_affinity_core::plan::{self, Need, Offer, Pool, Request, Task};
use gpu_affinity_testkit::{Cpus, Machine, machines, nvidia};

/// Counts the thread lists that are read.
struct Counting(Directory, Cell<usize>);

impl Files for Counting {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        let is_threads = path.ends_with("thread_siblings_list");
        self.1.set(self.1.get() + usize::from(is_threads));
        self.0.read(path, limit)
    }
    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        self.0.list(path)
    }
    fn link(&self, path: &str) -> io::Result<String> {
        self.0.link(path)
    }
}

fn request(pool: &CpuSet, gpus: &[GpuIndex], tasks: usize, each: Option<usize>) -> Request {
    let task = |gpus| Task {
        gpus,
        cpus: pool.clone(),
    };
    // As `plan` has it: without `-c`, a step that holds its whole job.
    let offer = Offer {
        step: pool.clone(),
        job: pool.clone(),
        job_is_fixed: true,
        keep_local: false,
    };
    Request {
        tasks: plan::deal(gpus, tasks).into_iter().map(task).collect(),
        need: each.map_or(Need::Unstated, Need::PerTask),
        pool: each.map_or(Pool::Step(pool.clone()), |_| Pool::Job(pool.clone())),
        offer: each.is_none().then_some(offer),
        ..Request::default()
    }
}

/// Compares the two plans, and returns how many thread lists the outline's took.
#[track_caller]
fn compare(files: &Counting, whole: &Node, request: &Request, spec: &str) -> usize {
    let settings = Settings::resolve(&Arguments::default(), None, Some(&spec.parse().unwrap()));
    files.1.set(0);
    let mut outline = Outline::read(files, Grain::NumaNode).unwrap();
    plan::read_cores_for(&mut outline, files, request, &settings).unwrap();
    assert_eq!(
        plan::choose(&outline.node, request, &settings),
        plan::choose(whole, request, &settings),
        "{spec} {request:?} {whole:?}"
    );
    files.1.get()
}

#[test]
fn a_dgx_a100_is_read_only_where_a_slice_is_divided() {
    let tree = machines::dgx_a100().tree();
    let files = Counting(Directory(tree.path().into()), Cell::new(0));
    let whole = Node::discover(&files).unwrap();
    assert_eq!(files.1.get(), 128);
    let gpus: Vec<_> = whole.gpu_indices().collect();
    let lists = |gpus: &[GpuIndex], each, spec| {
        let request = request(&whole.cpus(), gpus, gpus.len(), each);
        compare(&files, &whole, &request, spec)
    };
    assert_eq!(lists(&gpus, None, "strict"), 0);
    assert_eq!(lists(&gpus, None, "auto"), 0);
    assert_eq!(lists(&gpus[..2], Some(4), "strict"), 16);
    assert_eq!(lists(&gpus, Some(4), "strict"), 64);
}

/// Numbers below a limit, the same on every run.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }
}

/// Its CPUs may be numbered in any order and some may be offline, so that cores differ in size.
fn odd_machine(dice: &mut Dice) -> Machine {
    let mut machine = Machine::new(Cpus {
        sockets: 1 + dice.below(2) as u32,
        numa_per_socket: 1 + dice.below(2) as u32,
        cores_per_numa: [2, 4, 6][dice.below(3)],
        cores_per_l3: [None, Some(1), Some(2), Some(4)][dice.below(4)],
        adjacent_threads: dice.below(2) == 0,
        ..Cpus::default()
    });
    let count = machine.cpus.len();
    for _ in 0..dice.below(2) * count {
        machine.cpus.swap(dice.below(count), dice.below(count));
    }
    (0..)
        .zip(&mut machine.cpus)
        .for_each(|(id, cpu)| cpu.id = id);
    for gpu in 0..1 + dice.below(6) as u32 {
        let numa = dice.below(machine.numa.len()) as u32;
        machine = machine.host_bridge(&format!("0000:{}0", gpu + 1), Some(numa), [nvidia(gpu)]);
    }
    let offline: Vec<u32> = (0..dice.below(3))
        .map(|_| dice.below(count) as u32)
        .collect();
    machine.offline(offline)
}

#[test]
fn on_odd_machines() {
    let dice = &mut Dice(1);
    let (mut spared, mut cases) = (0, 0);
    for _ in 0..40 {
        let tree = odd_machine(dice).tree();
        let files = Counting(Directory(tree.path().into()), Cell::new(0));
        let whole = Node::discover(&files).unwrap();
        for _ in 0..50 {
            let holes = dice.below(2);
            let cpus = whole.cpus();
            let pool: CpuSet = cpus.iter().filter(|_| dice.below(4) >= holes).collect();
            let mut gpus: Vec<_> = whole.gpu_indices().collect();
            gpus.drain(..dice.below(2) * dice.below(gpus.len()));
            let tasks = [gpus.len(), 1 + dice.below(8)][dice.below(2)];
            let each = [None, Some(1 + dice.below(8))][dice.below(2)];
            let mode = ["strict", "near", "auto", "off"][dice.below(4)];
            let spec = format!("{mode},within={}", ["numa", "socket"][dice.below(2)]);
            let lists = compare(&files, &whole, &request(&pool, &gpus, tasks, each), &spec);
            spared += usize::from(lists < whole.cores.len());
            cases += 1;
        }
    }
    assert!(spared > cases / 10, "{spared} of {cases}");
}

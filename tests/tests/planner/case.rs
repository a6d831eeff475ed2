//! A random machine with a step on it. Locality is judged from these numbers, not by the product.

use std::collections::BTreeSet;

use gpu_affinity_core::config::{Mode, NicSettings, Settings, Within};
use gpu_affinity_core::network::{Network, UcxSetup};
use gpu_affinity_core::node::{
    Core, Driver, Gpu, GpuIndex, Node, NumaId, NumaNode, Pci, PciAddress,
};
use gpu_affinity_core::numbering::deal;
use gpu_affinity_core::place::{PlacementContext, place};
use gpu_affinity_core::plan::{CpuRequest, Plan, Pool, Refusal, Request, Task};
use gpu_affinity_core::sys::CpuSet;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

#[derive(Debug, Clone)]
pub struct Case {
    pub sockets: u32,
    pub numa_per_socket: u32,
    pub cores_per_numa: u32,
    pub threads: u32,
    pub cores_per_l3: u32,
    /// Each GPU's NUMA node, before reduction to those that exist.
    pub gpu_homes: Vec<u32>,
    /// Bits that pick the step's GPUs, its cores, and threads that it lacks.
    pub gpu_bits: u64,
    pub core_bits: u64,
    pub missing_thread_bits: u64,
    pub tasks: usize,
    /// Bits that pick each task's GPUs, if Slurm bound them.
    pub bound: Option<Vec<u64>>,
    pub need: Option<usize>,
    pub within: Within,
}

/// Machines up to `size` in each dimension.
pub fn cases(size: u32) -> impl Strategy<Value = Case> {
    let machine = (
        1..=2u32,
        1..=size.min(4),
        1..=2 * size,
        prop_oneof![Just(1u32), Just(2), Just(4)],
        1..=4u32,
    );
    let dense = || {
        prop_oneof![
            Just(u64::MAX),
            any::<u64>(),
            any::<(u64, u64)>().prop_map(|(a, b)| a | b)
        ]
    };
    let step = (
        vec(0..8u32, 1..=4 * size as usize),
        dense(),
        dense(),
        prop_oneof![3 => Just(0), 1 => any::<u64>()],
    );
    let flags = (
        2..=3 * size as usize,
        option::weighted(
            0.4,
            vec(
                any::<(u64, u64)>().prop_map(|(a, b)| a & b),
                3 * size as usize,
            ),
        ),
        option::of(1..=3 * size as usize),
        prop_oneof![3 => Just(Within::Numa), 1 => Just(Within::Socket)],
    );
    (machine, step, flags).prop_map(|(machine, step, flags)| {
        let (sockets, numa_per_socket, cores_per_numa, threads, cores_per_l3) = machine;
        let (gpu_homes, gpu_bits, core_bits, missing_thread_bits) = step;
        let (tasks, bound, need, within) = flags;
        Case {
            sockets,
            numa_per_socket,
            cores_per_numa,
            threads,
            cores_per_l3,
            gpu_homes,
            gpu_bits,
            core_bits,
            missing_thread_bits,
            tasks,
            bound,
            need,
            within,
        }
    })
}

/// The items whose bit is set, or the first if none is.
pub fn pick<T: Clone>(items: &[T], bits: u64) -> Vec<T> {
    let picked: Vec<T> = (0..items.len())
        .filter(|index| bits >> (index % 64) & 1 == 1)
        .map(|index| items[index].clone())
        .collect();
    if picked.is_empty() {
        items[..1].to_vec()
    } else {
        picked
    }
}

impl Case {
    pub fn numa_count(&self) -> u32 {
        self.sockets * self.numa_per_socket
    }

    pub fn core_count(&self) -> u32 {
        self.numa_count() * self.cores_per_numa
    }

    pub fn core_of(&self, cpu: u32) -> u32 {
        cpu % self.core_count()
    }

    pub fn numa_of(&self, cpu: u32) -> u32 {
        self.core_of(cpu) / self.cores_per_numa
    }

    pub fn threads_of(&self, cores: &[u32]) -> CpuSet {
        cores
            .iter()
            .flat_map(|core| (0..self.threads).map(move |thread| core + thread * self.core_count()))
            .collect()
    }

    /// The NUMA nodes that count as local to these GPUs.
    pub fn local_nodes(&self, gpus: &[GpuIndex], within: Within) -> BTreeSet<u32> {
        let domain = |numa: u32| {
            if within == Within::Numa {
                numa
            } else {
                numa / self.numa_per_socket
            }
        };
        let is_local = |&numa: &u32| {
            gpus.iter()
                .any(|gpu| domain(self.gpu_homes[gpu.0] % self.numa_count()) == domain(numa))
        };
        (0..self.numa_count()).filter(is_local).collect()
    }

    pub fn is_local(&self, gpus: &[GpuIndex], cpus: &CpuSet) -> bool {
        let local = self.local_nodes(gpus, self.within);
        cpus.iter().all(|cpu| local.contains(&self.numa_of(cpu)))
    }

    pub fn local_tasks(&self, plan: &Plan) -> usize {
        plan.tasks
            .iter()
            .filter(|task| self.is_local(&task.gpus, &task.cpus))
            .count()
    }

    pub fn node(&self) -> Node {
        // Ids with gaps, so that an id taken for a position shows.
        let id = |numa: u32| NumaId(numa * 3 + 1);
        let core = |core: u32| Core {
            threads: self.threads_of(&[core]).iter().collect(),
            numa: id(self.numa_of(core)),
            l3: Some(self.numa_of(core) * 100 + core % self.cores_per_numa / self.cores_per_l3),
            socket: self.numa_of(core) / self.numa_per_socket,
        };
        let distance =
            |a: u32, b: u32| match (a == b, a / self.numa_per_socket == b / self.numa_per_socket) {
                (true, _) => 10,
                (_, true) => 12,
                _ => 32,
            };
        let numa = |numa: u32| NumaNode {
            id: id(numa),
            cpus: (0..self.core_count() * self.threads)
                .filter(|&cpu| self.numa_of(cpu) == numa)
                .collect(),
            has_memory: true,
            distances: (0..self.numa_count())
                .map(|other| distance(numa, other))
                .collect(),
        };
        let gpu = |(bus, home): (u8, &u32)| Gpu {
            pci: Pci {
                address: PciAddress {
                    bus,
                    ..PciAddress::default()
                },
                numa: vec![id(home % self.numa_count())],
                ..Pci::default()
            },
            partition: None,
            driver: Driver::Nvidia {
                minor: None,
                uuid: None,
                model: None,
            },
            slice: None,
        };
        Node {
            cores: (0..self.core_count()).map(core).collect(),
            numa: (0..self.numa_count()).map(numa).collect(),
            gpus: (0..).zip(&self.gpu_homes).map(gpu).collect(),
            nics: Vec::new(),
        }
    }

    pub fn gpus(&self) -> Vec<GpuIndex> {
        pick(
            &(0..self.gpu_homes.len()).map(GpuIndex).collect::<Vec<_>>(),
            self.gpu_bits,
        )
    }

    pub fn cores(&self) -> Vec<u32> {
        pick(&(0..self.core_count()).collect::<Vec<_>>(), self.core_bits)
    }

    pub fn pool(&self) -> CpuSet {
        let is_missing =
            |cpu: u32| cpu >= self.core_count() && self.missing_thread_bits >> (cpu % 64) & 1 == 1;
        self.threads_of(&self.cores())
            .iter()
            .filter(|&cpu| !is_missing(cpu))
            .collect()
    }

    pub fn share(&self) -> usize {
        self.pool().len() / self.tasks
    }

    pub fn need(&self) -> usize {
        self.need.unwrap_or(1).min(self.share())
    }

    /// The request on this pool, with Slurm's masks as even blocks of it.
    pub fn request_on(&self, pool: &CpuSet) -> Request {
        let gpus = match &self.bound {
            Some(bits) => bits[..self.tasks]
                .iter()
                .map(|&bits| pick(&self.gpus(), bits))
                .collect(),
            None => deal(&self.gpus(), self.tasks),
        };
        let mut cpus: Vec<u32> = pool.iter().collect();
        cpus.sort_by_key(|&cpu| self.core_of(cpu));
        let masks = cpus.chunks((cpus.len() / self.tasks).max(1)).cycle();
        Request {
            tasks: gpus
                .into_iter()
                .zip(masks)
                .map(|(gpus, mask)| Task {
                    gpus,
                    cpus: mask.iter().copied().collect(),
                })
                .collect(),
            pool: Pool::Step(pool.clone()),
            need: self.need.map_or(CpuRequest::Unstated, CpuRequest::PerTask),
            ..Request::default()
        }
    }

    pub fn request(&self) -> Request {
        self.request_on(&self.pool())
    }

    pub fn policy(&self, mode: Mode) -> Settings {
        Settings {
            mode,
            within: self.within,
            ..Settings::default()
        }
    }

    pub fn plan(&self, request: &Request, mode: Mode) -> Result<Plan, Refusal> {
        placed(&self.node(), request, &self.policy(mode))
    }

    /// The request of tasks that have no CPUs yet. `auto` gives them their shares whatever they gain.
    pub fn request_for_shares(&self) -> Request {
        Request {
            pool: Pool::Job(self.pool()),
            need: CpuRequest::PerTask(self.share()),
            ..self.request()
        }
    }
}

/// The plan that every front end gets.
pub fn placed(node: &Node, request: &Request, settings: &Settings) -> Result<Plan, Refusal> {
    let context = PlacementContext {
        node,
        network: &Network::default(),
        nic: &NicSettings::default(),
        settings,
        ucx: &UcxSetup::default,
    };
    Ok(place(context, request.clone())?.plan)
}

/// Cases in which every task can have a CPU.
pub fn placeable(size: u32) -> impl Strategy<Value = Case> {
    let fit = |case: Case| Case {
        tasks: case.tasks.min(case.pool().len()),
        ..case
    };
    cases(size)
        .prop_map(fit)
        .prop_filter("a lone task may be a launcher", |case| case.tasks > 1)
}

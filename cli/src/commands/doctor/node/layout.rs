//! Sockets and cores as Slurm counts them. It follows `_parse_nodename` and slurmd's `_read_config`.

use gpu_affinity_core::node::{Core, Node};
use gpu_affinity_core::sys::{CpuSet, limits};

use super::Host;
use crate::commands::doctor::cluster::ConfRecord;
use crate::commands::doctor::release;

/// What slurmd takes for a socket, which is the finest grain at which Slurm ties cores to GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SocketKind {
    Package,
    Numa,
    L3,
}

impl SocketKind {
    /// The kind that a list of slurmd's parameters names. If the list names both, Slurm uses the L3 cache.
    pub fn named_in(parameters: &str) -> Self {
        let parameters = parameters.to_lowercase();
        for kind in [Self::L3, Self::Numa] {
            if kind.parameter().is_some_and(|it| parameters.contains(it)) {
                return kind;
            }
        }
        Self::Package
    }

    pub fn parameter(self) -> Option<&'static str> {
        match self {
            Self::Package => None,
            Self::Numa => Some("numa_node_as_socket"),
            Self::L3 => Some("l3cache_as_socket"),
        }
    }

    /// Whether all sockets of this kind have the same number of cores, which Slurm assumes.
    pub fn is_even(self, machine: &Node) -> bool {
        self.sizes(machine)
            .windows(2)
            .all(|pair| pair[0] == pair[1])
    }

    /// How many cores each socket of this kind has.
    fn sizes(self, machine: &Node) -> Vec<u32> {
        let together = |a: &&Core, b: &&Core| match self {
            Self::Package => a.socket == b.socket,
            Self::Numa => a.numa == b.numa,
            Self::L3 => a.l3 == b.l3,
        };
        let cores = machine.in_slurms_order();
        cores.chunk_by(together).map(|it| it.len() as u32).collect()
    }
}

/// Describes a NUMA node that has a part of a socket and also cores outside that socket, if there is one. slurmd
/// reads the machine through hwloc, which calls such a tree invalid and keeps only the sockets.
pub fn crossed_sockets(machine: &Node) -> Option<String> {
    let cores = &machine.cores;
    let is_crossing = |core: &&Core| {
        cores
            .iter()
            .any(|it| it.numa == core.numa && it.socket != core.socket)
            && cores
                .iter()
                .any(|it| it.socket == core.socket && it.numa != core.numa)
    };
    let Core { numa, socket, .. } = cores.iter().find(is_crossing)?;
    Some(format!(
        "the NUMA nodes and the sockets contradict each other, since NUMA node {numa} has a part of socket {socket} and cores outside it"
    ))
}

/// The counts of a `NodeName=` line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    pub cpus: u32,
    pub sockets: u32,
    pub per_socket: u32,
    pub threads: u32,
}

impl Geometry {
    /// The counts of a line, with those that it leaves out filled in. `None` if they exceed any real machine.
    pub fn declared(record: &ConfRecord) -> Option<Self> {
        let number = |key| record.number(key).map(|count| count.max(1));
        let boards = number("Boards").unwrap_or(1);
        let per_socket = number("CoresPerSocket").unwrap_or(1);
        let threads = number("ThreadsPerCore").unwrap_or(1);
        let cpus = number("CPUs").or(number("Procs"));
        let inferred = cpus.filter(|cpus| cpus % (per_socket * threads) == 0);
        let sockets = (number("SocketsPerBoard").map(|each| each * boards))
            .or(number("Sockets"))
            .or(inferred.map(|cpus| cpus / (per_socket * threads)))
            .unwrap_or(boards);
        let all = sockets.checked_mul(per_socket * threads)?;
        let cpus = cpus.filter(|&cpus| cpus == sockets || cpus == all / threads);
        (all <= limits::CPUS).then_some(Self {
            cpus: cpus.unwrap_or(all),
            sockets,
            per_socket,
            threads,
        })
    }

    /// What `slurmd -C` prints.
    pub fn of_hardware(machine: &Node, kind: SocketKind) -> Self {
        let (cpus, cores) = (machine.cpus().len() as u32, machine.cores.len() as u32);
        let sockets = kind.sizes(machine).len() as u32;
        Self {
            cpus,
            sockets,
            per_socket: cores / sockets,
            threads: cpus / cores,
        }
    }

    pub fn cores(self) -> u32 {
        self.sockets * self.per_socket
    }

    pub fn socket(self, number: u32) -> CpuSet {
        (number * self.per_socket..(number + 1) * self.per_socket).collect()
    }

    /// The sockets that hold any of these cores.
    pub fn sockets_of(self, cores: &CpuSet) -> Vec<u32> {
        let mut sockets: Vec<u32> = cores.iter().map(|core| core / self.per_socket).collect();
        sockets.dedup();
        sockets
    }

    /// Every core of the sockets that hold any of these.
    pub fn widen(self, cores: &CpuSet) -> CpuSet {
        let sockets = self.sockets_of(cores).into_iter();
        let cores = sockets.flat_map(|it| it * self.per_socket..(it + 1) * self.per_socket);
        cores.collect()
    }
}

impl std::fmt::Display for Geometry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (sockets, per_socket, threads) = (self.sockets, self.per_socket, self.threads);
        write!(
            f,
            "Sockets={sockets} CoresPerSocket={per_socket} ThreadsPerCore={threads}"
        )
    }
}

/// The kernel's number for each of Slurm's CPUs. slurmd takes the same number of threads from every core. Once a
/// CPU is offline, that is fewer than most cores have. If a core lacks the thread, or the kernel's number is not
/// below the count of CPUs, slurmd uses Slurm's own number instead.
fn kernel_numbers(machine: &Node, hardware: Geometry) -> Vec<u32> {
    let cores = machine.in_slurms_order();
    let number = |cpu: u32| {
        let core = cores.get((cpu / hardware.threads) as usize);
        let thread = core.and_then(|it| it.threads.get((cpu % hardware.threads) as usize));
        thread
            .copied()
            .filter(|&it| it < hardware.cpus)
            .unwrap_or(cpu)
    };
    (0..hardware.cpus).map(number).collect()
}

/// A node's cores as Slurm sees them, under one set of settings.
#[derive(Debug, Clone)]
pub struct Layout {
    pub kind: SocketKind,
    /// What slurm.conf says, and so what slurmctld schedules by.
    pub declared: Geometry,
    pub hardware: Geometry,
    /// What slurmd reports, and so what slurmctld checks `Cores=` against.
    pub registered: Geometry,
    /// The kernel's number for each of Slurm's CPUs.
    cpus: Vec<u32>,
    /// How far apart in `cpus` two of Slurm's cores begin.
    stride: u32,
}

impl Layout {
    pub fn new(host: &Host, declared: Geometry, kind: SocketKind) -> Self {
        let hardware = Geometry::of_hardware(host.machine, kind);
        let only_sockets_differ =
            declared.cores() == hardware.cores() && declared.sockets != hardware.sockets;
        let hardware_overrules =
            host.release < release::NODE_PARAMETERS && host.cluster.allocates_cores(host.release);
        let mut layout = Self {
            kind,
            declared,
            hardware,
            registered: declared,
            cpus: kernel_numbers(host.machine, hardware),
            stride: hardware.threads,
        };
        if layout.counts_threads_as_sockets() && host.release >= release::REAL_THREADS {
            layout.stride = 1;
        } else if !host.overrides_hardware() && declared.cpus > hardware.cpus {
            layout.registered = hardware;
        } else if !host.overrides_hardware() && only_sockets_differ && hardware_overrules {
            layout.registered.sockets = hardware.sockets;
            layout.registered.per_socket = hardware.per_socket;
        }
        if host.release < release::REAL_THREADS {
            layout.stride = layout.registered.threads;
        }
        layout
    }

    /// Whether Slurm takes each thread for a socket, as it does for a line that gives only `CPUs=`.
    pub fn counts_threads_as_sockets(&self) -> bool {
        let Geometry {
            sockets,
            per_socket,
            threads,
            ..
        } = self.declared;
        (sockets, per_socket, threads) == (self.hardware.cpus, 1, 1)
    }

    /// Whether each of Slurm's cores is one real core, and each real core is one of Slurm's.
    pub fn has_real_cores(&self) -> bool {
        self.declared.cores() == self.hardware.cores()
            && self.declared.threads <= self.hardware.threads
            && self.stride == self.hardware.threads
    }

    /// All the cores that slurmd reports.
    pub fn all(&self) -> CpuSet {
        (0..self.registered.cores()).collect()
    }

    /// Slurm's numbers for the threads of one of its cores.
    fn threads_of(&self, core: u32) -> impl Iterator<Item = u32> {
        let first = core * self.stride;
        (first..first + self.registered.threads).map(|cpu| cpu % self.cpus.len() as u32)
    }

    /// Slurm's cores that hold any of these CPUs, which are in the kernel's numbering.
    pub fn cores_of(&self, cpus: &CpuSet) -> CpuSet {
        let has =
            |core: &u32| (self.threads_of(*core)).any(|it| cpus.contains(self.cpus[it as usize]));
        (0..self.registered.cores()).filter(has).collect()
    }

    /// Like [`Self::cores_of`], but as `AutoDetect` works it out. If slurm.conf declares too few threads,
    /// `AutoDetect` overlooks each CPU whose kernel number is not also one of Slurm's CPU numbers.
    pub fn detected_cores_of(&self, cpus: &CpuSet) -> CpuSet {
        let cores = 0..self.registered.cores();
        let seen: CpuSet = cores.flat_map(|core| self.threads_of(core)).collect();
        self.cores_of(&(cpus & &seen))
    }

    /// The cores that `CoreSpecCount=` or `CpuSpecList=` keeps from all jobs.
    pub fn specialised(&self, host: &Host) -> CpuSet {
        let Geometry {
            cpus,
            sockets,
            per_socket,
            ..
        } = self.declared;
        if let Some(list) = host.record.get("CpuSpecList") {
            let each = (cpus / self.declared.cores()).max(1);
            let listed = list.parse::<CpuSet>().unwrap_or_default();
            return listed.iter().map(|cpu| cpu / each).collect();
        }
        // Slurm takes the last core of each socket, then the one before, and so on.
        let mut order: Vec<u32> = (0..per_socket)
            .flat_map(|core| (0..sockets).map(move |socket| socket * per_socket + core))
            .collect();
        if !host
            .cluster
            .lists("SchedulerParameters", "spec_cores_first")
        {
            order.reverse();
        }
        let count = host.record.number("CoreSpecCount").unwrap_or(0);
        order.into_iter().take(count as usize).collect()
    }
}

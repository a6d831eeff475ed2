//! Reads the probe's records, and judges them by the machine's description alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use gpu_affinity_testkit::{Device, Kind, Machine, cpulist};

use crate::Output;

pub(crate) const MARK: &str = "@probe ";

/// What one `probe` process saw.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Task {
    /// The probe's first argument.
    pub label: String,
    /// `n1` or `n2`.
    pub host: String,
    /// `Cpus_allowed_list`.
    pub cpus: BTreeSet<u32>,
    /// The policy as `numa_maps` spells it: `default`, `local`, `prefer:3`, `prefer (many):1,3`, `bind:3`.
    pub memory: String,
    /// The NUMA nodes that its heap is on.
    pub pages: BTreeSet<u32>,
    /// The GPU device files that it may open.
    pub devices: BTreeSet<String>,
    /// Its environment.
    pub env: BTreeMap<String, String>,
}

impl Output {
    /// The probes in standard output, by label, then host, then local rank.
    pub fn tasks(&self) -> Vec<Task> {
        let mut by_pid: BTreeMap<&str, Task> = BTreeMap::new();
        for (_, record) in self.stdout.lines().filter_map(|line| line.split_once(MARK)) {
            let mut fields = record.trim_end_matches('\r').split('\t');
            let task = by_pid.entry(fields.next().unwrap_or_default()).or_default();
            for (key, value) in fields.filter_map(|field| field.split_once('=')) {
                match key {
                    "label" => task.label = value.into(),
                    "host" => task.host = value.into(),
                    "cpus" => task.cpus = cpulist::parse(value),
                    "memory" => task.memory = value.into(),
                    "pages" => task.pages = value.split(',').flat_map(str::parse).collect(),
                    "devices" => {
                        task.devices = value.split_terminator(',').map(Into::into).collect()
                    }
                    _ => drop(
                        task.env
                            .insert(key.trim_start_matches("env.").into(), value.into()),
                    ),
                }
            }
        }
        let mut tasks: Vec<Task> = by_pid.into_values().collect();
        tasks.sort_by_key(|task| (task.label.clone(), task.host.clone(), task.local_rank()));
        tasks
    }
}

impl Task {
    /// One variable.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }

    /// Its rank on its node, by torchrun, Open MPI or Slurm; else 0.
    pub fn local_rank(&self) -> usize {
        let names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"];
        names
            .iter()
            .find_map(|name| self.var(name)?.parse().ok())
            .unwrap_or(0)
    }

    /// The GPUs that CUDA or HIP would show it, by device number, as positions in PCI order.
    ///
    /// CUDA counts the GPUs that can be opened in PCI order, as it does among GPUs of one model.
    /// ROCm counts them in KFD order, and applies HIP's mask to the result of ROCR's.
    pub fn visible_gpus(&self, machine: &Machine) -> Vec<usize> {
        let gpus = machine.gpus();
        let may_open = |gpu: &Device| gpu.device_file().is_some_and(|f| self.devices.contains(&f));
        let mut open: Vec<usize> = (0..gpus.len()).filter(|&n| may_open(gpus[n])).collect();
        let kfd_node = |&n: &usize| match &gpus[n].kind {
            Kind::Amd(amd) => Some(amd.kfd_node),
            _ => None,
        };
        let cuda = self.var("CUDA_VISIBLE_DEVICES");
        if open.iter().all(|n| kfd_node(n).is_none()) {
            return select(open, cuda, |n, item| gpus[n].uuid().starts_with(item));
        }
        open.sort_by_key(kfd_node);
        let rocr = select(open, self.var("ROCR_VISIBLE_DEVICES"), |_, _| false);
        select(rocr, self.var("HIP_VISIBLE_DEVICES").or(cuda), |_, _| false)
    }

    /// The GPU that a program reaches by `set_device(local rank % device count)`.
    pub fn gpu(&self, machine: &Machine) -> Option<usize> {
        let visible = self.visible_gpus(machine);
        Some(visible[self.local_rank().checked_rem(visible.len())?])
    }

    /// Whether all its CPUs are on the NUMA node of [`Task::gpu`].
    pub fn is_local(&self, machine: &Machine) -> bool {
        let local = self
            .gpu(machine)
            .map(|n| machine.local_cpus(machine.gpus()[n]));
        local.is_some_and(|local| self.cpus.is_subset(&local))
    }
}

/// Applies a visible-devices list, which ends at its first bad entry.
fn select(from: Vec<usize>, list: Option<&str>, named: impl Fn(usize, &str) -> bool) -> Vec<usize> {
    let Some(list) = list else { return from };
    let pick = |item: &str| match item.parse::<usize>() {
        Ok(index) => from.get(index).copied(),
        Err(_) => from
            .iter()
            .copied()
            .find(|&n| item.starts_with("GPU-") && named(n, item)),
    };
    list.split(',').map_while(pick).collect()
}

/// How many of the tasks are [local](Task::is_local).
pub fn count_local(tasks: &[Task], machine: &Machine) -> usize {
    tasks.iter().filter(|task| task.is_local(machine)).count()
}

/// Whether no two tasks of a host share a CPU.
pub fn disjoint(tasks: &[Task]) -> bool {
    let mut seen = BTreeSet::new();
    tasks
        .iter()
        .all(|task| task.cpus.iter().all(|cpu| seen.insert((&task.host, cpu))))
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, cpus) = (self.local_rank(), cpulist::format(&self.cpus));
        write!(
            f,
            "{} {}/{rank} cpus={cpus} memory={}",
            self.label, self.host, self.memory
        )?;
        write!(f, " devices={:?}", self.devices)?;
        let shown = |name: &str| name.ends_with("_DEVICES") || name.starts_with("GPU_");
        let mut env = self.env.iter().filter(|(name, _)| shown(name));
        env.try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

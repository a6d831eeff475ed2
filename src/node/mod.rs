//! What the machine is: CPUs, NUMA nodes, GPUs and NICs, read from files under a root directory.
//!
//! Discovery reads sysfs and procfs attributes only. It never reads a GPU's config space or opens a
//! device, either of which can wake a GPU or wait on it. A few attributes still call a driver or an
//! adapter, and [`Reader`] puts a time limit on those.
#![forbid(unsafe_code)]

mod acs;
mod amd;
mod cache;
mod cpu;
mod gpu;
mod gpu_search;
mod intel;
mod kernel_log;
mod link;
mod nic;
mod nic_roles;
mod numa;
mod nvidia;
mod pci;
mod peers;
pub(crate) mod private;
mod reader;
mod vpd;

pub use acs::Acs;
pub use cache::CACHE_FILE;
pub use cpu::Core;
pub use gpu::{DeviceMinor, Driver, Gpu, GpuIndex, GpuUsage, Kfd, RenderMinor, Vendor};
pub use kernel_log::{Fault, KernelLog, Requester};
pub use link::LinkFile;
pub use nic::{Fabric, Nic, NicIndex};
pub use nic_roles::NicSigns;
pub use numa::{NumaId, NumaNode};
pub use nvidia::DriverState;
pub use pci::{Pci, PciAddress};
pub use peers::{FarEnd, NvidiaPeers, PeersAnswer, PeersError};
pub use reader::{DriverTimeout, Reader};
pub use vpd::Vpd;

use serde::{Deserialize, Serialize};

use crate::sys::{CpuSet, FileError, Files};

/// One machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// The online cores, ordered by their first CPU.
    pub cores: Vec<Core>,
    /// The NUMA nodes, ordered by number. Each core lies in exactly one.
    pub numa: Vec<NumaNode>,
    /// The GPUs in PCI order, with an entry for each partition or tile.
    pub gpus: Vec<Gpu>,
    /// The RDMA and Slingshot ports, active or not, in PCI order.
    pub nics: Vec<Nic>,
}

impl Node {
    /// Reads the machine under `files`.
    pub fn discover(files: &dyn Files) -> Result<Self, FileError> {
        let online = cpu::online(files)?;
        let listed = numa::listed(files)?;
        let numa = numa::discover(files, &listed, &online)?;
        let mut node = Self::with_devices(files, cpu::cores(files, &online, &numa)?, numa)?;
        if listed.is_empty() {
            node.doubt_unlisted_numa(files);
        }
        Ok(node)
    }

    /// Reads only the GPUs and NICs. The result has no cores or NUMA nodes, and no device has a NUMA node.
    pub fn discover_devices(files: &dyn Files) -> Result<Self, FileError> {
        // Without this, an unmounted sysfs would look like a machine with no GPU.
        cpu::online(files)?;
        Self::with_devices(files, Vec::new(), Vec::new())
    }

    fn with_devices(
        files: &dyn Files,
        cores: Vec<Core>,
        numa: Vec<NumaNode>,
    ) -> Result<Self, FileError> {
        // Found first, so that their drivers are asked together with the GPUs'.
        let adapters = nic::Adapters::find(files)?;
        let gpus = gpu_search::discover(files, &numa)?;
        let mut nics = adapters.ports(files, &numa);
        NicSigns::read(files, &nics, &numa).apply(&mut nics);
        Ok(Self {
            cores,
            gpus,
            nics,
            numa,
        })
    }

    /// Whether NVSwitches join its NVIDIA GPUs. From Blackwell on they are not on the PCI bus, and
    /// only their management ports show.
    pub fn has_nvswitch(&self, files: &dyn Files) -> bool {
        (self.nics.iter()).any(|nic| nic.fabric == Fabric::NvSwitchManagement)
            || PciAddress::all(files)
                .into_iter()
                .any(|it| it.is_nvswitch(files))
    }

    /// The GPUs that are cut into MIG instances.
    pub fn gpus_with_mig(&self, files: &dyn Files) -> Vec<GpuIndex> {
        let minors = nvidia::minors_with_mig(files);
        let has_mig = |&gpu: &GpuIndex| match self.gpu(gpu).driver {
            Driver::Nvidia { minor, .. } => minor.is_some_and(|it| minors.contains(&it.0)),
            _ => false,
        };
        self.gpu_indices().filter(has_mig).collect()
    }

    /// A kernel without NUMA support, or a container that masks the directory, lists no NUMA node.
    /// The machine is then taken to have one. But if a second socket or a GPU's `numa_node` shows that it
    /// has more, this marks every device's NUMA node as unknown.
    fn doubt_unlisted_numa(&mut self, files: &dyn Files) {
        let on_another_node =
            |gpu: &Gpu| pci::numa_node(files, gpu.pci.address).is_some_and(|id| id.0 > 0);
        if self.cores.iter().any(|core| core.socket > 0) || self.gpus.iter().any(on_another_node) {
            for gpu in &mut self.gpus {
                gpu.pci.numa.clear();
            }
            for nic in &mut self.nics {
                nic.pci.numa.clear();
                for dma in &mut nic.dma {
                    dma.numa.clear();
                }
            }
        }
    }

    /// Every online CPU.
    pub fn cpus(&self) -> CpuSet {
        self.numa.iter().map(|node| &node.cpus).collect()
    }

    /// The GPU at a position in PCI order.
    pub fn gpu(&self, index: GpuIndex) -> &Gpu {
        &self.gpus[index.0]
    }

    /// The identities of these GPUs.
    pub fn gpu_names(&self, gpus: &[GpuIndex]) -> Vec<String> {
        gpus.iter().map(|&gpu| self.gpu(gpu).to_string()).collect()
    }

    /// The names of these ports.
    pub fn nic_names(&self, nics: &[NicIndex]) -> Vec<String> {
        nics.iter().map(|it| self.nics[it.0].to_string()).collect()
    }

    /// The cores of a NUMA node.
    pub fn cores_on(&self, numa: NumaId) -> impl Iterator<Item = &Core> {
        self.cores.iter().filter(move |core| core.numa == numa)
    }

    /// The cores in hwloc's logical order, which Slurm uses, and not in the kernel's. hwloc walks its tree
    /// depth first, and orders siblings by their first CPU.
    pub fn in_slurms_order(&self) -> Vec<&Core> {
        let first = |same: &dyn Fn(&Core) -> bool| self.cores.iter().position(same);
        let mut cores: Vec<&Core> = self.cores.iter().collect();
        cores.sort_by_cached_key(|core| {
            let numa = first(&|other| other.numa == core.numa);
            let l3 = first(&|other| other.l3 == core.l3);
            // A NUMA node may hold several L3 groups, or the reverse. The outer of the two begins no later.
            (core.socket, numa.min(l3), numa.max(l3))
        });
        cores
    }

    /// The position of every GPU.
    pub fn gpu_indices(&self) -> impl Iterator<Item = GpuIndex> + use<> {
        (0..self.gpus.len()).map(GpuIndex)
    }

    /// The position of a NUMA node in [`Node::numa`].
    pub fn numa_position(&self, id: NumaId) -> Option<usize> {
        self.numa.binary_search_by_key(&id, |node| node.id).ok()
    }

    /// The firmware's distance between two NUMA nodes: 10 from a NUMA node to itself.
    pub fn distance(&self, from: NumaId, to: NumaId) -> Option<u32> {
        self.numa[self.numa_position(from)?]
            .distances
            .get(self.numa_position(to)?)
            .copied()
    }

    /// The NUMA nodes that these CPUs lie in.
    pub fn numa_of(&self, cpus: &CpuSet) -> Vec<NumaId> {
        self.numa_nodes_of(cpus).map(|node| node.id).collect()
    }

    pub(crate) fn numa_nodes_of(&self, cpus: &CpuSet) -> impl Iterator<Item = &NumaNode> {
        let intersects = cpus.intersects_each();
        self.numa.iter().filter(move |node| intersects(&node.cpus))
    }

    /// The CPUs of these NUMA nodes.
    pub fn cpus_of(&self, ids: &[NumaId]) -> CpuSet {
        let positions = ids.iter().filter_map(|&id| self.numa_position(id));
        positions
            .map(|position| &self.numa[position].cpus)
            .collect()
    }

    /// Every thread of the cores that these CPUs are on.
    pub fn cores_of(&self, cpus: &CpuSet) -> CpuSet {
        let touched =
            (self.cores.iter()).filter(|core| core.threads.iter().any(|&cpu| cpus.contains(cpu)));
        touched.flat_map(|core| &core.threads).copied().collect()
    }

    /// How many cores have any of these CPUs.
    pub fn count_cores(&self, cpus: &CpuSet) -> usize {
        let has_any = |core: &&Core| core.threads_in(cpus).next().is_some();
        self.cores.iter().filter(has_any).count()
    }

    /// These CPUs, less all but the first `threads` of each core.
    pub fn limit_threads(&self, cpus: &CpuSet, threads: usize) -> CpuSet {
        let held = self.cores.iter().map(|core| core.threads_in(cpus));
        held.flat_map(|core| core.take(threads)).collect()
    }

    /// Counts each Intel card as one GPU, as Level Zero does under a composite hierarchy.
    pub fn merge_intel_tiles(&mut self) {
        let is_intel = |gpu: &Gpu| gpu.vendor() == Vendor::Intel;
        self.gpus
            .retain(|gpu| !is_intel(gpu) || gpu.partition.unwrap_or(0) == 0);
        for gpu in &mut self.gpus {
            if is_intel(gpu) {
                gpu.partition = None;
            }
        }
    }
}

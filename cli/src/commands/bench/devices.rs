//! The machine under test, and which of its GPUs each of a runtime's devices is.

use std::time::Duration;

use gpu_affinity_core::node::{Gpu, GpuIndex, Node, PciAddress, Vendor};
use gpu_affinity_core::numbering::{CUDA, CUDA_ORDER, runtime_view};
use gpu_affinity_core::sys::child::answer_in_time;
use gpu_affinity_core::sys::{Changes, env, printable};
use serde::Serialize;

use super::runtime::{Api, Runtime};
use crate::input::process::{openable, own_env};
use crate::input::source::Source;
use crate::outcome::Failure;

/// What every test starts from.
pub struct Bench<'a> {
    pub source: &'a Source,
    pub node: Node,
    /// The GPUs that this process can open, if that is known.
    pub openable: Option<Vec<GpuIndex>>,
    /// The GPUs that are cut into MIG instances.
    pub with_mig: Vec<GpuIndex>,
    /// The runtimes to try.
    pub apis: Vec<Api>,
    /// How long a runtime may give no answer before it counts as hung.
    pub limit: Duration,
}

impl<'a> Bench<'a> {
    pub fn new(source: &'a Source, limit: Duration) -> Result<Self, Failure> {
        let node = source.machine(&source.site()?, &Default::default())?;
        Ok(Self {
            source,
            openable: openable(source, &node),
            with_mig: source
                .files()
                .map_or(Vec::new(), |files| node.gpus_with_mig(files)),
            apis: apis(&node)?,
            node,
            limit,
        })
    }

    /// The GPUs that we expect a runtime to list after these changes to our variables.
    pub fn expected(&self, api: Api, changes: &Changes) -> Option<Vec<GpuIndex>> {
        if self.lists_mig_instances(api) {
            return None;
        }
        let mut env = own_env();
        env::apply(&mut env, changes);
        runtime_view(&self.node, self.openable.as_ref()?, &env, api.vendor())
    }

    /// Whether the runtime's devices may be MIG instances, whose order only the driver knows.
    pub fn lists_mig_instances(&self, api: Api) -> bool {
        let is_open = |gpu| self.openable.as_ref().is_none_or(|it| it.contains(gpu));
        let is_named = own_env().get(CUDA).is_some_and(|it| it.contains("MIG-"));
        api == Api::Cuda && (is_named || self.with_mig.iter().any(is_open))
    }

    /// The changes to the environment that every test makes. CUDA's default order of different GPU models cannot be
    /// predicted, so in that case the order is set to the one that tasks are given.
    pub fn usual_changes(&self, api: Api) -> Changes {
        let is_needed = api == Api::Cuda && self.expected(api, &Changes::new()).is_none();
        let mut changes = Changes::new();
        if is_needed {
            changes.insert(CUDA_ORDER.into(), Some("PCI_BUS_ID".into()));
        }
        changes
    }

    /// The PCI address of each device that the runtime lists after these changes.
    pub fn list(&self, api: Api, changes: &Changes) -> Result<Vec<String>, String> {
        let list = || Runtime::start(api, changes)?.devices();
        let listed =
            answer_in_time(self.limit, list).map_err(|why| format!("the runtime failed: {why}"));
        match listed.and_then(|listed| listed) {
            Ok(listed) => Ok(listed.iter().map(|it| printable(it)).collect()),
            Err(why) => Err(format!("{api}: {}", printable(&why))),
        }
    }

    /// Each runtime that works, with its devices.
    pub fn runtimes(&self) -> Result<Vec<(Api, Vec<String>)>, Failure> {
        let mut found = Vec::new();
        let mut troubles = vec![NO_RUNTIME.to_owned()];
        for &api in &self.apis {
            match self.list(api, &self.usual_changes(api)) {
                Ok(devices) => found.push((api, devices)),
                Err(why) => troubles.push(why),
            }
        }
        if found.is_empty() {
            return Err(Failure::input(troubles.join("\n")));
        }
        Ok(found)
    }
}

pub const NO_RUNTIME: &str = "no GPU runtime could be used; run this on a GPU node, outside a job or in one that has its GPUs";

/// The runtimes of the node's GPUs. If we see no GPU, both are tried, since a runtime that sees one would show that
/// our map is wrong.
fn apis(node: &Node) -> Result<Vec<Api>, Failure> {
    let has = |vendor: Vendor| node.gpus.iter().any(|gpu| gpu.vendor() == vendor);
    let wanted = |api: &Api| node.gpus.is_empty() || has(api.vendor());
    let apis: Vec<Api> = [Api::Cuda, Api::Hip].into_iter().filter(wanted).collect();
    if apis.is_empty() {
        return Err(Failure::input(
            "no GPU runtime could be used: bench has CUDA and HIP, and this node's GPUs are Intel's",
        ));
    }
    Ok(apis)
}

/// Whether a measurement, or a runtime's order of devices, agrees with our map of the machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NumaAgreement {
    Agrees,
    /// No far NUMA node is clearly faster or slower, so the copies cannot tell.
    Tie,
    Disagrees,
    /// We do not know the answer ourselves, or could not measure it.
    Unknown,
}

/// The devices that a runtime lists, compared with those that we expect it to list.
#[derive(Debug, Serialize)]
pub struct Order {
    pub runtime: Api,
    pub listed: Vec<String>,
    pub expected: Option<Vec<String>>,
    pub verdict: NumaAgreement,
}

impl Order {
    pub fn judge(node: &Node, api: Api, listed: &[String], expected: Option<&[GpuIndex]>) -> Self {
        let same = |(address, &gpu): (&String, &GpuIndex)| is_at(node.gpu(gpu), address);
        let verdict = match expected {
            None => NumaAgreement::Unknown,
            Some(gpus) if gpus.len() == listed.len() && listed.iter().zip(gpus).all(same) => {
                NumaAgreement::Agrees
            }
            Some(_) => NumaAgreement::Disagrees,
        };
        Self {
            runtime: api,
            listed: listed.to_vec(),
            expected: expected.map(|gpus| node.gpu_names(gpus)),
            verdict,
        }
    }
}

/// Whether a GPU has this PCI address. KFD puts the number of an AMD GPU's partition in the address's function, and
/// HIP may pass that on.
fn is_at(gpu: &Gpu, address: &str) -> bool {
    let is_partition = gpu.vendor() == Vendor::Amd && gpu.partition.is_some();
    address.parse().is_ok_and(|address: PciAddress| {
        address == gpu.pci.address || is_partition && address.first_function() == gpu.pci.address
    })
}

/// The GPU at a device's address. Only the expected order tells a GPU's partitions apart.
pub fn identify<'a>(
    node: &'a Node,
    listed: &[String],
    expected: Option<&[GpuIndex]>,
    device: usize,
) -> Option<&'a Gpu> {
    let expected = expected.and_then(|gpus| Some(node.gpu(*gpus.get(device)?)));
    let mut candidates = expected.into_iter().chain(&node.gpus);
    candidates.find(|gpu| is_at(gpu, &listed[device]))
}

//! Which GPUs are a task's: those that Slurm's variable selects among the devices it can open.

use super::runtime::{self, runtime_order, runtime_view};
use super::table::{CUDA, HIP, ORDINAL, ROCR, ZE, ZE_HIERARCHY, own_mask};
use crate::node::{GpuIndex, Node, Vendor};
use crate::sys::{Env, list};

/// The GPUs that a task's variables select.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VisibleGpus {
    /// The GPUs that the task can open, in PCI order. The runtimes number only these.
    pub openable: Vec<GpuIndex>,
    /// The selected GPUs, in PCI order. Empty if it is uncertain which they are.
    pub gpus: Vec<GpuIndex>,
    /// Whether the variables may be rewritten. In MIG, MPS and shard steps they hold more than a list of GPUs,
    /// so they may not.
    pub may_renumber: bool,
    /// Whether the user has set a GPU mask of their own on top of Slurm's, as ROCm allows.
    pub has_users_mask: bool,
}

/// Which GPU masks are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Masks {
    /// Only those that Slurm writes.
    Slurms,
    /// Also `HIP_VISIBLE_DEVICES`, which a user or a launcher may have set.
    All,
}

/// Whether Level Zero counts cards and not tiles under these variables.
pub fn counts_cards(env: &Env) -> bool {
    env.get(ZE_HIERARCHY)
        .is_some_and(|hierarchy| hierarchy == "COMPOSITE")
}

impl VisibleGpus {
    /// All of these GPUs, as a dry run has them.
    pub fn of_all(gpus: Vec<GpuIndex>) -> Self {
        Self {
            openable: gpus.clone(),
            gpus,
            may_renumber: true,
            has_users_mask: false,
        }
    }

    /// The GPUs that the runtimes show under these variables, by device number. MIG instances cannot be listed
    /// so, and their parent GPUs are returned instead.
    pub fn by_device_number(&self, node: &Node, env: &Env) -> Vec<GpuIndex> {
        let has = |vendor: &Vendor| self.gpus.iter().any(|&it| node.gpu(it).vendor() == *vendor);
        let view = |vendor| runtime_view(node, &self.openable, env, vendor);
        let views: Option<Vec<_>> = Vendor::ALL.into_iter().filter(has).map(view).collect();
        views.map_or_else(|| self.gpus.clone(), |views| views.concat())
    }

    /// Reads a task's variables. `openable` is `None` if it is not known what the task can open.
    pub fn read(node: &Node, openable: Option<Vec<GpuIndex>>, env: &Env, masks: Masks) -> Self {
        let openable = openable.unwrap_or_default();
        let vendors: Vec<Vendor> = Vendor::ALL
            .into_iter()
            .filter(|&vendor| openable.iter().any(|&gpu| node.gpu(gpu).vendor() == vendor))
            .collect();
        let mut masked = vendors.clone();
        masked.retain(|&vendor| env.contains_key(own_mask(vendor)));
        let granted = env
            .get("SLURM_GPUS_ON_NODE")
            .and_then(|count| count.parse::<usize>().ok());
        let mut cards: Vec<_> = openable
            .iter()
            .map(|&gpu| (node.gpu(gpu).pci.address, node.gpu(gpu).device_file()))
            .collect();
        cards.dedup();
        let holds_all = granted.is_none_or(|count| count == cards.len());

        let select = |vendor| of_vendor(node, &openable, env, vendor, masks, holds_all);
        let gpus = match (vendors.as_slice(), masked.as_slice()) {
            ([vendor], _) | (_, [vendor]) => select(*vendor),
            // Slurm numbers the GPUs of all vendors together, but each runtime numbers only its own. So the
            // masks are believed only if the task was given every GPU that it can open.
            _ if holds_all => vendors
                .iter()
                .map(|&vendor| select(vendor))
                .collect::<Option<Vec<_>>>()
                .map(|each| each.concat()),
            _ => None,
        };
        let mut gpus = gpus.unwrap_or_default();
        gpus.sort_unstable();
        let shared = ["SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"]
            .iter()
            .any(|name| env.contains_key(*name));
        let in_parts = env.get(CUDA).is_some_and(|mask| mask.contains("MIG-"))
            || env.get(ZE).is_some_and(|mask| mask.contains('.'));
        // Only OpenCL obeys this GPU mask, so a value that the user set cannot be merged into another mask.
        let has_amd = vendors.contains(&Vendor::Amd);
        let own_opencl_mask = has_amd
            && env.get(ORDINAL).is_some_and(|mask| {
                *mask != list(0..gpus.len())
                    && [ROCR, CUDA, HIP]
                        .iter()
                        .all(|&name| env.get(name) != Some(mask))
            });
        let stacks_cuda = vendors == [Vendor::Amd]
            && (env.get(ROCR).zip(env.get(CUDA))).is_some_and(|(lower, upper)| lower != upper);
        Self {
            may_renumber: !gpus.is_empty() && !shared && !in_parts && !own_opencl_mask,
            has_users_mask: has_amd && (env.contains_key(HIP) || stacks_cuda),
            openable,
            gpus,
        }
    }
}

/// One vendor's GPUs that the variables select, or `None` if that is uncertain. `holds_all` says whether the
/// task was given every GPU that it can open.
fn of_vendor(
    node: &Node,
    openable: &[GpuIndex],
    env: &Env,
    vendor: Vendor,
    masks: Masks,
    holds_all: bool,
) -> Option<Vec<GpuIndex>> {
    let order = runtime_order(node, openable, vendor)?;
    let mask = |name: &str| env.get(name).map(String::as_str);
    // HIP obeys CUDA's GPU mask too. If that equals ROCr's mask, Slurm wrote both, and the list is meant to
    // apply only once. Any other value is the user's.
    let upper = match mask(HIP) {
        Some(list) if masks == Masks::All => Some(list),
        _ => mask(CUDA).filter(|&list| mask(ROCR) != Some(list)),
    };
    let has_mask = mask(own_mask(vendor)).is_some() || (vendor == Vendor::Amd && upper.is_some());
    if !has_mask && !holds_all {
        return None;
    }
    match (vendor, mask(CUDA)) {
        (Vendor::Nvidia, Some(instances)) if instances.starts_with("MIG-") => {
            mig_parents(node, order, instances)
        }
        (Vendor::Nvidia, mask) => {
            let known_order = runtime::in_pci_order(node, &order, env);
            let count = order.len();
            runtime::cuda(node, order, mask).filter(|gpus| known_order || gpus.len() == count)
        }
        (Vendor::Amd, _) => Some(runtime::hip(
            node,
            runtime::rocr(node, order, mask(ROCR)),
            upper,
        )),
        (Vendor::Intel, _) => Some(runtime::level_zero(order, mask(ZE))),
    }
}

/// The GPUs that these MIG instances are part of. A MIG UUID does not name its GPU, but Slurm's device cgroup
/// lets the task open only those GPUs.
fn mig_parents(node: &Node, order: Vec<GpuIndex>, instances: &str) -> Option<Vec<GpuIndex>> {
    // The older form, `MIG-GPU-<uuid>/<gi>/<ci>`, does name the GPU.
    let parent = |entry| Some(str::strip_prefix(entry, "MIG-")?.split_once('/')?.0);
    let named = instances.split(',').map(parent);
    if let Some(mut parents) = named.collect::<Option<Vec<&str>>>() {
        parents.sort_unstable();
        parents.dedup();
        return runtime::cuda(node, order, Some(&parents.join(",")));
    }
    let installed = node.gpus.iter().filter(|it| it.vendor() == Vendor::Nvidia);
    let installed = installed.count();
    let confined = order.len() == 1
        || (order.len() < installed && order.len() <= instances.split(',').count());
    confined.then_some(order)
}

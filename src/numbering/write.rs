//! Device numbering: the variables that make device N the Nth GPU in PCI order.

use super::table::{CUDA, CUDA_ORDER, HIP, ORDINAL, ROCR, ZE, table};
use super::{VisibleGpus, device_numbers, runtime_order};
use crate::config::{AmdMask, Policy, Visible};
use crate::env::{self, Changes, Env, list, unset};
use crate::node::{GpuIndex, Node, Vendor};

/// Names the device numbers of a task's own GPUs.
pub const OWN_DEVICES: &str = "GPU_AFFINITY_DEVICES";

impl VisibleGpus {
    /// Whether the GPU masks will be rewritten under this policy.
    pub fn is_renumbered(&self, policy: &Policy) -> bool {
        self.may_renumber && policy.visible != Visible::Keep
    }

    /// The changes to `env` for a task that sees these GPUs, of which `own` are its own.
    pub fn renumber(&self, node: &Node, own: &[GpuIndex], policy: &Policy, env: &Env) -> Changes {
        let shown = if policy.visible == Visible::Own {
            own
        } else {
            &self.gpus
        };
        let mut changes = self
            .is_renumbered(policy)
            .then(|| masks(node, self, shown, policy))
            .flatten()
            .unwrap_or_default();

        let numbering = |name| Some((String::from(name), env.get(name)?.clone()));
        let mut after: Env = super::variables().filter_map(numbering).collect();
        env::apply(&mut after, &changes);
        if let Some(numbers) =
            device_numbers(node, &self.openable, &after, own).filter(|numbers| !numbers.is_empty())
        {
            changes.insert(OWN_DEVICES.into(), Some(list(numbers)));
        }
        changes
    }
}

/// `None` if some runtime's own order is not known.
fn masks(
    node: &Node,
    visible: &VisibleGpus,
    shown: &[GpuIndex],
    policy: &Policy,
) -> Option<Changes> {
    let has = |gpus: &[GpuIndex], vendor| gpus.iter().any(|&gpu| node.gpu(gpu).vendor() == vendor);
    // Slurm writes every vendor's mask. Frameworks trip over a foreign one that disagrees.
    let foreign = Vendor::ALL
        .into_iter()
        .filter(|&vendor| !node.gpus.iter().any(|gpu| gpu.vendor() == vendor));
    let mut changes = unset(
        foreign
            .flat_map(|vendor| table(vendor).slurms_masks)
            .copied(),
    );
    let mut set =
        |name: &str, value: Option<&str>| changes.insert(name.to_owned(), value.map(str::to_owned));

    let with_nvidia = has(&visible.gpus, Vendor::Nvidia);
    for vendor in Vendor::ALL
        .into_iter()
        .filter(|&vendor| has(&visible.gpus, vendor))
    {
        let order = runtime_order(node, &visible.openable, vendor)?;
        let mut position = vec![None; node.gpus.len()];
        for (number, gpu) in order.iter().enumerate() {
            position[gpu.0] = Some(number);
        }
        let numbers: Vec<usize> = shown.iter().filter_map(|gpu| position[gpu.0]).collect();
        let mask = list(&numbers);
        match vendor {
            Vendor::Nvidia => {
                set(CUDA, Some(&mask));
                set(CUDA_ORDER, Some("PCI_BUS_ID"));
            }
            Vendor::Amd => {
                // ROCm's masks stack, so one holds the list and the others go. Beside NVIDIA GPUs,
                // HIP needs a mask of its own, or it would read CUDA's.
                let every = list(0..numbers.len());
                let (rocr, hip) = match policy.amd {
                    AmdMask::Rocr => (Some(mask.as_str()), with_nvidia.then_some(every.as_str())),
                    AmdMask::Hip => (None, Some(mask.as_str())),
                };
                set(ROCR, rocr);
                set(HIP, hip);
                set(ORDINAL, None);
                if !with_nvidia {
                    set(CUDA, hip);
                }
            }
            // An empty mask would show every device, so one that names none stands in for it.
            Vendor::Intel => {
                set(
                    ZE,
                    Some(&if numbers.is_empty() {
                        order.len().to_string()
                    } else {
                        mask
                    }),
                );
            }
        }
    }
    Some(changes)
}

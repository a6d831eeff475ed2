//! Device numbering: the variables that make device N the Nth GPU in PCI order.

use super::table::{CUDA, CUDA_ORDER, HIP, ORDINAL, ROCR, ZE, own_mask, table};
use super::{VisibleGpus, device_numbers, runtime_order};
use crate::config::{AmdMask, Settings, Visible};
use crate::node::{GpuIndex, Node, Vendor};
use crate::sys::env::unset;
use crate::sys::{Changes, Env, env, list};

/// Names the device numbers of a task's own GPUs.
pub const OWN_DEVICES: &str = "GPU_AFFINITY_DEVICES";

/// The order in which a task is to see its GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// That of their PCI addresses.
    Pci,
    /// The order that Slurm's variables give. Only `visible=own` and `amd=` then change a GPU mask.
    AsGiven,
}

impl VisibleGpus {
    /// The changes to `env` for a task that sees these GPUs, of which `own` are its own.
    pub fn renumber(
        &self,
        node: &Node,
        own: &[GpuIndex],
        order: Order,
        settings: &Settings,
        env: &Env,
    ) -> Changes {
        let mut changes = self.masks(node, own, order, settings, env);
        let numbers = device_numbers(node, &self.openable, &numbering(env, &changes), own);
        if let Some(numbers) = numbers.filter(|numbers| !numbers.is_empty()) {
            changes.insert(OWN_DEVICES.into(), Some(list(numbers)));
        }
        changes
    }

    /// The GPUs by device number after renumbering. That is PCI order, unless the GPU masks may not be
    /// rewritten.
    pub fn in_new_order(&self, node: &Node, settings: &Settings, env: &Env) -> Vec<GpuIndex> {
        let changes = self.masks(node, &self.gpus, Order::Pci, settings, env);
        if changes.is_empty() || self.vendors(node).count() == 1 {
            self.after(node, &changes, env)
        } else {
            self.gpus.clone()
        }
    }

    /// The GPUs by the device numbers that they have after these changes to `env`.
    pub fn after(&self, node: &Node, changes: &Changes, env: &Env) -> Vec<GpuIndex> {
        self.by_device_number(node, &numbering(env, changes))
    }

    fn vendors(&self, node: &Node) -> impl Iterator<Item = Vendor> {
        let has =
            |vendor: &Vendor| (self.gpus.iter()).any(|&gpu| node.gpu(gpu).vendor() == *vendor);
        Vendor::ALL.into_iter().filter(has)
    }

    fn masks(
        &self,
        node: &Node,
        own: &[GpuIndex],
        order: Order,
        settings: &Settings,
        env: &Env,
    ) -> Changes {
        let names_amds_mask = settings.amd.is_some() && self.vendors(node).eq([Vendor::Amd]);
        let shown = match (settings.visible, order) {
            _ if !self.may_renumber => return Changes::new(),
            (Visible::Own, _) => own.to_vec(),
            (Visible::All, Order::Pci) => self.gpus.clone(),
            (Visible::All, Order::AsGiven) if names_amds_mask => self.by_device_number(node, env),
            _ => return Changes::new(),
        };
        let writer = GpuMaskWriter {
            node,
            visible: self,
            shown: &shown,
            env,
        };
        let is_mixed = self.vendors(node).count() > 1;
        let changes = match settings.amd {
            Some(amd) => writer.replace(amd),
            None if settings.mode.is_hard() && (is_mixed || !self.has_users_mask) => {
                writer.replace(AmdMask::Rocr)
            }
            // One vendor's runtime may read another's GPU mask, so only new masks can keep them apart.
            None if is_mixed && settings.visible == Visible::Own => writer.replace(AmdMask::Rocr),
            None if is_mixed => None,
            None => writer.in_place(settings.visible == Visible::Own),
        };
        changes.unwrap_or_default()
    }
}

/// The variables that number the GPUs, after these changes.
fn numbering(env: &Env, changes: &Changes) -> Env {
    let entry = |name| Some((String::from(name), env.get(name)?.clone()));
    let mut after: Env = super::variables().filter_map(entry).collect();
    env::apply(&mut after, changes);
    after
}

/// Writes GPU masks that show the GPUs of `shown`, in that order. Each method returns `None` if some runtime's
/// own order is not known.
struct GpuMaskWriter<'a> {
    node: &'a Node,
    visible: &'a VisibleGpus,
    shown: &'a [GpuIndex],
    env: &'a Env,
}

impl GpuMaskWriter<'_> {
    /// Rewrites the GPU masks that are already set, for GPUs of one vendor. Frameworks act on which masks are
    /// set, so none is removed, and one is added only if `must_hide` is true.
    fn in_place(&self, must_hide: bool) -> Option<Changes> {
        let vendor = self.visible.vendors(self.node).next()?;
        let lowest = own_mask(vendor);
        let has_lowest = must_hide || self.env.contains_key(lowest);
        let mut changes = Changes::new();
        if has_lowest {
            changes.insert(lowest.into(), Some(self.mask(vendor, &[lowest])?));
        }
        let uppers: &[&str] = match vendor {
            Vendor::Amd => &[HIP, CUDA, ORDINAL],
            _ => &[],
        };
        for &name in uppers.iter().filter(|&&name| self.env.contains_key(name)) {
            let mask = if has_lowest && !self.has_uuids(&[name]) {
                list(0..self.shown.len())
            } else {
                self.mask(vendor, &[name])?
            };
            changes.insert(name.into(), Some(mask));
        }
        if vendor == Vendor::Nvidia {
            changes.insert(CUDA_ORDER.into(), Some("PCI_BUS_ID".into()));
        }
        Some(changes)
    }

    /// Gives each vendor one mask, and unsets the others.
    fn replace(&self, amd: AmdMask) -> Option<Changes> {
        // Slurm writes every vendor's GPU mask. Frameworks fail if the mask of an absent vendor disagrees with
        // the real one.
        let foreign = Vendor::ALL
            .into_iter()
            .filter(|&vendor| !self.node.gpus.iter().any(|gpu| gpu.vendor() == vendor));
        let foreign = foreign.flat_map(|vendor| table(vendor).slurms_masks);
        let mut changes = unset(foreign.copied());
        let mut set = |name: &str, value: Option<String>| changes.insert(name.to_owned(), value);

        let with_nvidia = (self.visible.vendors(self.node)).any(|it| it == Vendor::Nvidia);
        for vendor in self.visible.vendors(self.node) {
            match vendor {
                Vendor::Nvidia => {
                    set(CUDA, Some(self.mask(vendor, &[CUDA])?));
                    set(CUDA_ORDER, Some("PCI_BUS_ID".into()));
                }
                Vendor::Amd => {
                    // ROCm applies its GPU masks on top of each other, so one holds the list and the others are
                    // unset. If there are NVIDIA GPUs too, HIP needs a mask of its own, or it would read
                    // CUDA's.
                    let mask = self.mask(vendor, &[ROCR, HIP])?;
                    let every = list(0..self.shown_of(vendor).count());
                    let (rocr, hip) = match amd {
                        AmdMask::Rocr => (Some(mask), with_nvidia.then_some(every)),
                        AmdMask::Hip => (None, Some(mask)),
                    };
                    set(ROCR, rocr);
                    set(ORDINAL, None);
                    if !with_nvidia {
                        set(CUDA, hip.clone());
                    }
                    set(HIP, hip);
                }
                Vendor::Intel => {
                    set(ZE, Some(self.mask(vendor, &[ZE])?));
                }
            }
        }
        Some(changes)
    }

    fn shown_of(&self, vendor: Vendor) -> impl Iterator<Item = GpuIndex> {
        (self.shown.iter().copied()).filter(move |&gpu| self.node.gpu(gpu).vendor() == vendor)
    }

    fn has_uuids(&self, names: &[&str]) -> bool {
        let mut values = names.iter().filter_map(|&name| self.env.get(name));
        values.any(|mask| mask.trim_start().to_ascii_uppercase().starts_with("GPU-"))
    }

    /// The list for the mask that a vendor's runtime applies first. It has UUIDs if one of the
    /// masks that it `replaces` had, and otherwise numbers in the runtime's own order.
    fn mask(&self, vendor: Vendor, replaces: &[&str]) -> Option<String> {
        if self.has_uuids(replaces) {
            let uuids = self.shown_of(vendor).map(|gpu| self.node.gpu(gpu).uuid());
            return uuids.collect::<Option<Vec<_>>>().map(list);
        }
        let order = runtime_order(self.node, &self.visible.openable, vendor)?;
        let mut position = vec![None; self.node.gpus.len()];
        for (number, gpu) in order.iter().enumerate() {
            position[gpu.0] = Some(number);
        }
        let mask = list(self.shown_of(vendor).filter_map(|gpu| position[gpu.0]));
        if mask.is_empty() && vendor == Vendor::Intel {
            // An empty mask makes Level Zero show every device, so name a device that does not exist.
            return Some(order.len().to_string());
        }
        Some(mask)
    }
}

//! The drivers' accounts of which process uses which GPU.

use std::time::Duration;

use gpu_affinity_core::node::GpuUsage;
use gpu_affinity_core::node::{GpuIndex, Node, Vendor};
use gpu_affinity_core::sys::{Directory, Files, Pid, printable};
use gpu_affinity_core::worker::driver::{OpenDevices, kernel_usage};
use gpu_affinity_services::nvml::{Accounts, NvmlError, Query};

/// NVML takes seconds to start where the GPUs are not in persistence mode.
const NVML_LIMIT: Duration = Duration::from_secs(10);

/// What the GPU drivers say about the processes that use each GPU.
pub struct Drivers {
    nvml: Accounts,
    /// Whether the node has AMD or Intel GPUs, whose use is read from the kernel's files.
    asks_kernel: bool,
    /// Whether the drivers' lists are complete, so that a process that is not listed uses no GPU.
    pub list_all: bool,
    /// Why the lists are not complete, as a clause. Empty if they are complete.
    pub silence: String,
}

impl Drivers {
    /// Asks about every GPU. `openable` are the GPUs that this process can open; the drivers hide the others from
    /// it.
    pub fn ask(files: &Directory, node: &Node, openable: Option<Vec<GpuIndex>>) -> Self {
        Self::ask_about(files, node, openable, |_| true)
    }

    /// Asks NVML only about the GPUs that are `wanted`, since a query can wake an idle GPU.
    pub fn ask_about(
        files: &Directory,
        node: &Node,
        openable: Option<Vec<GpuIndex>>,
        wanted: impl Fn(GpuIndex) -> bool,
    ) -> Self {
        let has = |vendor| node.gpus.iter().any(|gpu| gpu.vendor() == vendor);
        let all: Vec<GpuIndex> = node.gpu_indices().collect();
        let nvml = if has(Vendor::Nvidia) {
            Accounts::ask(&node.gpus, &wanted, "", NVML_LIMIT).and_then(Query::wait)
        } else {
            Ok(Accounts::default())
        };
        let silence = match &nvml {
            Err(NvmlError::Unavailable(_)) => Some("NVML is missing, or does not start".into()),
            Err(error) => Some(printable(&error.to_string())),
            Ok(_) if has(Vendor::Amd) && files.list("sys/class/kfd/kfd/proc").is_err() => {
                Some("AMD's driver has no list of processes".into())
            }
            Ok(_) if openable != Some(all) => Some("this command cannot open every GPU".into()),
            Ok(accounts) if !accounts.unknown.is_empty() => Some(format!(
                "NVML gives an error for GPU {}",
                node.gpu(accounts.unknown[0])
            )),
            // Older Intel drivers keep no accounts, which looks the same as an idle GPU.
            Ok(_) if has(Vendor::Intel) => {
                Some("Intel's driver does not list every process".into())
            }
            Ok(_) => None,
        };
        Self {
            nvml: nvml.unwrap_or_default(),
            asks_kernel: has(Vendor::Amd) || has(Vendor::Intel),
            list_all: silence.is_none(),
            silence: silence.unwrap_or_default(),
        }
    }

    /// What a process holds on each GPU.
    pub fn usage(&self, files: &Directory, node: &Node, pid: Pid) -> Vec<GpuUsage> {
        let mut usage = self.nvml.processes.get(&pid).cloned().unwrap_or_default();
        if self.asks_kernel {
            usage.extend(kernel_usage(
                files,
                node,
                pid,
                &OpenDevices::read(files, pid),
            ));
        }
        usage
    }
}

//! The drivers' accounts of which process holds memory on which GPU.
//!
//! AMD's are in KFD's process list, and Intel's and AMD's in DRM's `fdinfo`. NVIDIA's come only
//! from NVML, which the `services` crate asks.

use std::collections::{BTreeMap, BTreeSet};

use crate::node::{Driver, GpuIndex, GpuUsage, Node, PciAddress};
use crate::sys::{Files, Pid, Process, process};

const KFD: &str = "sys/class/kfd/kfd";
const MIB: u64 = 1 << 20;
/// Less than this is what a runtime puts on every GPU that it counts.
const CONTEXT_BYTES: u64 = 16 * MIB;
/// Less than this may be a context and nothing else.
const WORK_BYTES: u64 = 1024 * MIB;
/// A context that an older CUDA or NCCL leaves on device 0 can take up to this.
const STRAY_BYTES: u64 = 2048 * MIB;
/// On an APU, an older KFD subtracts more than it added, and the figure wraps.
const WRAPPED_BYTES: u64 = 1 << 63;

/// The GPU device files that a process has open.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OpenDevices {
    /// How many are `/dev/nvidiaN`. CUDA opens every GPU that it counts, so they do not tell which one is used.
    pub nvidia: usize,
    /// Whether it has `/dev/kfd` open.
    pub has_kfd: bool,
    /// The render nodes: each descriptor, and its file.
    pub render: Vec<(String, String)>,
}

impl OpenDevices {
    /// Empty for a process that is gone or is another user's.
    pub fn read(files: &dyn Files, pid: Pid) -> Self {
        let mut open = Self::default();
        for descriptor in files.list(&format!("proc/{pid}/fd")).unwrap_or_default() {
            let link = files.link(&format!("proc/{pid}/fd/{descriptor}"));
            let file = link.unwrap_or_default();
            let minor = file.strip_prefix("/dev/nvidia");
            if minor.is_some_and(|minor| minor.parse::<u32>().is_ok()) {
                open.nvidia += 1;
            } else if file.starts_with("/dev/dri/renderD") {
                open.render.push((descriptor, file));
            } else if file == "/dev/kfd" {
                open.has_kfd = true;
            }
        }
        open
    }

    /// Whether a driver may have mapped the process's ordinary memory for a GPU without pinning it.
    /// AMD's and Intel's do, and stop all the process's queues whenever such a page moves.
    pub fn forbid_page_moves(&self) -> bool {
        self.has_kfd || !self.render.is_empty()
    }
}

/// What KFD, or else DRM, says that a process holds.
pub fn kernel_usage(files: &dyn Files, node: &Node, pid: Pid, open: &OpenDevices) -> Vec<GpuUsage> {
    // KFD lists processes by the host's numbers.
    if process::in_pid_namespace(files) {
        return drm_usage(files, node, pid, open);
    }
    let by_kfd = kfd_usage(files, node, pid);
    if by_kfd.is_empty() {
        drm_usage(files, node, pid, open)
    } else {
        by_kfd
    }
}

/// Whether the kernel's driver keeps an account of a process that has these render nodes open.
pub fn kernel_keeps_account(files: &dyn Files, pid: Pid, open: &OpenDevices) -> bool {
    let has_figures = |(descriptor, _): &(String, String)| {
        let text = files.text(&format!("proc/{pid}/fdinfo/{descriptor}"));
        text.is_ok_and(|text| text.contains("drm-total-") || text.contains("drm-memory-"))
    };
    if open.has_kfd && process::in_pid_namespace(files) {
        // DRM's figures may leave out what it has allocated through KFD.
        return false;
    }
    files.list(&format!("{KFD}/proc")).is_ok() || open.render.iter().any(has_figures)
}

fn kfd_usage(files: &dyn Files, node: &Node, pid: Pid) -> Vec<GpuUsage> {
    let process = format!("{KFD}/proc/{pid}");
    if files.list(&process).is_err() {
        return Vec::new();
    }
    let queues = files.list(&format!("{process}/queues")).unwrap_or_default();
    let queued: Vec<String> = queues
        .iter()
        .filter_map(|queue| files.text(&format!("{process}/queues/{queue}/gpuid")).ok())
        .collect();
    let usage = |gpu| {
        let Driver::Amd(Some(kfd)) = &node.gpu(gpu).driver else {
            return None;
        };
        let id = files.text(&format!("{KFD}/topology/nodes/{}/gpu_id", kfd.node));
        let id = id.ok()?;
        let bytes = files.text(&format!("{process}/vram_{id}")).ok();
        // An APU has no memory of its own, so only a queue shows that it is used.
        let bytes = bytes.and_then(|bytes| bytes.parse().ok());
        match bytes.filter(|&bytes| bytes < WRAPPED_BYTES).unwrap_or(0) {
            ..CONTEXT_BYTES if queued.contains(&id) => Some(GpuUsage { gpu, bytes: None }),
            0 => None,
            bytes => Some(GpuUsage {
                gpu,
                bytes: Some(bytes),
            }),
        }
    };
    node.gpu_indices().filter_map(usage).collect()
}

/// The format is the kernel's `Documentation/gpu/drm-usage-stats.rst`.
fn drm_usage(files: &dyn Files, node: &Node, pid: Pid, open: &OpenDevices) -> Vec<GpuUsage> {
    let parent = Process::read(files, pid).map(|process| process.parent);
    let mut clients = BTreeSet::new();
    let mut held: BTreeMap<GpuIndex, u64> = BTreeMap::new();
    for (descriptor, file) in &open.render {
        let fields = drm_fields(files, pid, descriptor);
        let Some(Ok(address)) = fields.get("pdev").map(|text| text.parse::<PciAddress>()) else {
            continue;
        };
        // Duplicated descriptors are one client. A descriptor that was inherited counts only for the parent.
        let client = fields.get("client-id");
        let is_same = |its: BTreeMap<_, _>| {
            ["pdev", "client-id"]
                .iter()
                .all(|&key| its.get(key) == fields.get(key))
        };
        let is_inherited = parent
            .zip(client)
            .is_some_and(|(parent, _)| is_same(drm_fields(files, parent, descriptor)));
        if is_inherited || !clients.insert((address, client.unwrap_or(descriptor).clone())) {
            continue;
        }
        for gpu in node.gpu_indices() {
            let found = node.gpu(gpu);
            let keys = match (&found.driver, found.partition) {
                _ if found.pci.address != address => continue,
                (Driver::Amd(_), Some(_)) if found.device_file().as_ref() != Some(file) => continue,
                (Driver::Intel(_), Some(tile)) => {
                    [format!("total-vram{tile}"), format!("total-local{tile}")]
                }
                (Driver::Intel(_), None) => ["total-vram", "total-local"].map(String::from),
                _ => ["total-vram", "memory-vram"].map(String::from),
            };
            // A card that counts as one GPU goes by its fullest tile.
            let bytes = |wanted: &String| {
                let is_wanted = |key: &str| {
                    key == wanted || key.trim_end_matches(|c: char| c.is_ascii_digit()) == wanted
                };
                let values = fields.iter().filter(|(key, _)| is_wanted(key));
                values.filter_map(|(_, value)| size(value)).max()
            };
            if let Some(bytes @ 1..) = keys.iter().find_map(bytes) {
                let sum = held.entry(gpu).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
    }
    let usage = |(gpu, bytes)| GpuUsage {
        gpu,
        bytes: Some(bytes),
    };
    held.into_iter().map(usage).collect()
}

fn drm_fields(files: &dyn Files, pid: Pid, descriptor: &str) -> BTreeMap<String, String> {
    let text = files
        .text(&format!("proc/{pid}/fdinfo/{descriptor}"))
        .unwrap_or_default();
    let fields = text
        .lines()
        .filter_map(|line| line.strip_prefix("drm-")?.split_once(':'));
    fields
        .map(|(key, value)| (key.into(), value.trim().into()))
        .collect()
}

fn size(text: &str) -> Option<u64> {
    let (number, unit) = match text.split_once(' ') {
        None => (text, 1),
        Some((number, "KiB")) => (number, 1024),
        Some((number, "MiB")) => (number, MIB),
        Some(_) => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(unit)
}

/// The GPUs that a process really uses, in PCI order. Empty if its accounts decide nothing yet.
///
/// Many programs leave a context on device 0, `first`, before or beside their real work. `expected`
/// are the GPUs that its variables or its task point to, if any.
pub fn really_used(
    usage: &[GpuUsage],
    first: Option<GpuIndex>,
    expected: &[GpuIndex],
) -> Vec<GpuIndex> {
    let mut held: BTreeMap<GpuIndex, u64> = BTreeMap::new();
    for usage in usage {
        let bytes = held.entry(usage.gpu).or_default();
        *bytes = usage.bytes.unwrap_or(CONTEXT_BYTES).max(*bytes);
    }
    held.retain(|_, bytes| *bytes >= CONTEXT_BYTES);
    // Beside real work on one GPU, a much smaller amount on another does not count.
    let counted = |held: &BTreeMap<GpuIndex, u64>| {
        let least = match held.values().copied().max().unwrap_or(0) {
            most @ WORK_BYTES.. => WORK_BYTES.min(most / 2).max(most / 16),
            _ => 0,
        };
        BTreeSet::from_iter(held.iter().filter(|it| *it.1 >= least).map(|it| *it.0))
    };
    let mut gpus = counted(&held);
    let unexpected = first.filter(|gpu| !expected.contains(gpu));
    if let Some((_, on_first)) = unexpected.and_then(|gpu| held.remove_entry(&gpu)) {
        let others = counted(&held);
        let is_named = others.iter().any(|gpu| expected.contains(gpu));
        let has_other = !others.is_empty() || !expected.is_empty();
        // A process that works on device 0 may keep a small context on each of the other GPUs. Then device 0
        // is no stray.
        let is_outdone = is_named || others.len() <= 1 || held.values().any(|&it| it >= on_first);
        match on_first {
            ..WORK_BYTES if has_other => gpus = others,
            ..STRAY_BYTES if has_other && is_outdone => gpus = others,
            _ => gpus.extend(others.iter().filter(|gpu| expected.contains(gpu))),
        }
    }
    gpus.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::RenderMinor;
    use crate::worker::fixture::{Tree, amd, gpus, sparse};

    fn held(tree: &Tree, node: &Node) -> Vec<(usize, Option<u64>)> {
        let open = OpenDevices::read(&tree.files(), 7);
        let usage = kernel_usage(&tree.files(), node, 7, &open);
        usage.iter().map(|one| (one.gpu.0, one.bytes)).collect()
    }

    #[test]
    fn a_small_extra_context_decides_nothing() {
        let used = |mib: &[u64], expected: &[usize]| {
            let usage = |(gpu, mib): (usize, &u64)| GpuUsage {
                gpu: GpuIndex(gpu),
                bytes: Some(mib * MIB),
            };
            let usage: Vec<GpuUsage> = mib.iter().enumerate().map(usage).collect();
            really_used(&usage, Some(GpuIndex(0)), &gpus(expected))
        };
        assert_eq!(used(&[500, 0, 30_000], &[]), gpus(&[2]));
        assert_eq!(used(&[1500, 400, 60_000], &[0]), gpus(&[2]));
        assert_eq!(used(&[500, 0, 500], &[]), gpus(&[2]));
        assert_eq!(used(&[500], &[2]), gpus(&[]));
        assert_eq!(used(&[500], &[]), gpus(&[0]));
        assert_eq!(used(&[9000], &[2]), gpus(&[0]));
        assert_eq!(used(&[0, 500], &[2, 3]), gpus(&[1]));
        assert_eq!(used(&[2, 2, 2, 2], &[]), gpus(&[]));
        assert_eq!(used(&[40_000, 9000, 0, 30_000], &[]), gpus(&[0, 1, 3]));
        assert_eq!(used(&[1500, 0, 600], &[2]), gpus(&[2]));
        assert_eq!(used(&[1500, 0, 20_000], &[]), gpus(&[2]));
        assert_eq!(used(&[1100], &[2]), gpus(&[]));
        assert_eq!(used(&[30_000, 0, 600], &[2]), gpus(&[0, 2]));
        assert_eq!(used(&[1500, 300, 300, 300], &[]), gpus(&[0]));
    }

    #[test]
    fn kfd_names_a_gpu_by_its_id_in_memory_or_in_a_queue() {
        let tree = Tree::new();
        for (node, vram) in [
            (4, "0"),
            (5, "4294967296"),
            (6, "18446744073709547520"),
            (7, "0"),
        ] {
            let id = 5000 + node;
            tree.file(
                &format!("{KFD}/topology/nodes/{node}/gpu_id"),
                format!("{id}\n"),
            );
            tree.file(&format!("{KFD}/proc/7/vram_{id}"), format!("{vram}\n"));
        }
        tree.file(&format!("{KFD}/proc/7/queues/0/gpuid"), "5006");
        assert_eq!(held(&tree, &sparse(amd)), [(0, None), (3, Some(4 << 30))]);

        // In a pod, KFD's process 7 is not ours.
        let open = OpenDevices {
            has_kfd: true,
            ..OpenDevices::default()
        };
        assert!(kernel_keeps_account(&tree.files(), 7, &open));
        tree.link("proc/self/ns/pid", "pid:[4026532187]");
        assert_eq!(held(&tree, &sparse(amd)), []);
        assert!(!kernel_keeps_account(&tree.files(), 7, &open));
    }

    #[test]
    fn fdinfo_names_a_card_or_a_tile_and_counts_a_client_once() {
        let tree = Tree::new();
        let open = |descriptor: u32, file: &str, info: &str| {
            tree.link(&format!("proc/7/fd/{descriptor}"), file);
            tree.file(&format!("proc/7/fdinfo/{descriptor}"), info);
        };
        let xe = "pos:\t0\ndrm-driver:\txe\ndrm-client-id:\t3\ndrm-pdev:\t0000:10:00.0\n\
            drm-total-system:\t9 MiB\ndrm-total-vram0:\t0\ndrm-total-vram1:\t23992 KiB\n";
        open(3, "/dev/dri/renderD128", xe);
        open(4, "/dev/dri/renderD128", xe);
        let amdgpu = "drm-pdev:\t0000:40:00.0\ndrm-client-id:\t9\ndrm-memory-vram:\t2048 KiB\n";
        open(5, "/dev/dri/renderD129", amdgpu);
        open(6, "/dev/nvidia3", "");
        open(7, "/dev/nvidiactl", "");
        let mut node = sparse(amd);
        for tile in 0..2 {
            node.gpus[tile].pci.address = node.gpus[0].pci.address;
            node.gpus[tile].partition = Some(tile as u32);
            node.gpus[tile].driver = Driver::Intel(Some(RenderMinor(128)));
        }
        let (on_tile, on_card) = (Some(23_992 * 1024), Some(2 * MIB));
        assert_eq!(held(&tree, &node), [(1, on_tile), (3, on_card)]);
        node.merge_intel_tiles();
        assert_eq!(held(&tree, &node), [(0, on_tile), (2, on_card)]);
        assert_eq!(OpenDevices::read(&tree.files(), 7).nvidia, 1);

        // As a data loader, it has the first client from its parent, process 6.
        tree.file(
            "proc/7/task/7/stat",
            format!("7 (loader) S{}", " 6".repeat(49)),
        );
        tree.file("proc/6/fdinfo/3", xe);
        tree.file("proc/6/fdinfo/4", xe);
        tree.file("proc/6/fdinfo/5", amdgpu.replace("\t9", "\t8"));
        assert_eq!(held(&tree, &node), [(2, on_card)]);
    }
}

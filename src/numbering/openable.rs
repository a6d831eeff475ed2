//! The GPUs that a runtime counts over: those that the process can open.

use std::collections::BTreeSet;
use std::fs;

use crate::node::{Driver, GpuIndex, Node};
use rustix::fs::{Access, access};

/// The GPUs that this process can open. `None` if that cannot be told, since then no runtime's
/// numbers can be followed.
pub fn openable(node: &Node) -> Option<Vec<GpuIndex>> {
    openable_by(
        node,
        |path| access(path, Access::READ_OK | Access::WRITE_OK).is_ok(),
        nvidia_files,
    )
}

fn nvidia_files() -> Vec<String> {
    let is_gpu = |path: &String| {
        path.strip_prefix("/dev/nvidia")
            .is_some_and(|minor| minor.parse::<u32>().is_ok())
    };
    let entries = fs::read_dir("/dev").into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path().display().to_string())
        .filter(is_gpu)
        .collect()
}

fn openable_by(
    node: &Node,
    can_open: impl Fn(&str) -> bool,
    nvidia_files: impl FnOnce() -> Vec<String>,
) -> Option<Vec<GpuIndex>> {
    let mut openable = Vec::new();
    // The NVIDIA GPUs whose device file is not known.
    let mut unread = Vec::new();
    let mut known_files = BTreeSet::new();
    for gpu in node.gpu_indices() {
        match (node.gpu(gpu).device_file(), &node.gpu(gpu).driver) {
            (Some(path), _) => {
                if can_open(&path) {
                    openable.push(gpu);
                }
                known_files.insert(path);
            }
            // KFD hides a GPU that the device cgroup denies.
            (None, Driver::Amd(None)) => {}
            (None, Driver::Nvidia { .. }) => unread.push(gpu),
            (None, _) => return None,
        }
    }
    if unread.is_empty() {
        return Some(openable);
    }
    // The GPUs that the driver did not describe must own the remaining device files. They cannot be told apart,
    // so the answer is known only if all of those files open, or none.
    let spare: Vec<String> = nvidia_files()
        .into_iter()
        .filter(|path| !known_files.contains(path))
        .collect();
    match spare.iter().filter(|path| can_open(path)).count() {
        0 => {}
        open if open == spare.len() && open >= unread.len() => openable.extend(unread),
        _ => return None,
    }
    openable.sort_unstable();
    Some(openable)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::{DeviceMinor, Gpu, Pci};

    /// What a process that can open the `allowed` ones of `/dev/nvidia0` to `/dev/nvidia3` has.
    fn openable(minors: [Option<u32>; 4], allowed: &str) -> Option<Vec<usize>> {
        let gpu = |minor: Option<u32>| Gpu {
            pci: Pci::default(),
            partition: None,
            driver: Driver::Nvidia {
                minor: minor.map(DeviceMinor),
                uuid: None,
                model: None,
            },
            slice: None,
        };
        let node = Node {
            cores: Vec::new(),
            numa: Vec::new(),
            gpus: minors.map(gpu).into(),
            nics: Vec::new(),
        };
        let can_open = |path: &str| allowed.chars().any(|minor| path.ends_with(minor));
        let files = || (0..4).map(|minor| format!("/dev/nvidia{minor}")).collect();
        let gpus = openable_by(&node, can_open, files)?;
        Some(gpus.into_iter().map(|gpu| gpu.0).collect())
    }

    #[test]
    fn a_gpu_of_unknown_minor_has_the_file_that_no_other_has() {
        let minors = [Some(2), None, Some(0), Some(1)];
        assert_eq!(openable(minors, "01"), Some(vec![2, 3]));
        assert_eq!(openable(minors, "03"), Some(vec![1, 2]));
    }

    #[test]
    fn several_are_known_only_if_all_or_none_of_their_files_open() {
        let minors = [None, None, Some(0), Some(1)];
        assert_eq!(openable(minors, "0"), Some(vec![2]));
        assert_eq!(openable(minors, "123"), Some(vec![0, 1, 3]));
        assert_eq!(openable(minors, "012"), None);
        assert_eq!(openable([None; 4], "0123"), Some(vec![0, 1, 2, 3]));
    }
}

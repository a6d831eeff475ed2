//! Writes a description in the kernel's formats.

mod cpu;
mod gpu;
mod kfd;
mod nic;
mod pci;

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Machine;
pub use cpu::write as write_cpus;

pub fn write_devices(machine: &Machine, tree: &Tree) {
    pci::write(machine, tree);
    gpu::write(machine, tree);
    kfd::write(machine, tree);
    nic::write(machine, tree);
}

/// The root directory. Paths are relative to it, and their parents are made as needed.
pub struct Tree<'a>(pub &'a Path);

impl Tree<'_> {
    fn dir(&self, path: &str) -> PathBuf {
        let dir = self.0.join(path);
        fs::create_dir_all(&dir).unwrap_or_else(|error| panic!("{path}: {error}"));
        dir
    }

    fn bytes(&self, dir: &str, name: &str, content: &[u8]) {
        fs::write(self.0.join(dir).join(name), content)
            .or_else(|_| fs::write(self.dir(dir).join(name), content))
            .unwrap_or_else(|error| panic!("{dir}/{name}: {error}"));
    }

    fn text(&self, dir: &str, name: &str, line: impl Display) {
        self.bytes(dir, name, format!("{line}\n").as_bytes());
    }

    /// A relative link, which like the kernel's always names its target's last component.
    fn link(&self, dir: &str, name: &str, target: &str) {
        let from: Vec<&str> = dir.split('/').collect();
        let to: Vec<&str> = target.split('/').collect();
        let shared = from
            .iter()
            .zip(&to[..to.len() - 1])
            .take_while(|(a, b)| a == b)
            .count();
        let relative = "../".repeat(from.len() - shared) + &to[shared..].join("/");
        self.dir(target);
        std::os::unix::fs::symlink(relative, self.dir(dir).join(name))
            .unwrap_or_else(|error| panic!("{dir}/{name}: {error}"));
    }

    /// Makes `parent/class/name`, lists it in `sys/class`, and returns its path.
    fn class_device(&self, parent: &str, class: &str, name: &str) -> String {
        let dir = format!("{parent}/{class}/{name}");
        self.link(&format!("sys/class/{class}"), name, &dir);
        self.link(&dir, "device", parent);
        dir
    }
}

//! Small machines, and their trees as the checks see them.

use std::fs;
use std::path::PathBuf;

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_core::config::Site;
use gpu_affinity_core::health::{self, HealthFinding, HealthReport, Rules};
use gpu_affinity_core::node::Reader;
use gpu_affinity_testkit::{CpuVendor, Cpus, Machine, Slot, nvidia};
use tempfile::TempDir;

/// A one-socket server with a root port for each slot. The first cards are 0000:01:00.0 and 0000:02:00.0.
pub fn server(vendor: CpuVendor, slots: impl IntoIterator<Item = Slot>) -> Machine {
    let cpus = Cpus {
        vendor,
        cores_per_numa: 1,
        ..Cpus::default()
    };
    Machine::new(cpus).host_bridge("0000:00", Some(0), slots)
}

/// Two NVIDIA cards in groups of this type.
pub fn pair(vendor: CpuVendor, group: &str) -> Machine {
    server(vendor, [nvidia(0), nvidia(1)]).iommu(group)
}

/// A machine's tree, with an empty kernel log and `nvidia_peermem` loaded.
pub struct Tree(pub TempDir);

impl Tree {
    pub fn of(machine: &Machine) -> Self {
        (Self(machine.tree()).with("dev/kmsg", "")).with("sys/module/nvidia_peermem/version", "550")
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn with(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
        self
    }

    pub fn without(self, path: &str) -> Self {
        fs::remove_file(self.path(path)).unwrap();
        self
    }

    pub fn host(&self) -> Reader {
        Reader::new(self.path(""))
    }

    pub fn report(&self, toml: &str) -> HealthReport {
        let site = Site::parse(toml).unwrap();
        let evidence = health::gather(&self.host(), &site, Rules::CURRENT).unwrap();
        health::judge(&evidence, &site.prolog)
    }

    /// `refuse iommu-peers, note acs-unknown`, or nothing.
    pub fn summary(&self) -> String {
        summary(&self.report(""))
    }

    pub fn finding(&self, check: HealthCheck) -> HealthFinding {
        let mut findings = self.report("").findings.into_iter();
        findings.find(|it| it.check == check).expect("the finding")
    }
}

pub fn summary(report: &HealthReport) -> String {
    let line = |it: &HealthFinding| format!("{} {}", it.level, it.check);
    report
        .findings
        .iter()
        .map(line)
        .collect::<Vec<_>>()
        .join(", ")
}

pub fn devices(finding: &HealthFinding) -> Vec<String> {
    finding.devices.iter().map(ToString::to_string).collect()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

//! Compares a node's lines in slurm.conf and gres.conf with the machine.
//!
//! `layout`, `gres` and `devices` work out what Slurm makes of the lines. `acceptance` then says
//! whether Slurm takes the node into service, and `nearness` whether its jobs get the right GPUs
//! and cores.

pub mod acceptance;
pub mod devices;
pub mod gres;
pub mod layout;
pub mod nearness;

use std::path::Path;

use gpu_affinity_core::node::{Gpu, Node};
use gpu_affinity_core::sys::CpuSet;

use super::cluster::{Cluster, ConfRecord};
use super::finding::{Diagnosis, DoctorCheck, USE_LINES};
use super::release::{self, Release};
use devices::Device;
use gres::{Declared, Gres};
use layout::{Geometry, Layout, SocketKind};

/// The machine, as one node of the cluster under one Slurm release.
pub struct Host<'a> {
    pub cluster: &'a Cluster,
    /// Its `NodeName=` line.
    pub record: ConfRecord<'a>,
    /// The machine with the TOML's corrections.
    pub machine: &'a Node,
    /// The machine without those corrections, as Slurm detects it.
    pub firmware: &'a Node,
    pub release: Release,
    /// Whether doctor runs on this machine, and so can see its `/dev` and its installed Slurm.
    pub is_live: bool,
}

impl<'a> Host<'a> {
    /// The node's own `Parameters=`, where the release has them.
    pub fn own_parameters(&self) -> &'a str {
        if self.release < release::NODE_PARAMETERS {
            return "";
        }
        self.record.get("Parameters").unwrap_or("")
    }

    pub fn cluster_parameters(&self) -> &'a str {
        self.cluster.value("SlurmdParameters").unwrap_or("")
    }

    fn parameters(&self) -> String {
        format!("{},{}", self.cluster_parameters(), self.own_parameters()).to_lowercase()
    }

    /// Whether Slurm believes slurm.conf over the hardware.
    pub fn overrides_hardware(&self) -> bool {
        self.parameters().contains("config_override")
    }

    /// The node's cores under today's settings, or why they cannot be told.
    pub fn layout(&self) -> Result<Layout, String> {
        let place = self.cluster.place(self.record.line);
        let declared = Geometry::declared(&self.record);
        let declared = declared.ok_or(format!("{place} has more CPUs than any machine"))?;
        let kind = SocketKind::named_in(&self.parameters());
        match layout::crossed_sockets(self.machine) {
            Some(why) if kind == SocketKind::Numa => Err(format!(
                "slurmd cannot follow numa_node_as_socket here: {why}"
            )),
            _ => Ok(Layout::new(self, declared, kind)),
        }
    }

    /// Whether a job may get a part of the node. A node in no partition counts as shared if Slurm allocates cores.
    pub fn is_shared(&self) -> bool {
        !self.cluster.sharing_partitions(self.release).is_empty()
            || (self.cluster.partitions().is_empty() && self.cluster.allocates_cores(self.release))
    }

    /// `RestrictedCoresPerGPU=`, or 0.
    pub fn restricted_cores(&self) -> u32 {
        self.record.number("RestrictedCoresPerGPU").unwrap_or(0)
    }

    /// Whether Slurm has this plugin file. `None` if the plugins of this release were not found.
    pub fn has_plugin(&self, name: &str) -> Option<bool> {
        let directories = || self.cluster.plugin_directories();
        let is_of_release = |directory: &Path| {
            release::of_plugin(&directory.join("gpu_generic.so")) == Ok(vec![self.release])
        };
        let sees_nodes_plugins = self.is_live || self.cluster.value("PluginDir").is_some();
        if !sees_nodes_plugins || !directories().any(is_of_release) {
            return None;
        }
        Some(directories().any(|directory| directory.join(name).exists()))
    }

    /// Slurm's cores on a GPU's NUMA nodes. Empty if those are unknown.
    pub fn near(&self, layout: &Layout, gpu: &Gpu) -> CpuSet {
        layout.cores_of(&self.machine.cpus_of(&gpu.pci.numa))
    }

    /// The CPUs that the kernel calls local to a GPU, which is all of them where it does not know.
    pub fn firmware_cpus(&self, gpu: &Gpu) -> CpuSet {
        let mut gpus = self.firmware.gpus.iter();
        match gpus.find(|it| it.pci.address == gpu.pci.address) {
            Some(same) if !same.pci.numa.is_empty() => self.firmware.cpus_of(&same.pci.numa),
            _ => self.firmware.cpus(),
        }
    }

    /// Whether the machine shows which device file is which GPU.
    pub fn shows_device_files(&self) -> bool {
        let gpus = &self.machine.gpus;
        gpus.iter().all(|gpu| gpu.device_file().is_some())
    }
}

/// A node's GPUs under one set of configuration lines: the current ones, or ones that doctor may suggest.
pub struct Setup<'h, 'a> {
    pub host: &'h Host<'a>,
    pub layout: &'h Layout,
    pub declared: &'h [Declared<'a>],
    pub gres: &'h Gres<'a>,
    pub devices: Vec<Device<'a>>,
    /// Whether a device cgroup hides other jobs' GPUs.
    pub is_confined: bool,
}

impl<'h, 'a> Setup<'h, 'a> {
    pub fn new(
        host: &'h Host<'a>,
        layout: &'h Layout,
        declared: &'h [Declared<'a>],
        gres: &'h Gres<'a>,
    ) -> Self {
        Self {
            host,
            layout,
            declared,
            gres,
            devices: devices::reported(host, layout, declared, gres),
            is_confined: host.cluster.constrains("ConstrainDevices"),
        }
    }

    /// Whether GPUs are cut into MIG instances, which only NVML can list.
    pub fn has_mig(&self) -> bool {
        // A profile is named like 1g.10gb.
        let is_profile = |kind: &str| kind.contains("g.") && kind.contains("gb");
        let mut files = self.gres.listed.iter().flat_map(|listed| &listed.files);
        self.declared
            .iter()
            .any(|it| it.kind.is_some_and(is_profile))
            || files.any(|file| file.contains("nvidia-caps"))
    }

    /// The `AutoDetect` method through which Slurm names this node's GPUs by UUID, if it does.
    pub fn source_of_uuids(&self) -> Option<&'static str> {
        let way = devices::Detected::of(self.host, self.gres.detection).by?;
        let has_uuids = ["nvml", "nvidia"].contains(&way);
        if has_uuids && self.gres.asks_for_uuids(self.host.release) {
            Some(way)
        } else {
            None
        }
    }

    /// What is wrong with the GPUs' lines. `best` is the finest layout that Slurm could be given.
    pub fn findings(&self, best: &Layout) -> Vec<Diagnosis> {
        if let Some(finding) = acceptance::of_list(self) {
            return vec![finding];
        }
        let cores = acceptance::of_cores(self).or_else(|| nearness::of_cores(self, best));
        let findings = [
            acceptance::idle_detection(self),
            nearness::of_order(self),
            cores,
        ];
        findings.into_iter().flatten().collect()
    }
}

pub fn check(host: &Host) -> Vec<Diagnosis> {
    let layout = match host.layout() {
        Ok(layout) => layout,
        Err(why) => {
            return vec![Diagnosis::fault(
                DoctorCheck::Sockets,
                why,
                "compare with `slurmd -C`",
            )];
        }
    };
    let declared = gres::declared(&host.record);
    let gres = Gres::of(host);
    let setup = Setup::new(host, &layout, &declared, &gres);
    let mut findings = Vec::from_iter(acceptance::of_sockets(host, &layout));
    if declared.is_empty() {
        let message = format!(
            "slurm.conf gives {} no GPU in Gres=. Where no node has one, auto steers whatever process opens a GPU, \
             and near and strict place a job that holds the whole node. With Gres=, jobs could ask for GPUs, and be placed on a part of the node",
            host.cluster.name
        );
        findings.push(Diagnosis::advice(DoctorCheck::GresConf, message, USE_LINES));
        return findings;
    }
    if !host.cluster.lists("GresTypes", "gpu") {
        let message = "GresTypes= in slurm.conf lacks gpu, so no job can ask for one";
        findings.push(Diagnosis::fault(DoctorCheck::GresConf, message, USE_LINES));
    }
    findings.extend(setup.findings(&nearness::best_layout(host, &layout)));
    if acceptance::of_list(&setup).is_none() {
        findings.extend(acceptance::of_restriction(&setup, host.restricted_cores()));
    }
    findings.extend(nearness::blind_spots(&setup));
    findings
}

/// Each GPU's device file, by GRES index, if each index is one whole GPU.
pub fn device_files(host: &Host) -> Option<Vec<String>> {
    let layout = host.layout().ok()?;
    let declared = gres::declared(&host.record);
    let gres = Gres::of(host);
    let setup = Setup::new(host, &layout, &declared, &gres);
    let file = |it: &Device| it.gpu.and_then(Gpu::device_file).unwrap_or(it.file.clone());
    if setup.has_mig() {
        return None;
    }
    Some(setup.devices.iter().map(file).collect())
}

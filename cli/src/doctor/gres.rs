//! Compares gres.conf with the machine.

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::node::{Driver, Gpu, Node, Vendor};

use super::cluster::{Cluster, field};
use super::cores::{Cores, whole_sockets};
use super::finding::{Check, Finding};
use super::hostlist;
use super::release::Release;

/// From here on, slurmctld invalidates a node whose `Cores=` cut a socket.
const WHOLE_SOCKETS_ONLY: Release = Release(24, 11);
const USE_LINES: &str = "use the lines below";

/// This node's part of gres.conf.
pub struct Gres<'a> {
    /// In lower case, unless off.
    pub autodetect: Option<String>,
    /// Each GPU's device file, and the line that lists it, in the file's order.
    pub files: Vec<(String, &'a String)>,
    /// Some line gives one GRES several files, as MIG has.
    pub multiple_files: bool,
}

impl<'a> Gres<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let applies =
            |line: &&String| field(line, "NodeName").is_none_or(|it| cluster.is_named_in(it));
        let lines = cluster.gres.iter().filter(applies);
        // A node's own setting beats the global one, wherever it stands.
        let detecting = lines
            .clone()
            .filter(|line| field(line, "AutoDetect").is_some());
        let detecting = detecting.max_by_key(|line| field(line, "NodeName").is_some());
        let autodetect = detecting
            .and_then(|line| field(line, "AutoDetect"))
            .map(str::to_lowercase);
        let gpus = lines.filter(|line| field(line, "Name") == Some("gpu"));
        let files = |line: &'a String| {
            let list = field(line, "File").or(field(line, "Files")).unwrap_or("");
            hostlist::expand(list)
                .into_iter()
                .map(move |file| (file, line))
        };
        Self {
            autodetect: autodetect.filter(|how| how != "off"),
            files: gpus.clone().flat_map(files).collect(),
            multiple_files: gpus
                .clone()
                .any(|line| field(line, "MultipleFiles").is_some()),
        }
    }

    pub fn line_of(&self, gpu: &Gpu) -> Option<&'a String> {
        let file = gpu.device_file()?;
        self.files
            .iter()
            .find(|(listed, _)| *listed == file)
            .map(|(_, line)| *line)
    }

    /// Whether Slurm finds the GPUs by itself, in the runtime's order.
    pub fn detects_well(&self, node: &Node) -> bool {
        self.autodetect.is_some() && self.order(node) == device_files(runtime_order(node))
    }

    /// The device files, by GRES index.
    fn order(&self, node: &Node) -> Vec<String> {
        let mut detected = device_files(node.gpus.iter());
        match self.autodetect.as_deref() {
            None => return self.files.iter().map(|(file, _)| file.clone()).collect(),
            Some("nvidia") => detected.sort_by_key(|file| (file.len(), file.clone())),
            Some(_) => {}
        }
        detected
    }
}

/// The GPUs as their runtime counts them when it can open them all: ROCm by KFD, others by PCI.
pub fn runtime_order(node: &Node) -> Vec<&Gpu> {
    let mut gpus: Vec<&Gpu> = node.gpus.iter().collect();
    gpus.sort_by_key(|gpu| match &gpu.driver {
        Driver::Amd(kfd) => kfd.as_ref().map(|kfd| kfd.node),
        _ => None,
    });
    // An Intel card's tiles share one device file, and are one GRES.
    gpus.dedup_by(|a, b| a.vendor() == Vendor::Intel && a.pci.address == b.pci.address);
    gpus
}

fn device_files<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> Vec<String> {
    let mut files: Vec<String> = gpus.into_iter().filter_map(Gpu::device_file).collect();
    files.dedup();
    files
}

pub fn check(cluster: &Cluster, node: &Node, release: Option<Release>) -> Vec<Finding> {
    let gres = Gres::of(cluster);
    let unlocated: Vec<String> = node
        .gpus
        .iter()
        .filter(|gpu| gpu.pci.numa.is_empty())
        .map(Gpu::to_string)
        .collect();
    if !unlocated.is_empty() {
        let unknown = Finding::advice(
            Check::Locality,
            format!(
                "the firmware does not say which cores are near {}",
                unlocated.join(", ")
            ),
            "give their NUMA nodes under [devices] in the TOML; `gpu-affinity import` can print them",
        );
        return order(cluster, node, &gres)
            .into_iter()
            .chain([unknown])
            .collect();
    }
    order(cluster, node, &gres)
        .into_iter()
        .chain(cores(cluster, node, &gres, release))
        .collect()
}

fn order(cluster: &Cluster, node: &Node, gres: &Gres) -> Option<Finding> {
    let (listed, runtime) = (gres.order(node), device_files(runtime_order(node)));
    // Inside a job KFD hides the other GPUs, and a MIG instance's number is not its GPU's.
    if gres.multiple_files || node.gpus.iter().any(|gpu| gpu.device_file().is_none()) {
        return None;
    }
    if listed.is_empty() {
        let message = format!(
            "gres.conf lists no device file for the GPUs of {}",
            cluster.name
        );
        return Some(Finding::fault(Check::GresOrder, message, USE_LINES));
    }
    if let Some(stranger) = listed.iter().find(|file| !runtime.contains(file)) {
        let message = format!(
            "gres.conf lists {stranger}, which is not a GPU of {}",
            cluster.name
        );
        return Some(Finding::fault(Check::GresOrder, message, USE_LINES));
    }
    let confined = cluster.constrains("ConstrainDevices");
    // Under a device cgroup a GPU that is left out shifts no task's numbers.
    let runtime = runtime
        .iter()
        .filter(|file| !confined || listed.contains(file));
    let (index, (slurm, runtime)) = listed
        .iter()
        .zip(runtime)
        .enumerate()
        .find(|(_, (a, b))| a != b)?;
    let message = format!("Slurm's GPU {index} is {slurm}, but the runtime's is {runtime}");
    Some(match confined {
        true => Finding::advice(
            Check::GresOrder,
            format!("{message}, so SLURM_JOB_GPUS and --gpu-bind's maps count in another order"),
            USE_LINES,
        ),
        false => Finding::fault(
            Check::GresOrder,
            format!("{message}; without ConstrainDevices, a job is pointed at another job's GPU"),
            USE_LINES,
        ),
    })
}

/// The worst thing to say of `Cores=`, for the first GPU that has it.
fn cores(cluster: &Cluster, node: &Node, gres: &Gres, release: Option<Release>) -> Option<Finding> {
    let cores = Cores::of(node);
    let per_socket = cores.per_socket(cluster);
    let judge = |gpu: &Gpu| {
        let (file, near) = (gpu.device_file()?, cores.near(gpu));
        let fault = |why: String| Some(Finding::fault(Check::GresCores, why, USE_LINES));
        let advice = |why: String| Some(Finding::advice(Check::GresCores, why, USE_LINES));
        let line = gres.line_of(gpu);
        let stated = match line.and_then(|line| field(line, "Cores").or(field(line, "CPUs"))) {
            Some(list) => match list.parse::<CpuSet>() {
                Ok(stated) => stated,
                Err(error) => return fault(format!("{file}: Cores=: {error}")),
            },
            None if gres.autodetect.is_some() => whole_sockets(&near, per_socket),
            None if line.is_none() || near == cores.all() => return None,
            None => return advice(format!("{file} has no Cores=, so its jobs get any cores")),
        };
        let whole = whole_sockets(&stated, per_socket);
        if !stated.is_subset(&cores.all()) || !stated.intersects(&near) {
            fault(format!(
                "{file} has Cores={stated}, but in Slurm's numbering it is near {near}"
            ))
        } else if whole != stated && release >= Some(WHOLE_SOCKETS_ONLY) {
            fault(format!(
                "{file} has Cores={stated}, part of a socket, which invalidates the node"
            ))
        } else if !whole.is_subset(&near) {
            advice(format!(
                "{file} is near cores {near}, but Slurm gives its jobs any of {whole}"
            ))
        } else {
            None
        }
    };
    node.gpus
        .iter()
        .filter_map(judge)
        .min_by_key(|finding| finding.level)
}

//! Whether Slurm's settings let the plugin do what the site asks of it.

use gpu_affinity_core::config::{Arguments, Mode, Settings, Site};
use gpu_affinity_core::slurm::plugstack::Plugstack;

use super::cluster::Cluster;
use super::finding::{Diagnosis, DoctorCheck};
use super::install;
use super::node::Host;

/// Advice for a site where Slurm confines less than it could: what the plugin does there, and what it could do.
pub fn confinement(cluster: &Cluster, stack: &Plugstack) -> Vec<Diagnosis> {
    let remedy = |setting: &str| {
        if cluster.lists("TaskPlugin", "cgroup") {
            format!("set {setting}=yes in cgroup.conf")
        } else {
            format!(
                "set TaskPlugin=task/cgroup,task/affinity in slurm.conf, and {setting}=yes in cgroup.conf"
            )
        }
    };
    let mut findings = Vec::new();
    match (cluster.constrains("ConstrainCores"), cluster.lists("TaskPlugin", "affinity")) {
        (true, true) => {}
        (true, false) => findings.push(Diagnosis::advice(
            DoctorCheck::Confinement,
            "without task/affinity, Slurm ignores --cpu-bind and --mem-bind, and binds no task itself",
            "set TaskPlugin=task/cgroup,task/affinity in slurm.conf",
        )),
        (false, true) => findings.push(Diagnosis::advice(
            DoctorCheck::Confinement,
            "no cpuset confines a step. Under auto it stays on the cores that Slurm bound it to, and near and strict \
             look further only in a job that holds the whole node. With a cpuset, any step could trade far cores for its job's near ones",
            remedy("ConstrainCores"),
        )),
        (false, false) => findings.push(Diagnosis::advice(
            DoctorCheck::Confinement,
            "nothing confines a step to CPUs. auto steers each GPU's threads to near ones, and near and strict \
             place a job that holds the whole node. With a cpuset they would place the others too, and auto would bind srun's tasks",
            remedy("ConstrainCores"),
        )),
    }
    if !cluster.constrains("ConstrainDevices") {
        findings.push(Diagnosis::advice(
            DoctorCheck::Confinement,
            "no device cgroup confines a job, so only gres.conf's order says which GPUs are its own",
            remedy("ConstrainDevices"),
        ));
        if stack.entries.iter().any(install::is_pyxis) {
            findings.push(Diagnosis::advice(
                DoctorCheck::Pyxis,
                "pyxis is loaded and no device cgroup confines a job, so a container may hold other GPUs than its job's, and count them differently",
                remedy("ConstrainDevices")));
        }
    }
    findings
}

/// Reports `strict` as the default on a shared node. Slurm may give a job no near core there, and the plugin would
/// then refuse a job that never asked for `strict`.
pub fn strict_on_shared(host: &Host, arguments: &Arguments, site: &Site) -> Option<Diagnosis> {
    let machine = host.machine;
    let all_near =
        (machine.gpus.iter()).all(|gpu| machine.cpus_of(&gpu.pci.numa) == machine.cpus());
    if arguments.disable || all_near {
        return None;
    }
    let mut names = host.cluster.sharing_partitions(host.release);
    names.retain(|&name| {
        let words = site.partitions.get(name).and_then(|it| it.spec());
        Settings::resolve(arguments, words, None).mode == Mode::Strict
    });
    if names.is_empty() {
        return None;
    }
    Some(Diagnosis::fault(
        DoctorCheck::StrictShared,
        format!(
            "strict is the default in partition {}, where jobs share this node; \
                 one that Slurm gives far cores is refused",
            names.join(", ")
        ),
        "say near there, which places as strict does where it can, and never refuses",
    ))
}

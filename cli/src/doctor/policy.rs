//! Whether Slurm's settings let the plugin do what the site asks of it.

use gpu_affinity_core::config::{Arguments, Mode, Site};
use gpu_affinity_core::node::Node;

use super::cluster::{Cluster, field};
use super::finding::{Check, Finding};

/// The plugin moves a task only among CPUs that Slurm marks as the step's.
pub fn confinement(cluster: &Cluster) -> Vec<Finding> {
    let remedy = |setting: &str| match cluster.lists("TaskPlugin", "cgroup") {
        true => format!("set {setting}=yes in cgroup.conf"),
        false => format!(
            "set TaskPlugin=task/cgroup,task/affinity in slurm.conf, and {setting}=yes in cgroup.conf"
        ),
    };
    let mut findings = Vec::new();
    match (cluster.constrains("ConstrainCores"), cluster.lists("TaskPlugin", "affinity")) {
        (true, true) => {}
        (true, false) => findings.push(Finding::advice(
            Check::Confinement,
            "without task/affinity, Slurm ignores --cpu-bind and --mem-bind, and binds no task itself",
            "set TaskPlugin=task/cgroup,task/affinity in slurm.conf",
        )),
        (false, true) => findings.push(Finding::advice(
            Check::Confinement,
            "no cpuset confines a step, so it cannot trade far cores for its job's near ones",
            remedy("ConstrainCores"),
        )),
        (false, false) => findings.push(Finding::fault(
            Check::Confinement,
            "neither a cpuset nor task/affinity marks a step's CPUs, so the plugin leaves them alone",
            remedy("ConstrainCores"),
        )),
    }
    if !cluster.constrains("ConstrainDevices") {
        findings.push(Finding::advice(
            Check::Confinement,
            "no device cgroup confines a job, so only gres.conf's order says which GPUs are its own",
            remedy("ConstrainDevices"),
        ));
    }
    findings
}

/// On a shared node Slurm may give a job no near core, and `strict` then fails a job that never asked.
pub fn strict_on_shared(
    cluster: &Cluster,
    node: &Node,
    arguments: &Arguments,
    site: &Site,
) -> Option<Finding> {
    let all_near = node
        .gpus
        .iter()
        .all(|gpu| node.cpus_of(&gpu.pci.numa) == node.cpus());
    if arguments.disable || all_near || cluster.lists("SelectType", "linear") {
        return None;
    }
    let partitions = cluster.partitions();
    let is_shared = |line: &&String| {
        let says = |key, word| field(line, key).is_some_and(|it| it.eq_ignore_ascii_case(word));
        !(says("OverSubscribe", "EXCLUSIVE") || says("Shared", "EXCLUSIVE"))
    };
    let is_strict = |name: &&str| {
        arguments
            .resolve(site.partitions.get(*name), None)
            .policy
            .mode
            == Mode::Strict
    };
    let names = partitions
        .iter()
        .filter(is_shared)
        .filter_map(|line| field(line, "PartitionName"));
    let names: Vec<&str> = names.filter(is_strict).collect();
    (!names.is_empty()).then(|| {
        Finding::fault(
            Check::StrictShared,
            format!(
                "strict is the default in partition {}, where jobs share this node; \
                 one that Slurm gives far cores is refused",
                names.join(", ")
            ),
            "use default=auto, and strict only for OverSubscribe=EXCLUSIVE partitions, in the TOML",
        )
    })
}

/// A misspelt partition's words would silently never apply.
pub fn unknown_partitions(cluster: &Cluster, site: &Site) -> Vec<Finding> {
    let known: Vec<&str> = cluster
        .slurm
        .iter()
        .filter_map(|it| field(it, "PartitionName"))
        .collect();
    let unknown = site
        .partitions
        .keys()
        .filter(|name| !known.contains(&name.as_str()));
    let finding = |name| {
        let message = format!("[partitions] names {name:?}, which slurm.conf does not");
        Finding::advice(
            Check::Toml,
            message,
            format!("the partitions are: {}", known.join(", ")),
        )
    };
    unknown.map(finding).collect()
}

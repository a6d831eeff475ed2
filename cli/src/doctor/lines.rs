//! The slurm.conf and gres.conf lines that make this node's allocations GPU-local.
//!
//! Slurm matches cores to GPUs by socket only, so each NUMA node is declared a socket.

use gpu_affinity_core::node::Node;

use super::cluster::{Cluster, field};
use super::cores::{Cores, whole_sockets};
use super::gres::{Gres, runtime_order};
use super::release::Release;

/// The first release with `ENFORCE_BINDING_GRES`.
const ENFORCES_BY_DEFAULT: Release = Release(23, 11);

/// The lines, or why there can be none.
pub fn suggest(cluster: &Cluster, node: &Node, release: Option<Release>) -> Result<String, String> {
    if node.gpus.is_empty() {
        return Err(format!("{} has no GPU", cluster.name));
    }
    let cores = Cores::of(node);
    let now = cores.per_socket(cluster);
    let fits = |size| {
        node.gpus
            .iter()
            .all(|gpu| whole_sockets(&cores.near(gpu), size) == cores.near(gpu))
    };
    let mut text = String::new();
    let mut slurm = Vec::new();
    let per_socket = match cores.per_numa_node() {
        _ if fits(now) => now,
        Some(size) => {
            slurm = numa_as_sockets(cluster, cores.all().len() as u32 / size, size, node);
            size
        }
        None => {
            text += "# No Slurm setting can keep a job on its GPU's NUMA node here: sockets must be \
                     equal, and the NUMA nodes are not.\n";
            now
        }
    };
    if cluster.value("SelectType").is_some() && !cluster.lists("SelectType", "cons_tres") {
        slurm.push("SelectType=select/cons_tres".into());
    }
    if !slurm.is_empty() {
        text += "# slurm.conf, in place of the lines that begin alike:\n";
        text += &(slurm.join("\n") + "\n");
    }
    text += &gres_lines(cluster, node, &cores, per_socket)?;
    text +=
        "# Slurm then prefers near cores. With --gres-flags=enforce-binding a job waits for them";
    text += &match release {
        Some(old) if old < ENFORCES_BY_DEFAULT => {
            format!(";\n# no setting of Slurm {old} makes that the default.\n")
        }
        _ => ";\n# ENFORCE_BINDING_GRES in SelectTypeParameters makes that the default.\n".into(),
    };
    Ok(text)
}

fn numa_as_sockets(cluster: &Cluster, sockets: u32, per_socket: u32, node: &Node) -> Vec<String> {
    let others = cluster
        .value("SlurmdParameters")
        .unwrap_or("")
        .split_terminator(',');
    let others = others.filter(|word| !word.to_lowercase().ends_with("_as_socket"));
    let parameters: Vec<&str> = others.chain(["numa_node_as_socket"]).collect();

    let threads = node.cpus().len() / node.cores.len();
    let unlisted = format!("NodeName={} ThreadsPerCore={threads}", cluster.name);
    let (line, full) = cluster.node().unwrap_or((&unlisted, unlisted.clone()));
    let geometry = ["boards=", "sockets=", "socketsperboard=", "corespersocket="];
    let is_kept = |word: &&str| {
        !geometry
            .iter()
            .any(|key| word.to_lowercase().starts_with(key))
    };
    let kept: Vec<&str> = line.split_whitespace().filter(is_kept).collect();
    // Slurm refuses a node with both keys, and a DEFAULT line may hold this one.
    let key = match field(&full, "SocketsPerBoard") {
        Some(_) => "Boards=1 SocketsPerBoard",
        None => "Sockets",
    };
    vec![
        format!("SlurmdParameters={}", parameters.join(",")),
        format!(
            "{} {key}={sockets} CoresPerSocket={per_socket}",
            kept.join(" ")
        ),
    ]
}

fn gres_lines(
    cluster: &Cluster,
    node: &Node,
    cores: &Cores,
    per_socket: u32,
) -> Result<String, String> {
    let gres = Gres::of(cluster);
    // Lines written by hand would lose what detection knows: NVLinks, and MIG instances.
    if gres.detects_well(node) {
        return Ok("# gres.conf: no change, since AutoDetect finds the cores.\n".into());
    }
    let record = cluster.node().map(|(_, full)| full).unwrap_or_default();
    let declared = field(&record, "Gres")
        .unwrap_or("")
        .split(',')
        .find_map(|item| {
            let (kind, _count) = item.strip_prefix("gpu:")?.split_once(':')?;
            Some(kind)
        });
    let (mut text, indent) = match gres.multiple_files {
        true => (
            "# gres.conf: give each MultipleFiles line the Cores= of its GPU:\n".into(),
            "# ",
        ),
        false => (
            format!(
                "# gres.conf, in place of the GPU lines of {}:\n",
                cluster.name
            ),
            "",
        ),
    };
    let lists_by_hand = gres.autodetect.is_none()
        && !gres.multiple_files
        && node.gpus.iter().any(|gpu| gres.line_of(gpu).is_some());
    for gpu in runtime_order(node) {
        let file = gpu.device_file().ok_or(format!(
            "{gpu} shows no device file; run this outside a job"
        ))?;
        let old = gres.line_of(gpu);
        // A GPU that the admin left out stays out.
        if old.is_none() && lists_by_hand {
            continue;
        }
        let old = |key| old.and_then(|line| field(line, key));
        let near = whole_sockets(&cores.near(gpu), per_socket).to_string();
        let fields = [
            ("NodeName", Some(cluster.name.as_str())),
            ("AutoDetect", gres.autodetect.as_ref().map(|_| "off")),
            ("Name", Some("gpu")),
            ("Type", old("Type").or(declared)),
            ("File", Some(&file)),
            ("Cores", Some(near.as_str()).filter(|near| !near.is_empty())),
            ("Flags", old("Flags")),
        ];
        let fields = fields
            .iter()
            .filter_map(|(key, value)| Some(format!("{key}={}", (*value)?)));
        text += &format!("{indent}{}\n", fields.collect::<Vec<_>>().join(" "));
    }
    Ok(text)
}

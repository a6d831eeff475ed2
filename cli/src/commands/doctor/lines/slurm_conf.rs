//! The changes to slurm.conf and cgroup.conf.

use super::edit::{Edit, Pairs};
use crate::commands::doctor::cluster::ConfRecord;
use crate::commands::doctor::node::Host;
use crate::commands::doctor::node::gres::{self, Declared};
use crate::commands::doctor::node::layout::{Geometry, Layout, SocketKind};
use crate::commands::doctor::release;

/// The node's line and the settings that go with it, changed only where they must be.
pub fn edits(
    host: &Host,
    now: &Layout,
    then: &Layout,
    declared: &[Declared],
    restricted_cores: u32,
) -> Vec<Edit> {
    let (cluster, record) = (host.cluster, &host.record);
    let mut edits = Vec::new();
    let mut line = Pairs::of(record.line);
    if then.declared != now.declared {
        set_geometry(&mut line, record, then.declared);
    }
    if then.kind != now.kind {
        let mut for_all = with_kind(host.cluster_parameters(), then.kind);
        if host.release >= release::NODE_PARAMETERS {
            line.set("Parameters", with_kind(host.own_parameters(), then.kind));
            for_all = with_kind(host.cluster_parameters(), SocketKind::Package);
        }
        if for_all != host.cluster_parameters() {
            let file = cluster.conf.clone();
            edits.push(Edit::set(
                file,
                &cluster.slurm,
                "SlurmdParameters",
                &for_all,
            ));
        }
    }
    if declared != gres::declared(record) {
        line.set(
            "Gres",
            with_gpus(record.get("Gres").unwrap_or(""), declared),
        );
    }
    if restricted_cores != host.restricted_cores() {
        line.set("RestrictedCoresPerGPU", restricted_cores);
    }
    if !cluster.lists("GresTypes", "gpu") {
        edits.push(Edit::add_to_list(cluster, "GresTypes", "gpu"));
    }
    if line != Pairs::of(record.line) {
        edits.push(Edit::replace(record.line, vec![line.to_line()]));
    }
    edits
}

fn set_geometry(line: &mut Pairs, record: &ConfRecord, geometry: Geometry) {
    let mut boards = record.number("Boards").unwrap_or(1).max(1);
    if !geometry.sockets.is_multiple_of(boards) {
        boards = 1;
        line.set("Boards", boards);
    }
    // `SocketsPerBoard=` overrides `Sockets=`, even if it comes from a DEFAULT line.
    if record.get("SocketsPerBoard").is_some() {
        line.remove("Sockets");
        line.set("SocketsPerBoard", geometry.sockets / boards);
    } else {
        line.set("Sockets", geometry.sockets);
    }
    line.set("CoresPerSocket", geometry.per_socket);
    if record.number("ThreadsPerCore").unwrap_or(1) != geometry.threads {
        line.set("ThreadsPerCore", geometry.threads);
    }
    let stated = record.number("CPUs").or(record.number("Procs"));
    if stated.unwrap_or(geometry.cores() * geometry.threads) != geometry.cpus {
        line.remove("Procs");
        line.set("CPUs", geometry.cpus);
    }
}

/// A list of slurmd's parameters that names this kind of socket and no other.
fn with_kind(parameters: &str, kind: SocketKind) -> String {
    let words = parameters.split_terminator(',');
    let others = words.filter(|word| SocketKind::named_in(word) == SocketKind::Package);
    others.chain(kind.parameter()).collect::<Vec<_>>().join(",")
}

/// A value of `Gres=` with its GPUs in this order, and its other resources after them.
fn with_gpus(old: &str, declared: &[Declared]) -> String {
    let (gpus, others): (Vec<&str>, Vec<&str>) =
        (old.split_terminator(',')).partition(|item| item.split(':').next() == Some("gpu"));
    let item = |&Declared { kind, count }: &Declared| {
        let kept = gpus
            .iter()
            .find(|item| kind.is_some() && item.split(':').nth(1) == kind);
        kept.map_or(format!("gpu:{count}"), |&item| item.to_owned())
    };
    let items = declared
        .iter()
        .map(item)
        .chain(others.into_iter().map(Into::into));
    items.collect::<Vec<_>>().join(",")
}

/// The edits that make a device cgroup hide other jobs' GPUs.
pub fn confine_devices(host: &Host) -> Vec<Edit> {
    let cluster = host.cluster;
    let file = cluster.path("cgroup.conf");
    let mut edits = vec![Edit::set(file, &cluster.cgroup, "ConstrainDevices", "yes")];
    if cluster.lists("TaskPlugin", "none") {
        edits.push(Edit::set(
            cluster.conf.clone(),
            &cluster.slurm,
            "TaskPlugin",
            "task/cgroup",
        ));
    } else if !cluster.lists("TaskPlugin", "cgroup") {
        edits.push(Edit::add_to_list(cluster, "TaskPlugin", "task/cgroup"));
    }
    edits
}

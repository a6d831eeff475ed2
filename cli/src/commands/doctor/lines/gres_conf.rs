//! The changes to gres.conf. A line there may serve nodes that the offered lines are not for, and
//! is then kept for those.

use std::collections::{HashMap, HashSet};

use gpu_affinity_core::slurm::ConfLine;
use gpu_affinity_core::sys::CpuSet;

use super::edit::{Edit, Pairs};
use crate::commands::doctor::cluster::{field, head};
use crate::commands::doctor::hostlist;
use crate::commands::doctor::node::gres::{self, Gres, cores_field, is_about_gpus, is_gpu_line};
use crate::commands::doctor::node::layout::Layout;
use crate::commands::doctor::node::{Host, acceptance};

/// The nodes of this host's `NodeName=` line, split by whether gres.conf gives them the same GPU lines as this
/// host.
pub struct Scope<'h, 'a> {
    host: &'h Host<'a>,
    pub alike: Vec<String>,
    pub unlike: Vec<String>,
}

/// A line's text without its `NodeName=`, for comparing the lines of different nodes.
fn content(line: &ConfLine) -> String {
    Pairs::of(line).for_nodes("").to_line().to_lowercase()
}

impl<'h, 'a> Scope<'h, 'a> {
    pub fn of(host: &'h Host<'a>) -> Self {
        let range = hostlist::expand(host.record.name);
        let mut lines_by_node: HashMap<&str, Vec<String>> =
            range.iter().map(|it| (&**it, vec![])).collect();
        for line in host.cluster.gres.iter().filter(|line| is_about_gpus(line)) {
            for name in hostlist::expand(head(line, "NodeName").unwrap_or("")) {
                if let Some(lines) = lines_by_node.get_mut(&*name) {
                    lines.push(content(line));
                }
            }
        }
        let own = lines_by_node.get(&*host.cluster.name);
        let (alike, unlike) = range
            .iter()
            .cloned()
            .partition(|name| lines_by_node.get(&**name) == own);
        Self {
            host,
            alike,
            unlike,
        }
    }

    /// Replaces the lines that `is_old` picks with new ones, for the nodes that are alike.
    pub fn replace(&self, is_old: impl Fn(&ConfLine) -> bool, new: Vec<Pairs>) -> Vec<Edit> {
        let cluster = self.host.cluster;
        let alike: HashSet<&String> = self.alike.iter().collect();
        let nodes = hostlist::compress(&self.alike);
        let mut places: Vec<(&ConfLine, Vec<String>)> = Vec::new();
        for line in cluster.gres.iter().filter(|line| is_old(line)) {
            let mut served = match head(line, "NodeName") {
                Some(list) => hostlist::expand(list),
                None => self.nodes_with(field(line, "Name").unwrap_or("")),
            };
            let count = served.len();
            served.retain(|name| !alike.contains(name));
            if served.len() < count || head(line, "NodeName").is_none() {
                let kept = Pairs::of(line).for_nodes(&hostlist::compress(&served));
                let lines = if served.is_empty() {
                    Vec::new()
                } else {
                    vec![kept.to_line()]
                };
                places.push((line, lines));
            }
        }
        let new = new
            .into_iter()
            .map(|pairs| pairs.for_nodes(&nodes).to_line());
        let Some((_, last)) = places.last_mut() else {
            return vec![Edit::append(cluster.path("gres.conf"), new.collect())];
        };
        last.extend(new);
        places
            .into_iter()
            .map(|(old, lines)| Edit::replace(old, lines))
            .collect()
    }

    /// The nodes that a line without `NodeName=` matters to.
    fn nodes_with(&self, resource: &str) -> Vec<String> {
        let has = |list: &str| {
            list.split(',')
                .any(|it| it.split(':').next() == Some(resource))
        };
        let mut nodes = self.host.cluster.records("NodeName");
        nodes.retain(|node| {
            if resource.eq_ignore_ascii_case("gpu") {
                !gres::declared(node).is_empty()
            } else {
                node.get("Gres").is_some_and(has)
            }
        });
        nodes
            .iter()
            .flat_map(|node| hostlist::expand(node.name))
            .collect()
    }

    /// Leaves the cores to `AutoDetect`, and keeps the rest of each GPU's line.
    pub fn drop_cores(&self, gres: &Gres) -> Vec<Edit> {
        let without = |line| {
            let mut pairs = Pairs::of(line);
            pairs.remove("Cores");
            pairs.remove("CPUs");
            pairs
        };
        self.replace(is_gpu_line, gres.gpu_lines().map(without).collect())
    }

    /// Mends the `Cores=` of other resources, such as NICs. A value that slurmctld would refuse becomes its first
    /// socket.
    pub fn fit_other_resources(&self, gres: &Gres, layout: &Layout) -> Vec<Edit> {
        let lines = gres.other_lines(&self.host.record);
        let refused = |line: &ConfLine| {
            let cores = cores_field(line)?;
            acceptance::refusal_of_cores(self.host, layout, cores)?;
            let cores = cores.parse::<CpuSet>().unwrap_or_default();
            Some(cores.iter().min())
        };
        if lines.iter().all(|line| refused(line).is_none()) {
            return Vec::new();
        }
        let fitted = |line: &&ConfLine| {
            let mut pairs = Pairs::of(line);
            if let Some(first) = refused(line) {
                let socket = first.map(|core| core / layout.declared.per_socket);
                let socket = socket.filter(|&socket| socket < layout.declared.sockets);
                pairs.remove("CPUs");
                pairs.set(
                    "Cores",
                    socket.map_or(layout.all(), |it| layout.declared.socket(it)),
                );
            }
            pairs
        };
        // Nodes that are alike may have these lines under their own names.
        let contents: Vec<String> = lines.iter().map(|line| content(line)).collect();
        self.replace(
            |line| contents.contains(&content(line)),
            lines.iter().map(fitted).collect(),
        )
    }
}

//! Tasks' placements, as a table and as the rows of the JSON.

use serde::Serialize;

use super::table::{short_list, table};
use crate::node::Node;
use crate::numbering::OWN_DEVICES;
use crate::plan::Placement;
use crate::sys::Changes;
use crate::sys::memory::MemoryPolicy;

/// One task, as `plan`, `show` and `verbose` print it. The fields are those of the JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct TaskRow {
    /// Its local rank.
    pub task: usize,
    /// Its GPUs' identities.
    pub gpus: Vec<String>,
    /// Its CPUs, as a list.
    pub cpus: String,
    /// `numa`, `socket`, `remote` or `unknown`.
    pub locality: String,
    /// Its memory policy.
    pub memory: MemoryRow,
    /// Its ports.
    pub nics: Vec<String>,
    /// Its variables; `None` is unset.
    pub env: Changes,
    /// What Slurm alone would give it, where `plan` knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm_alone: Option<AloneRow>,
    /// The device numbers that lead to its GPUs.
    #[serde(skip)]
    pub devices: Option<String>,
}

/// Where a task would run without the plugin.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct AloneRow {
    /// Its CPUs, as a list.
    pub cpus: String,
    /// How far the farthest of those CPUs is from the task's GPUs.
    pub locality: String,
}

/// A memory policy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct MemoryRow {
    /// `none`, `preferred`, `bind`, `local`, `interleave` or `unknown`.
    pub policy: String,
    /// Its NUMA nodes.
    pub nodes: Vec<u32>,
    #[serde(skip)]
    text: String,
}

impl MemoryRow {
    /// The row for a policy, or for one that cannot be read.
    pub fn new(policy: Option<&MemoryPolicy>) -> Self {
        Self {
            policy: policy.map_or("unknown", MemoryPolicy::word).into(),
            nodes: policy.map_or_else(Vec::new, |policy| policy.numa_nodes().iter().collect()),
            text: policy.map_or_else(|| "unknown".into(), MemoryPolicy::to_string),
        }
    }
}

impl TaskRow {
    /// The row for a placement and its variables.
    pub fn new(node: &Node, task: usize, placement: &Placement, env: Changes) -> Self {
        Self {
            task,
            gpus: node.gpu_names(&placement.gpus),
            cpus: placement.cpus.to_string(),
            locality: placement.locality.to_string(),
            memory: MemoryRow::new(Some(&placement.memory)),
            nics: node.nic_names(&placement.nics),
            devices: env.get(OWN_DEVICES).cloned().flatten(),
            slurm_alone: None,
            env,
        }
    }
}

/// The table of tasks, with its heading.
pub fn task_table(rows: &[TaskRow]) -> String {
    let cells = |row: &TaskRow| {
        [
            row.task.to_string(),
            short_list(&row.gpus),
            row.devices.clone().unwrap_or_default(),
            row.cpus.clone(),
            row.memory.text.clone(),
            short_list(&row.nics),
            row.locality.clone(),
        ]
        .into_iter()
        .chain(row.slurm_alone.clone().map(|alone| alone.cpus))
    };
    let mut headings = String::from("TASK GPU DEVICE CPUS MEMORY NIC LOCALITY");
    if rows.iter().any(|row| row.slurm_alone.is_some()) {
        headings += " SLURM-ALONE";
    }
    table(&headings, rows.iter().map(cells))
}

//! What `plan`, `show` and `exec` share: this process's view, and the printing of tasks.

use gpu_affinity_core::bind;
use gpu_affinity_core::config::Site;
use gpu_affinity_core::env::Env;
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::report::{TaskRow, task_table};
use gpu_affinity_core::step::counts_cards;

use crate::outcome::{Failure, print};
use crate::source::Source;

/// This process's variables.
pub fn own_env() -> Env {
    std::env::vars_os()
        .map(|(name, value)| {
            (
                name.to_string_lossy().into(),
                value.to_string_lossy().into(),
            )
        })
        .collect()
}

/// The machine as a process with these variables counts it.
pub fn machine_for(source: &Source, site: &Site, env: &Env) -> Result<Node, Failure> {
    let mut node = source.machine(site)?;
    if counts_cards(env) {
        node.merge_intel_tiles();
    }
    Ok(node)
}

/// The GPUs that this process can open. Another machine's have no device files here, so all count.
pub fn openable(source: &Source, node: &Node) -> Option<Vec<GpuIndex>> {
    match source.node {
        Some(_) => Some(node.gpu_indices().collect()),
        None => bind::openable(node),
    }
}

#[derive(serde::Serialize)]
struct Document<'a> {
    format: u32,
    notes: &'a [String],
    tasks: &'a [TaskRow],
}

/// Prints tasks as JSON, or as a table followed by the variables that they have in common.
pub fn print_tasks(tasks: &[TaskRow], notes: &[String], json: bool) -> Result<(), Failure> {
    if json {
        let text = serde_json::to_string(&Document {
            format: 1,
            notes,
            tasks,
        })
        .map_err(Failure::input)?;
        return print(&format!("{text}\n"));
    }
    let mut text = task_table(tasks);
    for (name, value) in tasks.iter().take(1).flat_map(|task| &task.env) {
        let in_common = !name.starts_with("GPU_AFFINITY_")
            && tasks.iter().all(|task| task.env.get(name) == Some(value));
        if let Some(value) = value.as_ref().filter(|_| in_common) {
            text += &format!("{name}={}\n", value.escape_debug());
        }
    }
    text.extend(notes.iter().map(|note| format!("note: {note}\n")));
    print(&text)
}

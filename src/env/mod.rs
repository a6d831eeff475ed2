//! From a plan to the variables that a task must have set and unset.
#![forbid(unsafe_code)]

mod devices;
mod nics;
mod record;

use std::collections::BTreeMap;

pub use devices::{CUDA, CUDA_ORDER, HIP, ORDINAL, ROCR, ZE, ZE_HIERARCHY};
pub use record::{recorded, stale, stale_for_worker};

use crate::config::{NicSettings, Policy};
use crate::node::Node;
use crate::plan::Plan;
use crate::step::Selection;

/// A process's or a step's variables.
pub type Env = BTreeMap<String, String>;

/// Variables to set, and with `None` to unset.
pub type Changes = BTreeMap<String, Option<String>>;

/// What Slurm says of a task's CPU binding. A nested srun takes it for the user's wish.
pub const CPU_BIND: [&str; 4] = [
    "SLURM_CPU_BIND",
    "SLURM_CPU_BIND_LIST",
    "SLURM_CPU_BIND_TYPE",
    "SLURM_CPU_BIND_VERBOSE",
];

/// Makes the changes.
pub fn apply(env: &mut Env, changes: &Changes) {
    for (name, value) in changes {
        match value {
            Some(value) => env.insert(name.clone(), value.clone()),
            None => env.remove(name),
        };
    }
}

/// The changes that unset these variables.
pub fn unset<'a>(names: impl IntoIterator<Item = &'a str>) -> Changes {
    names
        .into_iter()
        .map(|name| (name.to_owned(), None))
        .collect()
}

/// All that a task's variables follow from.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The machine.
    pub node: &'a Node,
    /// The step's plan.
    pub plan: &'a Plan,
    /// The policy that it was made under.
    pub policy: &'a Policy,
    /// The site's templates.
    pub nic: &'a NicSettings,
    /// The GPUs that the task's variables select now.
    pub selection: &'a Selection,
    /// The task's variables now.
    pub env: &'a Env,
}

/// The changes for the task of this local rank.
pub fn variables(context: Context, rank: usize) -> Changes {
    let task = &context.plan.tasks[rank];
    let mut changes = devices::variables(context, &task.gpus);
    changes.insert("GPU_AFFINITY_CPUS".into(), Some(task.cpus.to_string()));
    changes.insert(
        "GPU_AFFINITY_NUMA".into(),
        Some(list(context.node.numa_of(&task.cpus))),
    );
    changes.extend(nics::variables(context, rank));
    changes
}

/// Joins items with commas.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(",")
}

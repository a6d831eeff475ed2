//! A task's variables, and its row in a table.

use std::collections::BTreeMap;

use super::{PlacementContext, PlannedStep, order};
use crate::config::Mode;
use crate::network::{self, PortInputs};
use crate::node::{GpuIndex, NicIndex};
use crate::numbering::{OWN_DEVICES, VisibleGpus};
use crate::place::report::TaskRow;
use crate::plan::{CommandKind, Locality, Placement};
use crate::sys::{Changes, Env, list};

/// How a task counts its GPUs.
struct Numbering {
    /// The changes to the variables that number the GPUs.
    changes: Changes,
    /// Each GPU's ports, by device number. Empty unless the site has a template that could ask for them, and
    /// the program will see the same device numbers.
    ports: Vec<Vec<NicIndex>>,
}

impl PlannedStep<'_> {
    /// The variables for the task of this local rank, which now has `env` and sees `visible`.
    pub fn variables(&self, rank: usize, visible: &VisibleGpus, env: &Env) -> Changes {
        let numbering = self.numbering(&self.plan.tasks[rank].gpus, visible, env);
        self.all_variables(&numbering, rank, env)
    }

    /// Each task's row for a table or for JSON, if every task has `env` and sees `visible`. If `visible` is `None`,
    /// each task sees just its own GPUs.
    pub fn rows(&self, visible: Option<&VisibleGpus>, env: &Env) -> Vec<TaskRow> {
        // Numbering takes time in proportion to the GPUs, and many tasks may share a GPU, so it is cached.
        let mut numbered = BTreeMap::new();
        let row = |(rank, task): (usize, &Placement)| {
            let numbering = numbered.entry(task.gpus.clone()).or_insert_with(|| {
                let own = VisibleGpus::of_all(task.gpus.clone());
                self.numbering(&task.gpus, visible.unwrap_or(&own), env)
            });
            let changes = self.all_variables(numbering, rank, env);
            let mut shown = task.clone();
            if !self.request.handling.places_tasks() {
                shown.gpus = Vec::new();
                shown.locality = Locality::Unknown;
            }
            TaskRow::new(self.context.node, rank, &shown, changes)
        };
        self.plan.tasks.iter().enumerate().map(row).collect()
    }

    fn numbering(&self, own: &[GpuIndex], visible: &VisibleGpus, env: &Env) -> Numbering {
        let PlacementContext {
            node,
            settings,
            nic,
            ..
        } = self.context;
        let changes = visible.renumber(node, own, order(&self.request, settings), settings, env);
        let mut ports = Vec::new();
        let keeps_numbers = matches!(
            self.request.handling,
            CommandKind::Plain | CommandKind::Unread
        );
        if !nic.env.is_empty() && keeps_numbers {
            let gpus = visible.after(node, &changes, env).into_iter();
            ports.extend(gpus.map(|gpu| self.ports.of(&[gpu])));
        }
        Numbering { changes, ports }
    }

    /// The numbering's variables and all the others. A variable is set only if it will still be true when the
    /// program runs.
    fn all_variables(&self, numbering: &Numbering, rank: usize, env: &Env) -> Changes {
        let mut changes = numbering.changes.clone();
        let PlacementContext { node, settings, .. } = self.context;
        if settings.mode == Mode::Off {
            return Changes::new();
        }
        let task = &self.plan.tasks[rank];
        if self.request.handling == CommandKind::Plain {
            let gpus = list(task.gpus.iter().map(|&gpu| node.gpu(gpu)));
            changes.insert(
                "GPU_AFFINITY_GPUS".into(),
                (!gpus.is_empty()).then_some(gpus),
            );
        } else {
            changes.remove(OWN_DEVICES);
        }
        if self.request.handling != CommandKind::BindsItself {
            changes.insert("GPU_AFFINITY_CPUS".into(), Some(task.cpus.to_string()));
            changes.insert(
                "GPU_AFFINITY_NUMA".into(),
                Some(list(node.numa_of(&task.cpus))),
            );
        }
        let ports = PortInputs {
            node,
            usable: &self.ports.usable,
            nic: self.context.nic,
            of_tasks: &|rank| Some(&self.plan.tasks.get(rank)?.nics[..]),
            of_gpus: &numbering.ports,
            env,
            sets_ucx: settings.sets_ucx(),
            ucx: self.context.ucx,
        };
        changes.extend(network::variables(ports, rank));
        changes
    }
}

//! `plan --svg`: the node, with each task in a colour of its own.

mod canvas;
mod chip;
mod machine;

use std::collections::HashMap;
use std::path::Path;

use gpu_affinity_core::node::{Core, Node};
use gpu_affinity_core::plan::{Locality, Placement, Plan};
use gpu_affinity_core::sys::cpuset::ranges;
use gpu_affinity_core::sys::{CpuSet, counted};
use itertools::Itertools;

use crate::outcome::Failure;
use canvas::{Canvas, FAR, INK, MUTED};
use chip::Chips;

/// The width that rows wrap at, which suits a README.
const WIDTH: usize = 880;

/// A plan and its node, ready to be drawn.
struct Picture<'a> {
    node: &'a Node,
    tasks: &'a [Placement],
    /// The job's CPUs.
    held: &'a CpuSet,
    /// For each CPU that belongs to exactly one task, that task.
    owners: HashMap<u32, usize>,
    chips: Chips,
}

/// Draws a plan into a file. `held` is the job's CPUs.
pub fn write(file: &Path, node: &Node, held: &CpuSet, plan: &Plan) -> Result<(), Failure> {
    let tasks = &plan.tasks[..];
    let mut owners: HashMap<u32, usize> = HashMap::new();
    let mut taken = CpuSet::default();
    let mut shared = CpuSet::default();
    for (number, task) in tasks.iter().enumerate() {
        shared |= &(&taken & &task.cpus);
        owners.extend((&task.cpus - &taken).iter().map(|cpu| (cpu, number)));
        taken |= &task.cpus;
    }
    owners.retain(|&cpu, _| !shared.contains(cpu));
    let picture = Picture {
        node,
        tasks,
        held,
        owners,
        chips: Chips::new(tasks.len()),
    };
    crate::input::file::write(file, picture.document().as_bytes())
        .map_err(|error| Failure::input(format!("{}: {error}", file.display())))
}

impl Picture<'_> {
    fn document(&self) -> String {
        let title = self.title();
        let mut page = Canvas::line(15, INK, &title);
        page.stack(8, &self.machine());
        page.stack(10, &self.key());
        page.stack(10, &self.table());
        page.framed(14, "#ffffff", "none").document(&title)
    }

    fn title(&self) -> String {
        let local = self.tasks_where(|task| task.local).len();
        let far = self.tasks_where(is_far).len();
        let counts = [
            (local, "local"),
            (far, "far"),
            (self.tasks.len() - local - far, "of unknown locality"),
        ];
        let present = counts.iter().filter(|(count, _)| *count > 0);
        let mut parts = present.map(|(count, what)| format!("{count} {what}"));
        format!(
            "{}: {}",
            counted(self.tasks.len(), "task"),
            parts.join(", ")
        )
    }

    fn key(&self) -> Canvas {
        let entry = |chip: Canvas, meaning: &str| {
            Canvas::flow(&[chip, Canvas::line(11, MUTED, meaning)], 5, WIDTH)
        };
        let mut entries = vec![
            entry(
                self.chips.task(0, false, ""),
                "task 0 (a column of squares is a core)",
            ),
            entry(self.chips.task(0, true, ""), "far from its GPU"),
            entry(self.chips.empty(true, ""), "no task's own"),
        ];
        if !self.node.cpus().is_subset(self.held) {
            entries.push(entry(self.chips.empty(false, ""), "not in the job"));
        }
        Canvas::flow(&entries, 18, WIDTH)
    }

    /// A line for each task, in as many columns as fit.
    fn table(&self) -> Canvas {
        let cells = |task: &Placement| {
            let nics = self.node.nic_names(&task.nics);
            [
                format!("GPU {}", ranges(task.gpus.iter().map(|gpu| gpu.0 as u32))),
                format!("CPUs {}", task.cpus),
                nics.join(","),
                task.locality.to_string(),
            ]
            .map(|cell| shorten(&cell, 36))
        };
        let rows: Vec<[String; 4]> = self.tasks.iter().map(cells).collect();
        let widths = [0, 1, 2, 3].map(|column| {
            let widths = rows.iter().map(|row| canvas::text_width(&row[column], 10));
            widths.max().unwrap_or(0)
        });
        let mut lines = Vec::new();
        for (task, row) in rows.iter().enumerate() {
            let mut line = self.chip(task);
            let mut x = line.width + 6;
            for (cell, width) in row.iter().zip(widths) {
                line.text(
                    x,
                    2,
                    10,
                    if is_far(&self.tasks[task]) { FAR } else { INK },
                    cell,
                );
                x += width + 12;
            }
            line.width = x;
            lines.push(line);
        }
        let columns = (WIDTH / lines.first().map_or(1, |line| line.width + 16)).max(1);
        let column = |lines: &[Canvas]| Canvas::flow(lines, 3, 0);
        let columns: Vec<Canvas> = lines
            .chunks(lines.len().div_ceil(columns).max(1))
            .map(column)
            .collect();
        Canvas::flow(&columns, 16, WIDTH)
    }

    fn chip(&self, task: usize) -> Canvas {
        self.chips.task(task, is_far(&self.tasks[task]), "")
    }

    /// Whether the task is far, and this core is outside the NUMA nodes of the task's GPUs.
    fn is_far(&self, task: usize, core: &Core) -> bool {
        let task = &self.tasks[task];
        let is_beside = |&gpu| self.node.gpu(gpu).pci.numa.contains(&core.numa);
        is_far(task) && !task.gpus.iter().any(is_beside)
    }

    fn tasks_where(&self, test: impl Fn(&Placement) -> bool) -> Vec<usize> {
        (0..self.tasks.len())
            .filter(|&task| test(&self.tasks[task]))
            .collect()
    }
}

fn is_far(task: &Placement) -> bool {
    !task.local && task.locality != Locality::Unknown
}

fn shorten(text: &str, most: usize) -> String {
    if text.chars().count() > most {
        text.chars().take(most - 1).chain(['…']).collect()
    } else {
        text.to_owned()
    }
}

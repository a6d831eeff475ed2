//! The drawing of the machine: sockets, their NUMA nodes, and the cores, GPUs and NICs in those.

use std::collections::BTreeMap;

use gpu_affinity_core::node::{Core, NumaId, NumaNode, Pci};
use gpu_affinity_core::sys::cpuset::ranges;

use super::canvas::{Canvas, INK, MUTED};
use super::{Picture, WIDTH};

const EDGE: &str = "#9aa5b1";

impl Picture<'_> {
    pub(super) fn machine(&self) -> Canvas {
        let mut sockets: BTreeMap<u32, Vec<&NumaNode>> = BTreeMap::new();
        for numa in &self.node.numa {
            if let Some(core) = self.node.cores.iter().find(|core| core.numa == numa.id) {
                sockets.entry(core.socket).or_default().push(numa);
            }
        }
        let sockets: Vec<Canvas> = sockets.values().map(|nodes| self.socket(nodes)).collect();
        let mut all = Canvas::flow(&sockets, 12, WIDTH);
        let lost = self.devices(None, WIDTH - 20);
        if lost.height > 0 {
            let mut unknown = Canvas::line(12, INK, "Locality unknown");
            unknown.stack(6, &lost);
            all.stack(12, &unknown.framed(10, "#ffffff", EDGE));
        }
        let without = self.node.numa.iter().filter(|numa| numa.cpus.is_empty());
        let without = ranges(without.map(|numa| numa.id.0));
        if !without.is_empty() {
            all.stack(
                8,
                &Canvas::line(11, MUTED, &format!("NUMA nodes without CPUs: {without}")),
            );
        }
        all
    }

    fn socket(&self, nodes: &[&NumaNode]) -> Canvas {
        let mut insides: Vec<Canvas> = nodes.iter().map(|numa| self.numa_node(numa)).collect();
        let width = insides.iter().map(|inside| inside.width).max().unwrap_or(0);
        let height = insides.iter().map(|it| it.height).max().unwrap_or(0);
        for inside in &mut insides {
            inside.width = width;
            inside.height = height;
        }
        let boxes: Vec<Canvas> = insides
            .iter()
            .map(|inside| inside.framed(8, "#ffffff", EDGE))
            .collect();
        // With interleaved memory, one NUMA node spans several sockets.
        let cores = nodes.iter().flat_map(|numa| self.node.cores_on(numa.id));
        let numbers: std::collections::BTreeSet<u32> = cores.map(|core| core.socket).collect();
        let mut socket = Canvas::line(13, INK, &format!("Socket {}", ranges(numbers)));
        socket.stack(4, &Canvas::flow(&boxes, 8, WIDTH - 20));
        socket.framed(10, "#eef1f4", EDGE)
    }

    fn numa_node(&self, numa: &NumaNode) -> Canvas {
        let cores = Vec::from_iter(self.node.cores_on(numa.id));
        let across = if cores.len() <= 24 { 8 } else { 16 };
        let row = across * (self.chips.width + 2);
        let l3_group = |cores: &[&Core]| {
            let cores: Vec<Canvas> = cores.iter().map(|core| self.core(core)).collect();
            let mut group = Canvas::default();
            for cores in cores.chunks(across) {
                group.stack(3, &Canvas::flow(cores, 2, row));
            }
            group
        };
        let groups: Vec<Canvas> = cores.chunk_by(|a, b| a.l3 == b.l3).map(l3_group).collect();
        let memory = if numa.has_memory { "" } else { ", no memory" };
        let mut inside = Canvas::line(12, INK, &format!("NUMA {}{memory}", numa.id));
        inside.stack(
            0,
            &Canvas::line(
                9,
                MUTED,
                &super::shorten(&format!("CPUs {}", numa.cpus), row / 6),
            ),
        );
        inside.stack(5, &Canvas::flow(&groups, 8, row + across * 2));
        inside.stack(8, &self.devices(Some(numa.id), across * 22 + 4));
        inside
    }

    /// A core's threads, one above the other.
    fn core(&self, core: &Core) -> Canvas {
        let mut column = Canvas::default();
        for &cpu in &core.threads {
            let chip = match self.owners.get(&cpu) {
                Some(&task) => {
                    let far = self.is_far(task, core);
                    let mark = if far { ", far from its GPU" } else { "" };
                    self.chips
                        .task(task, far, &format!("CPU {cpu}: task {task}{mark}"))
                }
                None => self
                    .chips
                    .empty(self.held.contains(cpu), &format!("CPU {cpu}")),
            };
            column.stack(1, &chip);
        }
        column
    }

    /// The GPUs and NICs of a NUMA node. With `None`, those whose NUMA node is unknown.
    fn devices(&self, numa: Option<NumaId>, width: usize) -> Canvas {
        let here = |pci: &Pci| pci.numa.first().copied() == numa;
        let mut boxes = Vec::new();
        for (index, gpu) in (0..).zip(&self.node.gpus).filter(|it| here(&it.1.pci)) {
            let tasks = self.tasks_where(|task| task.gpus.iter().any(|own| own.0 == index));
            boxes.push(
                self.device(&format!("GPU {index}"), &gpu.to_string(), &tasks, width)
                    .framed(4, "#f5f7fa", INK),
            );
        }
        let mut all = Canvas::flow(&boxes, 4, width);
        boxes.clear();
        for (index, nic) in (0..).zip(&self.node.nics).filter(|it| here(&it.1.pci)) {
            let tasks = self.tasks_where(|task| task.nics.iter().any(|own| own.0 == index));
            let state = if nic.active { "NIC" } else { "NIC, down" };
            boxes.push(
                self.device(&super::shorten(&nic.to_string(), 24), state, &tasks, width)
                    .framed(4, "#ffffff", EDGE),
            );
        }
        all.stack(4, &Canvas::flow(&boxes, 4, width));
        all
    }

    fn device(&self, name: &str, detail: &str, tasks: &[usize], width: usize) -> Canvas {
        let mut device = Canvas::line(11, INK, name);
        device.stack(0, &Canvas::line(9, MUTED, detail));
        let chips: Vec<Canvas> = tasks.iter().map(|&task| self.chip(task)).collect();
        // Boxes of one width line up, two to a NUMA node.
        device.width = device.width.max(76);
        let room = if tasks.len() <= 8 {
            device.width + 4
        } else {
            width - 8
        };
        device.stack(2, &Canvas::flow(&chips, 2, room));
        device
    }
}

//! NVIDIA servers, after their owners' `nvidia-smi topo -m`.

use crate::{CpuVendor, Cpus, Machine, Slot, bmc, functions, infiniband, nvidia, nvswitch};
use crate::{rdma, roce, switch};

/// A DGX A100: 256 CPUs in 8 NUMA nodes, and GPU pairs on nodes 3, 1, 7 and 5.
///
/// GPU N and `mlx5_N` share a two-level switch with their pair. `mlx5_8` and `mlx5_9` are near no
/// GPU. Minors are not in PCI order.
pub fn dgx_a100() -> Machine {
    scaled(1)
}

/// `boards` times a DGX A100 in one machine, each board in its own PCI domain.
pub fn scaled(boards: u32) -> Machine {
    let mut machine = Machine::new(Cpus {
        sockets: 2 * boards,
        numa_per_socket: 4,
        cores_per_numa: 16,
        cores_per_l3: Some(4),
        ..Cpus::default()
    });
    let pairs = [
        (0x00, 3, [(0x07, 2, 0x0c), (0x0f, 3, 0x12)]),
        (0x40, 1, [(0x47, 0, 0x4b), (0x4e, 1, 0x54)]),
        (0x80, 7, [(0x87, 6, 0x8d), (0x90, 7, 0x94)]),
        (0xb0, 5, [(0xb7, 4, 0xba), (0xbd, 5, 0xcc)]),
    ];
    for board in 0..boards {
        let bus = |bus: u8| format!("{board:04x}:{bus:02x}");
        let node = |node: u32| Some(8 * board + node);
        let mut names = (10 * board..).map(|n| format!("mlx5_{n}"));
        let mut name = || names.next().unwrap_or_default();
        for (root, numa, pair) in pairs {
            let cards = pair.map(|(gpu, minor, nic)| {
                [
                    nvidia(8 * board + minor).on_bus(gpu),
                    infiniband(&name()).on_bus(nic),
                ]
            });
            let inner = cards.into_iter().flatten().map(|card| switch([card]));
            machine = machine.host_bridge(&bus(root), node(numa), [switch(inner)]);
        }
        machine = machine
            .host_bridge(&bus(0xd0), node(5), [switch(vec![nvswitch(); 6])])
            .host_bridge(
                &bus(0xe0),
                node(4),
                [functions([roce(&name()), roce(&name())])],
            );
    }
    machine.host_bridge("0000:60", Some(0), [bmc()])
}

/// An HGX H100: 128 CPUs in 2 NUMA nodes, with four GPUs on each.
///
/// GPUs 0, 2, 4 and 6 share a switch with `mlx5_0`, `mlx5_1`, `mlx5_4` and `mlx5_5`; the odd GPUs
/// have host bridges of their own. `mlx5_2` and `mlx5_3` are one card, near no GPU.
pub fn hgx_h100() -> Machine {
    let layout = Cpus {
        vendor: CpuVendor::Intel,
        sockets: 2,
        cores_per_numa: 32,
        ..Cpus::default()
    };
    let mut machine = Machine {
        far: 21,
        ..Machine::new(layout)
    };
    let nics = ["mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5"];
    for (gpu, bus) in (0..).zip([0x15, 0x26, 0x37, 0x59, 0x97, 0xa7, 0xb7, 0xd7]) {
        let mut cards: Vec<Slot> = vec![nvidia(gpu).with(|device| device.model = 0x2330)];
        if gpu % 2 == 0 {
            cards.push(rdma(
                nics[gpu as usize / 2],
                "InfiniBand",
                "400 Gb/sec (4X NDR)",
            ));
        }
        machine = machine.host_bridge(&format!("0000:{bus:02x}"), Some(gpu / 4), [switch(cards)]);
    }
    machine
        .host_bridge("0000:00", Some(0), [bmc(), switch(vec![nvswitch(); 4])])
        .host_bridge(
            "0000:48",
            Some(0),
            [functions([roce("mlx5_2"), roce("mlx5_3")])],
        )
}

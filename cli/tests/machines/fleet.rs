//! Simulated machines of the less common kinds. Where a site publishes a layout, it is named; bus
//! numbers are made up.

use gpu_affinity_testkit::*;

fn small(sockets: u32) -> Machine {
    Machine::new(Cpus {
        sockets,
        ..Cpus::default()
    })
}

/// Grace CPUs. Each GPU's memory is a NUMA node, followed by seven empty ones for MIG.
fn grace(sockets: u32) -> Machine {
    let layout = Cpus {
        vendor: CpuVendor::Arm,
        sockets,
        cores_per_numa: 72,
        threads: 1,
        ..Cpus::default()
    };
    (0..32).fold(Machine::new(layout), |machine, n| {
        machine.cpuless_node(sockets + n, n % 8 == 0)
    })
}

/// A node of CSCS's Alps: four GH200 modules, each with a Slingshot NIC.
pub fn grace_hopper() -> Machine {
    (0..4).fold(grace(4), |machine, n| {
        machine
            .host_bridge(&format!("00{n}0:00"), Some(n), [slingshot(n)])
            .host_bridge(&format!("00{n}9:00"), Some(n), [nvidia(n)])
    })
}

/// Two GB200 modules: GPU memory is NUMA nodes 2, 10, 18 and 26.
pub fn gb200() -> Machine {
    (0..)
        .zip(["0008", "0009", "0018", "0019"])
        .fold(grace(2), |machine, (n, domain)| {
            machine.host_bridge(&format!("{domain}:00"), Some(n / 2), [nvidia(n)])
        })
}

/// Two sockets of two NUMA nodes. Node 3, where the second GPU is, has no memory.
pub fn memoryless() -> Machine {
    let mut machine = Machine::new(Cpus {
        sockets: 2,
        numa_per_socket: 2,
        ..Cpus::default()
    });
    machine.numa[3].memory = false;
    machine
        .host_bridge("0000:10", Some(0), [nvidia(0)])
        .host_bridge("0000:90", Some(3), [nvidia(1)])
}

/// An AC922: NUMA nodes 0 and 8, and GPU memory in 252 to 255.
pub fn power9() -> Machine {
    let layout = Cpus {
        vendor: CpuVendor::Power,
        sockets: 2,
        numa_per_socket: 1,
        cores_per_numa: 22,
        cores_per_l3: Some(2),
        threads: 4,
        adjacent_threads: true,
    };
    let machine = Machine::new(layout)
        .host_bridge("0004:00", Some(0), [switch([nvidia(0), nvidia(1)])])
        .host_bridge("0035:00", Some(1), [switch([nvidia(2), nvidia(3)])])
        .numa_ids(&[0, 8]);
    (252..256).fold(machine, |machine, id| machine.cpuless_node(id, true))
}

/// Four MI300A packages of 24 cores, each GPU in this many partitions.
pub fn mi300a(partitions: u32) -> Machine {
    let layout = Cpus {
        sockets: 4,
        cores_per_numa: 24,
        cores_per_l3: Some(8),
        ..Cpus::default()
    };
    (0..4).fold(Machine::new(layout), |machine, n| {
        let gpu = amd(4 + n * partitions, 128 + 8 * n).with(|device| {
            (device.class, device.model) = (0x120000, 0x74a0);
            if let Kind::Amd(amd) = &mut device.kind {
                (amd.partitions, amd.gfx) = (partitions, 90402);
            }
        });
        machine.host_bridge(&format!("000{n}:00"), Some(n), [slingshot(n), gpu])
    })
}

/// A node of ALCF's Aurora: three two-tile GPUs on each socket, and HBM in NUMA nodes 2 and 3.
pub fn aurora() -> Machine {
    let layout = Cpus {
        vendor: CpuVendor::Intel,
        sockets: 2,
        cores_per_numa: 52,
        ..Cpus::default()
    };
    let machine = Machine::new(layout)
        .cpuless_node(2, true)
        .cpuless_node(3, true);
    (0..6).fold(machine, |machine, n| {
        machine.host_bridge(
            &format!("000{}:{}0", n / 3, 1 + n % 3),
            Some(n / 3),
            [intel(128 + n, 2)],
        )
    })
}

/// One GPU of each vendor and a second NVIDIA one, beside devices that are no GPU of the host's.
pub fn mixed() -> Machine {
    let on_die = intel(130, 1).driver("i915");
    small(2)
        .flat_bus("0000:00", Some(0), [bmc(), on_die])
        .host_bridge("0000:10", Some(0), [nvidia(1), amd(2, 128)])
        .host_bridge("0000:90", Some(1), [intel(129, 1), nvidia(0), nvswitch()])
}

/// Two GPUs, each on a switch with two EFAs.
pub fn aws() -> Machine {
    (0..2).fold(small(2), |machine, n| {
        let [first, second] = [2 * n, 2 * n + 1].map(|n| efa(&format!("rdmap{n}s0")));
        machine.host_bridge(
            &format!("0000:{}0", 1 + n),
            Some(n),
            [switch([first, second, nvidia(n)])],
        )
    })
}

/// RoCE adapters beside three GPUs. The first GPU's is down.
pub fn roce_with_a_port_down() -> Machine {
    small(2)
        .host_bridge(
            "0000:10",
            Some(0),
            [switch([nvidia(0), roce("mlx5_0").down()])],
        )
        .host_bridge("0000:20", Some(0), [switch([nvidia(1), roce("mlx5_1")])])
        .host_bridge("0000:90", Some(1), [switch([nvidia(2), roce("mlx5_2")])])
}

/// The four management functions of an HGX B200's NVSwitches on NUMA node 0 with the GPUs, and the
/// only real adapter on node 1.
pub fn b200_management() -> Machine {
    let management =
        (0..4).map(|n| rdma(&format!("mlx5_{n}"), "InfiniBand", "100 Gb/sec (2X HDR)"));
    small(2)
        .host_bridge(
            "0000:10",
            Some(0),
            [functions(management), nvidia(0), nvidia(1)],
        )
        .host_bridge("0000:90", Some(1), [infiniband("mlx5_4")])
}

/// As text, domain 10000 sorts before ffff.
pub fn wide_domain() -> Machine {
    small(2)
        .host_bridge("ffff:00", Some(1), [nvidia(1)])
        .host_bridge("10000:00", Some(0), [nvidia(0)])
}

/// Core 1 is offline, and so is the second thread of core 4.
pub fn offline() -> Machine {
    let machine = small(2).offline([1, 9, 12]);
    machine
        .host_bridge("0000:10", Some(0), [nvidia(0)])
        .host_bridge("0000:90", Some(1), [nvidia(1)])
}

/// Azure's NDv4: each device alone in a domain, without a NUMA node.
pub fn azure() -> Machine {
    let layout = Cpus {
        sockets: 2,
        numa_per_socket: 2,
        cores_per_numa: 24,
        threads: 1,
        ..Cpus::default()
    };
    azure_with(layout, [1, 2, 3, 4, 0xb, 0xc, 0xd, 0xe])
}

/// The same with other CPUs, and the GPUs in other domains.
pub fn azure_with(layout: Cpus, domains: [u32; 8]) -> Machine {
    let mut machine = Machine {
        hypervisor: true,
        ..Machine::new(layout)
    };
    for (n, domain) in (0..).zip(domains) {
        machine = machine
            .flat_bus(&format!("{domain:04x}:00"), None, [nvidia(n)])
            .flat_bus(
                &format!("010{}:00", n + 1),
                None,
                [infiniband(&format!("mlx5_ib{n}"))],
            );
    }
    machine
        .devices
        .iter_mut()
        .for_each(|device| device.address.device = 0);
    machine
}

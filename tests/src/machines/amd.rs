//! AMD Instinct servers.

use crate::{Cpus, Machine, amd, bmc, other, slingshot, switch};

/// Four MI250s, whose 8 GCDs in PCI order are KFD nodes 4, 5, 2, 3, 8, 9, 6 and 7.
///
/// That order and the two NUMA nodes are a user's report; the core count and buses are made up.
pub fn mi250() -> Machine {
    let layout = Cpus {
        sockets: 2,
        cores_per_numa: 64,
        cores_per_l3: Some(8),
        ..Cpus::default()
    };
    let mut machine = Machine::new(layout).host_bridge("0000:60", Some(0), [bmc()]);
    for (bus, numa, first) in [("10", 0, 4), ("30", 0, 2), ("90", 1, 8), ("b0", 1, 6)] {
        let gcds = [first, first + 1].map(|node| amd(node, 126 + node));
        machine = machine.host_bridge(&format!("0000:{bus}"), Some(numa), [switch(gcds)]);
    }
    machine
}

/// The blade of Frontier, LUMI and Tioga, as its firmware describes it.
///
/// The firmware ties GCD pairs to NUMA nodes 3, 1, 0 and 2, and says nothing of L3 caches. Each
/// Slingshot NIC shares a host bridge with the odd GCD of its pair.
pub fn frontier() -> Machine {
    let mut machine = Machine::new(Cpus {
        numa_per_socket: 4,
        cores_per_numa: 16,
        cores_per_l3: Some(8),
        ..Cpus::default()
    });
    for (pair, numa) in (0..).zip([3, 1, 0, 2]) {
        let bus = |offset: u32| format!("0000:{:02x}", 0xc0 + 8 * pair + offset);
        let gcd = |n: u32| amd(4 + 2 * pair + n, 128 + 2 * pair + n);
        machine = machine
            .host_bridge(&bus(0), Some(numa), [gcd(0)])
            .host_bridge(&bus(4), Some(numa), [slingshot(pair), gcd(1)]);
    }
    machine.host_bridge(
        "0000:90",
        Some(0),
        [switch([other(0x020000, 0x8086, 0x1537, "igb")])],
    )
}

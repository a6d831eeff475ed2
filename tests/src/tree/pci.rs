//! What the PCI core publishes for every function.

use super::Tree;
use crate::{Device, Kind, Machine, cpulist};

pub fn write(machine: &Machine, tree: &Tree) {
    tree.dir("sys/bus/pci/devices");
    tree.dir("sys/bus/pci/drivers");
    tree.dir("sys/kernel/iommu_groups");
    for (group, device) in machine.devices.iter().enumerate() {
        let (dir, name) = (device.sysfs_path(), device.address.to_string());
        tree.link("sys/bus/pci/devices", &name, &dir);
        tree.link(&dir, "subsystem", "sys/bus/pci");
        tree.text(&dir, "class", format_args!("{:#08x}", device.class));
        for (file, id) in [("vendor", device.vendor), ("device", device.model)] {
            tree.text(&dir, file, format_args!("{id:#06x}"));
            tree.text(
                &dir,
                &format!("subsystem_{file}"),
                format_args!("{id:#06x}"),
            );
        }
        tree.text(&dir, "revision", "0x00");
        tree.text(&dir, "current_link_speed", "16.0 GT/s PCIe");
        tree.text(&dir, "current_link_width", 16);
        tree.text(&dir, "numa_node", device.numa.map_or(-1, i64::from));
        let local = machine.local_cpus(device);
        tree.text(&dir, "local_cpulist", cpulist::format(&local));
        tree.text(
            &dir,
            "local_cpus",
            cpulist::mask(&local, machine.cpus.len() as u32),
        );
        tree.bytes(&dir, "config", &config(device));
        if let Some(driver) = &device.driver {
            let driver = format!("sys/bus/pci/drivers/{driver}");
            tree.link(&dir, "driver", &driver);
            tree.link(&driver, &name, &dir);
            tree.bytes(&driver, "bind", b"");
        }
        if let Some(group_type) = &device.iommu {
            let group = format!("sys/kernel/iommu_groups/{group}");
            tree.text(&group, "type", group_type);
            tree.link(&dir, "iommu_group", &group);
            tree.link(&format!("{group}/devices"), &name, &dir);
        }
    }
}

/// Configuration space as root reads it, laid out by the PCI Express base specification.
fn config(device: &Device) -> Vec<u8> {
    let mut space = vec![0; 4096];
    let mut put = |at: usize, bytes: &[u8]| space[at..at + bytes.len()].copy_from_slice(bytes);
    put(0x00, &device.vendor.to_le_bytes());
    put(0x02, &device.model.to_le_bytes());
    put(0x06, &[0x10]); // Status: there is a capability list,
    put(0x09, &device.class.to_le_bytes()[..3]);
    put(0x34, &[0x40]); // which starts here,
    put(0x40, &[0x10, 0x00, 0x02]); // with PCI Express, version 2.
    put(0x52, &0x0104_u16.to_le_bytes()); // Link status: 16 GT/s, x16.
    if let Kind::Bridge(bridge) = &device.kind {
        put(0x0e, &[0x01]);
        put(
            0x18,
            &[device.address.bus, bridge.secondary, bridge.subordinate],
        );
        put(0x42, &[(bridge.role as u8) << 4 | 0x02]);
        if let Some(control) = bridge.acs {
            put(0x100, &[0x0d, 0x00, 0x01, 0x00, 0x7f, 0x00]);
            put(0x106, &control.to_le_bytes());
        }
    }
    space
}

//! `sys/class/infiniband` and `sys/class/cxi`.

use super::Tree;
use crate::{Kind, Machine};

pub fn write(machine: &Machine, tree: &Tree) {
    for device in &machine.devices {
        let parent = device.sysfs_path();
        match &device.kind {
            Kind::Rdma { name, ports } => {
                let dir = tree.class_device(&parent, "infiniband", name);
                tree.text(&dir, "node_type", "1: CA");
                for (number, port) in (1..).zip(ports) {
                    let dir = format!("{dir}/ports/{number}");
                    let (state, physical) = match port.up {
                        true => ("4: ACTIVE", "5: LinkUp"),
                        false => ("1: DOWN", "3: Disabled"),
                    };
                    tree.text(&dir, "state", state);
                    tree.text(&dir, "phys_state", physical);
                    tree.text(&dir, "link_layer", &port.link_layer);
                    tree.text(&dir, "rate", &port.rate);
                    // The default subnet, then the port's own GUID.
                    let gid = format!(
                        "fe80:0000:0000:0000:b8e9:2403:{:04x}:{number:04x}",
                        device.address.bus
                    );
                    tree.text(&format!("{dir}/gids"), "0", gid);
                }
            }
            Kind::Slingshot { index, up } => {
                tree.class_device(&parent, "cxi", &format!("cxi{index}"));
                let net = tree.class_device(&parent, "net", &format!("hsn{index}"));
                tree.text(&net, "operstate", if *up { "up" } else { "down" });
            }
            _ => {}
        }
    }
}

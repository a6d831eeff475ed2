//! Virtual functions that a site wants its jobs to use.

use crate::config::NicSettings;
use crate::node::{Nic, Node};
use crate::sys::{Files, limits};

/// Adds to a freshly discovered node the virtual functions that `[nic] allow` asks for. Discovery
/// leaves out each one whose own adapter is on the node, since it is the same link.
///
/// `mlx5_*` also matches the functions that a host keeps for its guests. So a wildcard adds a function only if
/// the function's adapter cannot serve jobs. An exact name always adds it.
pub fn add_allowed_functions(files: &dyn Files, node: &mut Node, site: &NicSettings) {
    if site.allow.is_empty() {
        return;
    }
    let mut exact = site.allow.clone();
    exact.retain(|pattern| NicSettings::is_exact(pattern));
    let mut added = Vec::new();
    for (function, adapter) in Nic::virtual_functions(files, &node.nics) {
        let patterns = if adapter.active && site.permits(adapter) {
            &exact
        } else {
            &site.allow
        };
        let is_wanted = |port: &Nic| NicSettings::lists(patterns, port);
        // A host may have hundreds of functions, and only those that are wanted are worth reading.
        let mut ports = node.nics.iter().filter(|nic| nic.device == adapter.device);
        if ports.any(|nic| {
            is_wanted(&Nic {
                port: nic.port,
                ..function.clone()
            })
        }) {
            added.extend(function.ports(files));
        }
    }
    added.truncate(limits::NICS.saturating_sub(node.nics.len()));
    node.nics.extend(added);
    node.nics.sort_by_key(|nic| (nic.pci.address, nic.port));
}

//! The IP interfaces that UCX would use for TCP.
//!
//! The list must be UCX's own. It loses an interface that is missing, and warns on the program's
//! standard output about one that it would not have used.

use std::net::IpAddr;
use std::path::Path;

use crate::os::addresses::{self, Address};

/// `None` if the kernel does not say. `bridges` is UCX's setting to use those too.
pub(super) fn for_tcp(bridges: bool) -> Option<Vec<String>> {
    let is_bridge = |name: &str| {
        !bridges
            && Path::new("/sys/class/net")
                .join(name)
                .join("bridge")
                .exists()
    };
    choose(addresses::of_running_interfaces().ok()?, is_bridge)
}

fn choose(mut addresses: Vec<Address>, is_bridge: impl Fn(&str) -> bool) -> Option<Vec<String>> {
    addresses.retain(|address| {
        let link_local = match address.ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        // `eth0:1` is an address's label, and no interface.
        !link_local && !address.interface.contains(':')
    });
    let mut names: Vec<String> = addresses
        .into_iter()
        .map(|address| address.interface)
        .collect();
    names.sort_by(|a, b| (a == "lo", a).cmp(&(b == "lo", b)));
    names.dedup();
    // Newer releases pass over bridges, such as Docker's. Older ones need one if there is no other way out.
    let others: Vec<String> = names
        .iter()
        .filter(|name| !is_bridge(name))
        .cloned()
        .collect();
    if others.iter().any(|name| name != "lo") {
        names = others;
    }
    Some(names).filter(|names| !names.is_empty() && !names.iter().any(|name| name.contains(',')))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(addresses: &[(&str, &str)]) -> Option<String> {
        let address = |&(interface, ip): &(&str, &str)| Address {
            interface: interface.into(),
            ip: ip.parse().unwrap(),
        };
        let is_bridge = |name: &str| ["docker0", "br0"].contains(&name);
        choose(addresses.iter().map(address).collect(), is_bridge).map(|names| names.join(","))
    }

    #[test]
    fn only_interfaces_that_ucx_would_use_are_named() {
        let addresses = [
            ("lo", "127.0.0.1"),
            ("ib0", "192.0.2.1"),
            ("ib0:1", "192.0.2.2"),
            ("idrac", "169.254.1.2"),
            ("docker0", "172.17.0.1"),
            ("veth1", "fe80::1"),
            ("eno1", "2001:db8::1"),
            ("ib0", "2001:db8::2"),
        ];
        assert_eq!(chosen(&addresses).unwrap(), "eno1,ib0,lo");
    }

    #[test]
    fn a_bridge_is_named_if_it_is_the_only_way_out() {
        assert_eq!(
            chosen(&[("lo", "::1"), ("br0", "192.0.2.1")]).unwrap(),
            "br0,lo"
        );
    }

    #[test]
    fn there_is_no_list_if_it_could_not_be_whole() {
        assert_eq!(chosen(&[]), None);
        assert_eq!(chosen(&[("lo", "::1"), ("a,b", "192.0.2.1")]), None);
    }
}

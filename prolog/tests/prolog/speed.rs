//! Narrow PCIe links, ports that are down and NUMA balancing, none of which drains a node.

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_testkit::CpuVendor::{Amd, Arm};
use gpu_affinity_testkit::{Kind, Machine, Slot, amd, infiniband, nvidia, switch};

use crate::nodes::{Tree, assert_has, devices, server, summary};

/// A switch at 01:00.0 with a GPU at 03:00.0 and a rail at 04:00.0, and a storage adapter at 05:00.0.
fn with_a_switch() -> Machine {
    server(
        Amd,
        [
            switch([nvidia(0), infiniband("mlx5_0")]),
            infiniband("mlx5_1"),
        ],
    )
}

/// The link above this function has so many lanes, and every end has 16 but for those of `limited`.
fn narrowed(machine: &Machine, function: &str, lanes: &str, limited: &str) -> Tree {
    let file = |function: &str, name| format!("sys/bus/pci/devices/{function}/{name}");
    let tree = machine
        .devices
        .iter()
        .fold(Tree::of(machine), |tree, device| {
            let address = device.address.to_string();
            let most = if address == limited { lanes } else { "16" };
            tree.with(&file(&address, "max_link_width"), most)
        });
    tree.with(&file(function, "current_link_width"), lanes)
        .with(&file(function, "current_link_speed"), "5.0 GT/s PCIe")
}

#[test]
fn a_narrow_link_anywhere_above_a_gpu_or_a_rail_is_a_warning() {
    let (gpu, rail) = ("0000:03:00.0", "0000:04:00.0");
    for (function, beneath) in [
        (gpu, &[gpu][..]),
        (rail, &[rail]),
        ("0000:01:00.0", &[gpu, rail]),
    ] {
        let tree = narrowed(&with_a_switch(), function, "8", "");
        assert_eq!(tree.summary(), "warn pcie-width");
        let finding = tree.finding(HealthCheck::PcieWidth);
        assert_eq!(devices(&finding), beneath);
        assert_has(&finding.message, "x8 of x16 between");
    }
}

#[test]
fn only_the_links_of_the_ports_that_serve_jobs_count() {
    let (rail, storage) = ("0000:04:00.0", "0000:05:00.0");
    let findings = |port, toml| summary(&narrowed(&with_a_switch(), port, "8", "").report(toml));
    let (denied, allowed) = ("nic.deny = ['mlx5_0']", "nic.allow = ['mlx5_0', 'mlx5_1']");
    let moved = "devices.'0000:03:00.0'.switch = 'a'\ndevices.'0000:05:00.0'.switch = 'a'";
    assert_eq!(findings(rail, denied), "");
    for toml in [denied, allowed, moved] {
        assert_eq!(findings(storage, toml), "warn pcie-width", "{toml}");
    }

    // A GPU at 03:00.0, a rail, and at 05:00.0 a slower port for the site's front end.
    let ports = [infiniband("mlx5_0"), infiniband("mlx5_1")];
    let machine = server(Amd, [switch([nvidia(0)].into_iter().chain(ports))]);
    let rate = "sys/class/infiniband/mlx5_1/ports/1/rate";
    let tree = narrowed(&machine, "0000:05:00.0", "8", "");
    assert_eq!(tree.summary(), "warn pcie-width");
    assert_eq!(tree.with(rate, "25 Gb/sec (1X EDR)").summary(), "");
}

/// nvidia-smi's manual says that an idle GPU may lower its link's width as well as its speed.
#[test]
fn a_narrow_link_at_its_lowest_speed_is_a_note_whatever_the_sites_level() {
    let speed = "sys/bus/pci/devices/0000:03:00.0/current_link_speed";
    let idle = narrowed(&with_a_switch(), "0000:03:00.0", "1", "").with(speed, "2.5 GT/s PCIe");
    for toml in ["", "prolog.levels.pcie-width = 'refuse'"] {
        assert_eq!(summary(&idle.report(toml)), "note pcie-width");
    }
}

#[test]
fn a_gpu_whose_own_port_is_down_is_a_warning_unless_the_site_denies_that_port() {
    let with = |second: Vec<Slot>| {
        let first = switch([nvidia(0), infiniband("mlx5_0")]);
        let storage = infiniband("mlx5_9").down();
        let second = switch([nvidia(1)].into_iter().chain(second));
        Tree::of(&server(Amd, [first, second, storage]))
    };
    let down = with(vec![infiniband("mlx5_1").down()]);
    assert_eq!(down.summary(), "warn nic-down");
    let finding = down.finding(HealthCheck::NicDown);
    assert_eq!(devices(&finding), ["0000:07:00.0", "0000:08:00.0"]);
    assert_has(&finding.message, "port of 0000:07:00.0 is down: mlx5_1:1.");
    assert_eq!(summary(&down.report("nic.deny = ['mlx5_1']")), "");
    let spare = with(vec![infiniband("mlx5_1"), infiniband("mlx5_2").down()]);
    assert_eq!(spare.summary(), "");
}

#[test]
fn a_link_that_is_only_slow_or_as_wide_as_one_end_is_healthy() {
    for (function, lanes, limited) in [
        ("0000:03:00.0", "16", ""),
        ("0000:03:00.0", "8", "0000:03:00.0"),
        ("0000:03:00.0", "8", "0000:02:00.0"),
        ("0000:03:00.0", "0", ""),
        // It serves no job.
        ("0000:05:00.0", "4", ""),
    ] {
        assert_eq!(
            narrowed(&with_a_switch(), function, lanes, limited).summary(),
            ""
        );
    }
    let mut guest = with_a_switch();
    guest.hypervisor = true;
    assert_eq!(narrowed(&guest, "0000:03:00.0", "8", "").summary(), "");
}

#[test]
fn numa_balancing_is_noted_only_where_the_vendor_advises_against_it() {
    let instinct = |gfx| {
        let gpu = amd(1, 128).with(|device| {
            if let Kind::Amd(amd) = &mut device.kind {
                amd.gfx = gfx;
            }
        });
        Tree::of(&server(Amd, [gpu]))
    };
    let on_arm = |node: &str| {
        Tree::of(&server(Arm, [nvidia(0)]))
            .with("proc/driver/nvidia/gpus/0000:01:00.0/numa_status", node)
    };
    for (tree, setting, expected) in [
        (instinct(90402), "1", "note numa-balancing"),
        (instinct(90402), "0", ""),
        (instinct(90010), "1", ""),
        (
            on_arm("Node: 1\nStatus: online"),
            "1",
            "note numa-balancing",
        ),
        (on_arm("Node: -1\nStatus: disabled"), "1", ""),
    ] {
        assert_eq!(
            tree.with("proc/sys/kernel/numa_balancing", setting)
                .summary(),
            expected
        );
    }
}

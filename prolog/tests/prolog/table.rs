//! Each row of the decision table in docs/prolog.md, and the nodes that fool a search of the
//! kernel command line.

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_testkit::CpuVendor::{Amd, Arm, Intel, Power};
use gpu_affinity_testkit::{
    Kind, Machine, Slot, amd, bmc, functions, infiniband, intel, machines, nvidia, nvswitch,
    slingshot,
};

use crate::nodes::{Tree, assert_has, devices, pair, server, summary};

fn judged(machine: Machine) -> String {
    Tree::of(&machine).summary()
}

fn amd_gpu(position: u32, gfx: u32, hive: u64, partitions: u32) -> Slot {
    amd(1 + position * partitions, 128 + 8 * position).with(|device| {
        if let Kind::Amd(gpu) = &mut device.kind {
            (gpu.gfx, gpu.hive, gpu.partitions) = (gfx, hive, partitions);
        }
    })
}

/// The CUDA programming guide names no CPU vendor, and NVIDIA/nccl#257 is an Intel host.
#[test]
fn translated_pcie_peers_are_refused_on_either_cpu() {
    for (vendor, group) in [(Amd, "DMA"), (Amd, "DMA-FQ"), (Intel, "DMA-FQ")] {
        let tree = Tree::of(&pair(vendor, group));
        assert_eq!(tree.summary(), "refuse iommu-peers");
        let finding = tree.finding(HealthCheck::IommuPeers);
        assert_eq!(devices(&finding), ["0000:01:00.0", "0000:02:00.0"]);
        assert_has(&finding.message, &format!("type is {group})"));
    }
    let cards = [intel(128, 2), intel(129, 2)];
    assert_eq!(
        judged(server(Intel, cards).iommu("DMA")),
        "refuse iommu-peers"
    );
}

#[test]
fn one_translated_gpu_among_pass_through_peers_is_enough() {
    let mut machine = pair(Amd, "identity");
    machine.gpus_mut()[1].iommu = Some("DMA".into());
    let finding = Tree::of(&machine).finding(HealthCheck::IommuPeers);
    assert_has(&finding.message, "DMA for 0000:02:00.0 (");
}

#[test]
fn the_group_type_decides_and_the_command_line_does_not() {
    let built_in = Tree::of(&pair(Amd, "identity")).with("proc/cmdline", "ro quiet");
    assert_eq!(built_in.summary(), "");
    for line in ["ro iommu=pt", "iommu=pt iommu=nopt", "iommu=soft"] {
        let tree = Tree::of(&pair(Amd, "DMA-FQ")).with("proc/cmdline", line);
        assert_eq!(tree.summary(), "refuse iommu-peers", "{line}");
    }
    assert_eq!(judged(server(Amd, [nvidia(0), nvidia(1)])), "", "no IOMMU");
}

#[test]
fn guests_grace_and_power_pass_while_translated() {
    let guest = Machine {
        hypervisor: true,
        ..pair(Amd, "DMA")
    };
    for machine in [guest, pair(Arm, "DMA"), pair(Power, "DMA")] {
        assert_eq!(judged(machine), "");
    }
}

#[test]
fn gpus_handed_to_guests_do_not_count() {
    let vfio = |minor| nvidia(minor).driver("vfio-pci");
    assert_eq!(judged(server(Amd, [vfio(0), vfio(1)]).iommu("DMA")), "");
    assert_eq!(judged(server(Amd, [vfio(0), nvidia(1)]).iommu("DMA")), "");
    assert_eq!(judged(server(Amd, [bmc()]).iommu("DMA")), "");
}

#[test]
fn one_physical_gpu_has_no_peer() {
    for (name, slots) in [
        ("beside a BMC", vec![nvidia(0), bmc()]),
        (
            "beside a Ryzen's graphics",
            vec![nvidia(0), amd_gpu(0, 100306, 0, 1)],
        ),
        ("in 8 partitions", vec![amd_gpu(0, 90402, 0, 8)]),
        ("of 2 tiles", vec![intel(128, 2)]),
        (
            "beside a NIC that is down",
            vec![nvidia(0), infiniband("mlx5_0").down()],
        ),
    ] {
        assert_eq!(judged(server(Amd, slots).iommu("DMA")), "", "{name}");
    }
}

#[test]
fn a_virtual_function_is_not_a_second_gpu() {
    let tree = Tree::of(&server(Amd, [functions([nvidia(0), nvidia(1)])]).iommu("DMA"));
    assert_eq!(tree.summary(), "refuse iommu-peers");
    let physfn = tree.path("sys/bus/pci/devices/0000:01:00.1/physfn");
    std::os::unix::fs::symlink("../0000:01:00.0", physfn).unwrap();
    assert_eq!(tree.summary(), "");
}

#[test]
fn one_translated_gpu_with_an_rdma_nic_warns() {
    for nic in [infiniband("mlx5_0"), slingshot(0)] {
        assert_eq!(
            judged(server(Amd, [nvidia(0), nic]).iommu("DMA")),
            "warn iommu-nic"
        );
    }
}

/// ROCm's IOMMU page advises translation for Radeon peers; ROCm/rccl#1129 is two MI100 hanging.
#[test]
fn radeons_warn_where_instincts_are_refused() {
    let two = |gfx| server(Amd, [0, 1].map(|n| amd_gpu(n, gfx, 0, 1))).iommu("DMA");
    assert_eq!(judged(two(100100)), "warn iommu-radeon");
    assert_eq!(judged(two(110000)), "warn iommu-radeon");
    assert_eq!(judged(two(90008)), "refuse iommu-peers");
}

#[test]
fn any_gpu_in_a_hive_is_an_instinct_and_is_told_amds_advice() {
    for gfx in [90402, 120500] {
        let hive = |vendor| server(vendor, [0, 1].map(|n| amd_gpu(n, gfx, 7, 1))).iommu("DMA");
        assert_eq!(judged(hive(Amd)), "refuse iommu-amd-host");
        let on_intel = Tree::of(&hive(Intel));
        assert_eq!(on_intel.summary(), "warn iommu-nic");
        let message = on_intel.finding(HealthCheck::IommuNic).message;
        assert_has(
            &message,
            "AMD advises pass-through for Instinct GPUs on any CPU",
        );
    }
}

#[test]
fn joined_gpus_are_refused_only_on_an_amd_cpu() {
    let switched = || vec![nvidia(0), nvidia(1), nvswitch()];
    let hive = || vec![amd_gpu(0, 90010, 7, 1), amd_gpu(1, 90010, 7, 1)];
    // An HGX B200 shows its NVSwitches only as four InfiniBand functions of one device.
    let ports = || functions((0..4).map(|n| infiniband(&format!("mlx5_{n}"))));
    for slots in [switched(), hive(), vec![nvidia(0), nvidia(1), ports()]] {
        let on = |vendor| judged(server(vendor, slots.clone()).iommu("DMA-FQ"));
        assert_eq!(on(Amd), "refuse iommu-amd-host");
        assert_eq!(on(Intel), "warn iommu-nic");
    }
}

#[test]
fn two_hives_leave_pairs_on_pcie() {
    let gpus = [0, 1, 2, 3].map(|n| amd_gpu(n, 90008, 1 + u64::from(n / 2), 1));
    let finding = Tree::of(&server(Intel, gpus).iommu("DMA")).finding(HealthCheck::IommuPeers);
    assert_has(
        &finding.message,
        "4 of 6, such as 0000:01:00.0 and 0000:03:00.0",
    );
}

#[test]
fn frontier_is_refused_until_it_is_in_pass_through() {
    assert_eq!(
        judged(machines::frontier().iommu("DMA-FQ")),
        "refuse iommu-amd-host"
    );
    assert_eq!(judged(machines::frontier().iommu("identity")), "");
}

#[test]
fn evidence_that_cannot_be_had_warns_and_never_refuses() {
    for group in ["blocked", "unmanaged", "unknown", ""] {
        assert_eq!(judged(pair(Amd, group)), "warn iommu-unknown", "{group}");
    }
    let old_kernel = (Tree::of(&pair(Amd, "identity")))
        .without("sys/bus/pci/devices/0000:02:00.0/iommu_group/type");
    assert_eq!(
        devices(&old_kernel.finding(HealthCheck::IommuUnknown)),
        ["0000:02:00.0"]
    );
    let maybe_a_guest = Tree::of(&pair(Amd, "DMA")).without("proc/cpuinfo");
    assert_eq!(maybe_a_guest.summary(), "warn iommu-unknown");
}

/// Under `PrologFlags=RunInJob`, KFD shows only the job's own GPUs.
#[test]
fn a_gpu_that_kfd_hides_is_not_taken_for_a_pcie_peer() {
    let tree = Tree::of(&server(Intel, [0, 1].map(|n| amd_gpu(n, 90010, 7, 1))).iommu("DMA"));
    std::fs::remove_dir_all(tree.path("sys/class/kfd/kfd/topology/nodes/2")).unwrap();
    assert_eq!(tree.summary(), "warn iommu-unknown");
}

#[test]
fn the_site_sets_levels_and_report_never_refuses() {
    let peers = Tree::of(&pair(Amd, "DMA"));
    let nic = Tree::of(&server(Amd, [nvidia(0), infiniband("mlx5_0")]).iommu("DMA"));
    for (tree, toml, found, verdict) in [
        (&peers, "action = 'report'", "warn iommu-peers", "warn"),
        (
            &peers,
            "levels.iommu-peers = 'note'",
            "note iommu-peers",
            "pass",
        ),
        (&peers, "levels.iommu-peers = 'off'", "", "pass"),
        (
            &nic,
            "levels.iommu-nic = 'refuse'",
            "refuse iommu-nic",
            "refuse",
        ),
        (
            &nic,
            "levels.iommu-nic = 'refuse'\naction = 'report'",
            "warn iommu-nic",
            "warn",
        ),
    ] {
        let report = tree.report(&format!("[prolog]\n{toml}"));
        assert_eq!(
            (summary(&report).as_str(), report.verdict()),
            (found, verdict)
        );
        assert_eq!(report.refusal().is_some(), verdict == "refuse");
    }
}

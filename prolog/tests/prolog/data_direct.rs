//! Data Direct on a machine shaped like a GB300. The right bits are those that rdma-core's
//! `kernel-boot/rdma_topo` sets and checks.

use std::fs;
use std::os::unix::fs::symlink;

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_testkit::{CpuVendor, Cpus, Kind, Machine, Role, Slot};
use gpu_affinity_testkit::{infiniband, nvidia, other, switch};

use crate::nodes::{Tree, assert_has, devices};

const ROOT_PORT: &str = "0009:00:01.0";
const ABOVE_DMA: &str = "0009:02:00.0";
const DMA: &str = "0009:03:00.0";
const ABOVE_GPU: &str = "0009:02:01.0";
const INNER_PORT: &str = "0009:05:00.0";
const GPU: &str = "0009:06:00.0";
const ADAPTER: &str = "0000:01:00.0";
const ADAPTERS_ROOT_PORT: &str = "0000:00:01.0";

/// What Linux gives every port when it finds an IOMMU.
const KERNEL_DEFAULT: u16 = 0b001_1101;
const TUNED: [(&str, u16); 3] = [
    (ROOT_PORT, 0b001_1100),
    (ABOVE_DMA, 0b001_1001),
    (ABOVE_GPU, 0b001_0101),
];

/// One GPU and its adapter, with `beside_gpu` on the GPU's own switch. These ports have these bits, where
/// a later entry counts, and all others have the kernel's.
fn machine(beside_gpu: Option<Slot>, bits: &[(&str, u16)]) -> Machine {
    let cpus = Cpus {
        vendor: CpuVendor::Arm,
        ..Cpus::default()
    };
    let dma = other(0x080100, 0x15b3, 0x2100, "mlx5_ib");
    let inner = switch([nvidia(0)].into_iter().chain(beside_gpu));
    let adapter = infiniband("mlx5_0").with(|device| device.model = 0x1023);
    let mut machine = Machine::new(cpus)
        .host_bridge("0000:00", Some(0), [adapter])
        .host_bridge("0009:00", Some(0), [switch([dma, inner])]);
    for device in &mut machine.devices {
        let address = device.address.to_string();
        if let Kind::Bridge(bridge) = &mut device.kind {
            (device.vendor, device.model) = match bridge.role {
                Role::Root => (0x10de, 0x22b1),
                _ => (0x15b3, 0x197c),
            };
            let given = bits.iter().rfind(|it| it.0 == address);
            bridge.acs = bridge
                .acs
                .and(Some(given.map_or(KERNEL_DEFAULT, |it| it.1)));
        }
    }
    machine.iommu("DMA-FQ")
}

fn file(function: &str, name: &str) -> String {
    format!("sys/bus/pci/devices/{function}/{name}")
}

/// VPD with only the keyword V3, laid out as the PCI specification has it.
fn vpd(card: &str) -> Vec<u8> {
    let length = card.len() as u8;
    [
        &[0x90, length + 3, 0, b'V', b'3', length],
        card.as_bytes(),
        b"\x78",
    ]
    .concat()
}

/// Each function has an IOMMU group of its own.
fn in_separate_groups(machine: &Machine) -> Tree {
    Tree::of(machine)
        .with(&file(DMA, "vpd"), vpd("5eed"))
        .with(&file(ADAPTER, "vpd"), vpd("5eed"))
}

fn in_one_group(machine: &Machine) -> Tree {
    let tree = in_separate_groups(machine).without(&file(DMA, "iommu_group"));
    let of_gpu = fs::read_link(tree.path(&file(GPU, "iommu_group"))).unwrap();
    // The GPU is two ports deeper than the DMA function.
    let group = of_gpu.strip_prefix("../..").unwrap();
    symlink(group, tree.path(&file(DMA, "iommu_group"))).unwrap();
    tree
}

#[test]
fn a_tuned_node_passes() {
    assert_eq!(in_one_group(&machine(None, &TUNED)).summary(), "");
}

#[test]
fn a_stock_node_is_told_each_port_and_the_kernel_argument() {
    let tree = in_separate_groups(&machine(None, &[]));
    assert_eq!(tree.summary(), "warn data-direct");
    let finding = tree.finding(HealthCheck::DataDirect);
    assert_eq!(
        devices(&finding),
        [ROOT_PORT, ABOVE_DMA, ABOVE_GPU, DMA, GPU]
    );
    let argument = format!("xx111x0@{ROOT_PORT};xx110x1@{ABOVE_DMA};xx101x1@{ABOVE_GPU}");
    assert_has(&finding.remedy, &format!("pci=config_acs=\"{argument}\""));
    assert!(!finding.remedy.contains("setpci"), "{}", finding.remedy);
}

#[test]
fn each_bit_that_matters_is_judged_at_each_port_and_no_other() {
    let others = [INNER_PORT, ADAPTERS_ROOT_PORT].map(|port| (port, KERNEL_DEFAULT));
    for (port, right) in TUNED.into_iter().chain(others) {
        for bit in 0..7 {
            let bits = [&TUNED[..], &[(port, right ^ 1 << bit)]].concat();
            let findings = in_one_group(&machine(None, &bits)).report("").findings;
            let found = Vec::from_iter(findings.iter().flat_map(devices));
            let expected: &[&str] = if [0, 2, 3, 4].contains(&bit) {
                &[port]
            } else {
                &[]
            };
            assert_eq!(found, expected, "bit {bit}");
        }
    }
}

/// As after `setpci`, which changes the bits once the kernel has made its groups.
#[test]
fn the_right_bits_do_not_make_up_for_separate_groups_or_none() {
    let mut without_iommu = machine(None, &TUNED);
    (without_iommu.devices.iter_mut()).for_each(|device| device.iommu = None);
    for machine in [machine(None, &TUNED), without_iommu] {
        let finding = in_separate_groups(&machine).finding(HealthCheck::DataDirect);
        assert_eq!(devices(&finding), [DMA, GPU]);
    }
}

#[test]
fn an_unknown_shape_is_named_and_is_advised_no_bits() {
    let disk = other(0x010802, 0x144d, 0xa80a, "nvme");
    let unpaired = in_one_group(&machine(None, &TUNED)).with(&file(ADAPTER, "vpd"), vpd("0dd"));
    for (tree, why) in [
        (in_one_group(&machine(Some(disk), &TUNED)), "other devices"),
        (
            in_one_group(&machine(Some(nvidia(1)), &TUNED)),
            "exactly one GPU",
        ),
        (unpaired, "matches no adapter's"),
    ] {
        let finding = tree.finding(HealthCheck::DataDirect);
        assert_has(&finding.message, why);
        assert!(!finding.remedy.contains("config_acs"), "{}", finding.remedy);
    }
}

#[test]
fn a_port_that_only_root_can_read_is_unknown() {
    let tree = in_one_group(&machine(None, &TUNED)).with(&file(ROOT_PORT, "config"), [0; 64]);
    assert_eq!(tree.summary(), "note acs-unknown");
}

//! ACS on the paths between peers.

use std::fs;
use std::process::Command;

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_core::node::Acs;
use gpu_affinity_core::sys::Files;
use gpu_affinity_testkit::CpuVendor::{Amd, Arm};
use gpu_affinity_testkit::{Kind, Machine, bmc, infiniband, nvidia, switch};

use crate::nodes::{Tree, assert_has, devices, server};

/// What Linux writes to a port's ACS control register when it finds an IOMMU.
const ENABLED: u16 = 0x1d;
pub const PORT_CONFIG: &str = "sys/bus/pci/devices/0000:02:00.0/config";

fn with_acs(mut machine: Machine, control: u16) -> Machine {
    for device in &mut machine.devices {
        if let Kind::Bridge(bridge) = &mut device.kind {
            bridge.acs = Some(control);
        }
    }
    machine.iommu("identity")
}

/// Two GPUs under the downstream ports 0000:02:00.0 and 0000:02:01.0.
pub fn switched_pair(control: u16) -> Machine {
    with_acs(server(Amd, [switch([nvidia(0), nvidia(1)])]), control)
}

/// Config space that holds these words, each at its offset.
pub fn config(words: &[(usize, u32)]) -> Vec<u8> {
    let mut space = vec![0; 4096];
    for (offset, word) in words {
        space[*offset..offset + 4].copy_from_slice(&word.to_le_bytes());
    }
    space
}

/// An extended capability's header, version 1.
pub fn header(id: u16, next: usize) -> u32 {
    u32::from(id) | 1 << 16 | (next as u32) << 20
}

/// `pci_bridge_has_acs_redir` in the kernel's drivers/pci/p2pdma.c tests RR, CR and EC.
#[test]
fn only_the_redirect_bits_count() {
    for bit in 0..7 {
        let expected = if [2, 3, 5].contains(&bit) {
            "warn acs-redirect"
        } else {
            ""
        };
        assert_eq!(
            Tree::of(&switched_pair(1 << bit)).summary(),
            expected,
            "bit {bit}"
        );
    }
}

#[test]
fn only_the_ports_between_peers_count() {
    let inner = switch([
        switch([nvidia(0), bmc()]),
        switch([infiniband("mlx5_0")]),
        bmc(),
    ]);
    let lone = switch([nvidia(1), infiniband("mlx5_1").down()]);
    let machine = with_acs(server(Amd, [switch([inner]), lone, nvidia(2)]), ENABLED);
    let nic = machine
        .devices
        .iter()
        .find(|it| it.nic_name().as_deref() == Some("mlx5_0"));
    // Above each are a root port and three switches. They share the first switch's downstream port.
    let paths = [&machine.gpus()[0].upstream, &nic.unwrap().upstream];
    let mut expected: Vec<String> = (paths.iter().flat_map(|path| [path[4], path[6]]))
        .map(|port| port.to_string())
        .collect();
    expected.sort();
    assert_eq!(
        devices(&Tree::of(&machine).finding(HealthCheck::AcsRedirect)),
        expected
    );
}

#[test]
fn guests_and_arm_hosts_need_their_acs() {
    let guest = Machine {
        hypervisor: true,
        ..switched_pair(ENABLED)
    };
    let arm = Machine {
        vendor: Arm,
        ..switched_pair(ENABLED)
    };
    assert_eq!(
        [guest, arm].map(|machine| Tree::of(&machine).summary()),
        ["", ""]
    );
}

/// The kernel's `pci_read_config` gives 64 bytes without CAP_SYS_ADMIN, and 256 without MMCONFIG.
#[test]
fn short_config_space_is_unknown_and_not_clean() {
    for length in [0, 64, 256, 0x106] {
        let tree = Tree::of(&switched_pair(0));
        let whole = fs::read(tree.path(PORT_CONFIG)).unwrap();
        let tree = tree.with(PORT_CONFIG, &whole[..length]);
        assert_eq!(tree.summary(), "note acs-unknown", "{length} bytes");
        assert_eq!(
            devices(&tree.finding(HealthCheck::AcsUnknown)),
            ["0000:02:00.0"]
        );
    }
}

#[test]
fn a_list_that_makes_no_sense_is_corrupt_and_not_clean() {
    for space in [
        config(&[(0x100, header(1, 0x100))]),
        config(&[(0x100, header(1, 0x200)), (0x200, header(2, 0x103))]),
        config(&[(0x100, header(1, 0x40))]),
        config(&[(0x100, header(1, 0xffc)), (0xffc, header(0xd, 0))]),
        vec![0xff; 4096],
    ] {
        let tree = Tree::of(&switched_pair(0)).with(PORT_CONFIG, space);
        assert_eq!(tree.summary(), "warn acs-corrupt");
    }
}

#[test]
fn a_devices_serial_number_is_not_read() {
    let acs = [
        (0x100, header(3, 0x200)),
        (0x200, header(0xd, 0)),
        (0x204, 0x001d_007f),
    ];
    let serial = [(0x104, 0x1234_5678), (0x108, 0x9abc_def0)];
    let tree = Tree::of(&switched_pair(0)).with(PORT_CONFIG, config(&[&acs[..], &serial].concat()));
    assert_eq!(tree.host().read(PORT_CONFIG, 4096).unwrap(), config(&acs));
}

/// pciutils reads the same bytes, and its setpci runs the remedy without writing.
#[test]
fn pciutils_agrees_on_the_register_and_takes_the_remedy() {
    if Command::new("lspci").arg("--version").output().is_err() {
        return crate::bed::skip("pciutils is not installed");
    }
    let tree = Tree::of(&switched_pair(0));
    let list = [
        (0x100, header(1, 0xf24)),
        (0xf24, header(0xd, 0)),
        (0xf28, 0x001d_007f),
    ];
    let mut space = config(&list);
    space[..0x100].copy_from_slice(&fs::read(tree.path(PORT_CONFIG)).unwrap()[..0x100]);
    let row = |(row, bytes): (usize, &[u8])| {
        let bytes: String = bytes.iter().map(|byte| format!(" {byte:02x}")).collect();
        format!("{:03x}:{bytes}\n", row * 16)
    };
    let dump: String = space.chunks(16).enumerate().map(row).collect();
    let tree =
        (tree.with("dump", format!("0000:02:00.0 bridge\n{dump}"))).with(PORT_CONFIG, &space);
    let shell = |script: &str| {
        let output = Command::new("sh")
            .args(["-c", script])
            .current_dir(tree.path(""))
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_has(
        &shell("lspci -F dump -vvv"),
        "ACSCtl:\tSrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl-",
    );
    assert_eq!(Acs::parse(&space), Acs::Control(ENABLED));
    let remedy = tree.finding(HealthCheck::AcsRedirect).remedy;
    let dry = "setpci() { command setpci -A dump -O dump.name=dump -D -v \"$@\"; }";
    let done = shell(&format!("{dry}\n{}", remedy.lines().last().unwrap()));
    assert_has(&done, "@f2a 001d->(0000:002c)->0011");
}

#[test]
fn the_redirect_is_to_stay_while_the_iommu_translates() {
    let remedy = |machine| Tree::of(&machine).finding(HealthCheck::AcsRedirect).remedy;
    assert!(remedy(switched_pair(ENABLED).iommu("DMA")).starts_with("First stop the IOMMU"));
    assert!(remedy(switched_pair(ENABLED)).starts_with("Turn ACS off"));
}

//! IOMMU faults in the kernel log. The messages follow the format strings in the kernel's
//! drivers/iommu/amd/iommu.c and drivers/iommu/intel/dmar.c.

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_core::sys::Files;
use gpu_affinity_testkit::CpuVendor::{Amd, Intel};
use gpu_affinity_testkit::{Cpus, Machine, bmc, nvidia};

use crate::nodes::{Tree, assert_has, devices, pair};

/// Every way that a fault names a device: `{long}` is `0000:02:00.0`, and `{short}` `02:00.0`.
pub const FORMS: [&str; 7] = [
    "nvidia {long}: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0011 address=0xf0139068 flags=0x0020]",
    "AMD-Vi: Event logged [IO_PAGE_FAULT device={long} domain=0x0011 address=0x1000 flags=0x0020]",
    "AMD-Vi: Event logged [IO_PAGE_FAULT device={short} domain=0x0011 address=0x1000 flags=0x0020]",
    "iommu ivhd0: AMD-Vi: Event logged [IOTLB_INV_TIMEOUT device={long} address=0x1001c0]",
    "pci 0000:00:00.2: AMD-Vi: Event logged [INVALID_DEVICE_REQUEST device={short} pasid=0x00000 address=0xfd flags=0x0a00]",
    "DMAR: [DMA Write NO_PASID] Request device [{short}] fault addr 0xc0139000 [fault reason 0x71] SM: Present bit in first-level paging entry is clear",
    "DMAR: [DMA Read] Request device [{short}] fault addr c0139000 [fault reason 06] PTE Read access is not set",
];

pub fn record(form: &str, address: &str) -> String {
    let short = address.split_once(':').unwrap().1;
    let message = form.replace("{long}", address).replace("{short}", short);
    format!("3,812,7400112,-;{message}\n SUBSYSTEM=pci\n")
}

fn logged(records: &str) -> Tree {
    Tree::of(&pair(Amd, "identity")).with("dev/kmsg", records)
}

#[test]
fn every_form_of_fault_names_its_gpu() {
    let linux_5_14 = "DMAR: [DMA Read NO_PASID] Request device [0x02:0x00.0] fault addr 0x0 [fault reason 0x06] PTE";
    for form in FORMS.into_iter().chain([linux_5_14]) {
        let tree = logged(&record(form, "0000:02:00.0").repeat(3));
        assert_eq!(tree.summary(), "warn iommu-faults", "{form}");
        let finding = tree.finding(HealthCheck::IommuFaults);
        assert_eq!(devices(&finding), ["0000:02:00.0"]);
        assert_has(&finding.message, "0000:02:00.0 (3)");
    }
}

/// Found by fuzzing.
#[test]
fn a_record_that_ends_with_the_address_still_counts() {
    let cut = record(
        "AMD-Vi: Event logged [IO_PAGE_FAULT device={short}",
        "0000:02:00.0",
    );
    assert_eq!(logged(&cut).summary(), "warn iommu-faults");
}

#[test]
fn other_devices_faults_and_other_messages_do_not_count() {
    let others = FORMS.map(|form| record(form, "0000:00:01.0"));
    let rest = [
        "DMAR: [INTR-REMAP] Request device [{short}] fault index 0x0 [fault reason 0x25] Blocked",
        "DMAR: DRHD: handling fault status reg 2",
        "nvidia {long}: Adding to iommu group 12",
    ];
    let rest = rest.map(|form| record(form, "0000:02:00.0"));
    assert_eq!(logged(&(others.concat() + &rest.concat())).summary(), "");
}

/// A site may let faults drain a node, so a user must not be able to put one in the log.
#[test]
fn text_from_a_process_is_not_a_fault() {
    for form in FORMS {
        let written = record(form, "0000:02:00.0").replacen("3,", "11,", 1);
        let quoted = record(&format!("audit: type=1400 name=x: {form}"), "0000:02:00.0");
        assert_eq!(logged(&(written + &quoted)).summary(), "", "{form}");
    }
}

#[test]
fn a_fault_without_a_domain_counts_only_if_one_device_fits() {
    let cpus = Cpus {
        vendor: Intel,
        ..Cpus::default()
    };
    let alone = Machine::new(cpus).host_bridge("0001:00", Some(0), [nvidia(0)]);
    let shared = alone.clone().host_bridge("0000:00", Some(0), [bmc()]);
    let judged = |machine| {
        Tree::of(machine)
            .with("dev/kmsg", record(FORMS[5], "0001:01:00.0"))
            .summary()
    };
    assert_eq!(judged(&alone), "warn iommu-faults");
    assert_eq!(judged(&shared), "");
}

#[test]
fn stalls_and_an_unreadable_log_are_notes() {
    let stalled = logged("1,9,5,-;AMD-Vi: Completion-Wait loop timed out\n");
    assert_eq!(stalled.summary(), "note iommu-stalls");
    assert_eq!(
        stalled.without("dev/kmsg").summary(),
        "note kernel-log-unknown"
    );
}

#[test]
fn nothing_private_is_read_out_of_the_log_or_the_command_line() {
    let fault = record(FORMS[0], "0000:02:00.0");
    let tree = logged(&format!("6,1,0,-;usb 1-1: SerialNumber: 8842\n{fault}"))
        .with(
            "proc/cmdline",
            "ip=::::gpu07 iommu=pt root=UUID=1 -- iommu=nopt\n",
        )
        .with(
            "proc/driver/nvidia/version",
            "NVRM version: 550.54 Release Build (me@gpu07) Thu\n",
        );
    let text = |path| tree.host().text(path).unwrap();
    assert_eq!(text("dev/kmsg"), fault.lines().next().unwrap());
    assert_eq!(text("proc/cmdline"), "iommu=pt");
    assert_eq!(
        text("proc/driver/nvidia/version"),
        "NVRM version: 550.54 Release Build"
    );
}

//! The remedies, pasted into a shell whose `/etc` is a scratch directory.

use std::process::Command;

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_testkit::CpuVendor::{self, Amd, Intel};

use crate::nodes::{Tree, assert_has, pair};

/// The boot loader's tools, which print what the next boot would get. The order of the files is
/// that of Debian's grub-mkconfig.
const TOOLS: &str = r#"
update-grub() {
    for file in etc/default/grub etc/default/grub.d/*.cfg; do [ -e "$file" ] && . "./$file"; done
    echo "boot: $GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT"
}
grub2-mkconfig() { [ "$*" = "-o /boot/grub2/grub.cfg" ] && update-grub; }
grubby() { printf '<%s>' "$@"; }
"#;

fn node(vendor: CpuVendor, id: &str) -> Tree {
    Tree::of(&pair(vendor, "DMA")).with("etc/os-release", format!("ID={id}\n"))
}

/// Whether the command succeeded, and its last line of output.
fn paste(tree: &Tree) -> (bool, String) {
    let remedy = tree.finding(HealthCheck::IommuPeers).remedy;
    let commands: Vec<&str> = remedy.lines().filter(|it| it.starts_with("    ")).collect();
    assert_eq!(commands.len(), 1, "{remedy}");
    let script = TOOLS.to_owned() + &commands[0].replace(" /etc/", " etc/");
    let output = Command::new("bash")
        .args(["-c", &script])
        .current_dir(tree.path(""))
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    (
        output.status.success(),
        text.lines().last().unwrap_or("").into(),
    )
}

#[test]
fn ubuntu_keeps_its_arguments_and_those_of_a_cloud_drop_in() {
    let tree = node(Amd, "ubuntu")
        .with(
            "etc/default/grub",
            "GRUB_CMDLINE_LINUX=\"audit=1\"\nGRUB_CMDLINE_LINUX_DEFAULT=\"quiet\"\n",
        )
        .with(
            "etc/default/grub.d/50-cloudimg-settings.cfg",
            "GRUB_CMDLINE_LINUX_DEFAULT=\"console=ttyS0 iommu=nopt\"\n",
        );
    assert_eq!(
        paste(&tree),
        (
            true,
            "boot: audit=1 console=ttyS0 iommu=nopt iommu=pt".into()
        )
    );
}

#[test]
fn suse_keeps_its_arguments_in_either_kind_of_quotes() {
    for quote in ['"', '\''] {
        let grub = format!(
            "GRUB_CMDLINE_LINUX_DEFAULT={quote}splash=silent quiet{quote} \nGRUB_CMDLINE_LINUX=\"audit=1\"\n"
        );
        let tree = node(Intel, "sles").with("etc/default/grub", grub);
        assert_eq!(
            paste(&tree),
            (
                true,
                "boot: audit=1 splash=silent quiet intel_iommu=on iommu=pt".into()
            )
        );
    }
}

#[test]
fn suse_fails_aloud_if_there_is_no_line_to_add_to() {
    let tree = node(Amd, "sles").with("etc/default/grub", "GRUB_TIMEOUT=8\n");
    assert_eq!(paste(&tree), (false, String::new()));
}

#[test]
fn rhel_adds_the_arguments_to_every_kernel() {
    let expected = "<--update-kernel=ALL><--args=intel_iommu=on iommu=pt>";
    assert_eq!(paste(&node(Intel, "rhel")), (true, expected.into()));
}

#[test]
fn an_unknown_distribution_gets_all_three_and_no_made_up_option() {
    let remedy = node(Amd, "arch").finding(HealthCheck::IommuPeers).remedy;
    for part in [
        "update-grub",
        "grubby",
        "grub2-mkconfig",
        "amd_iommu=off",
        "255 CPUs",
    ] {
        assert_has(&remedy, part);
    }
    assert!(
        !remedy.contains("amd_iommu=on") && !remedy.contains("intel_iommu"),
        "{remedy}"
    );
}

#[test]
fn pass_through_is_not_advised_where_it_is_already_asked_for() {
    let args = |line| paste(&node(Amd, "rhel").with("proc/cmdline", line)).1;
    assert_has(&args("iommu=pt"), "<--args=amd_iommu=off>");
    assert_has(&args("iommu=pt iommu.passthrough=0"), "<--args=iommu=pt>");
}

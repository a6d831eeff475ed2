//! `gpu-affinity check`: its output and exit codes. The verdicts themselves are tested in `prolog/`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use gpu_affinity_testkit::{Cpus, Kind, Machine, infiniband, nvidia, switch};
use serde_json::{Value, json};
use tempfile::TempDir;

/// An AMD host with two GPUs, 0000:03:00.0 and 0000:04:00.0, and a NIC under one switch.
fn machine(group: &str) -> Machine {
    let cards = switch([nvidia(0), nvidia(1), infiniband("mlx5_0")]);
    Machine::new(Cpus::default())
        .host_bridge("0000:00", Some(0), [cards])
        .iommu(group)
}

/// The exit code, and stdout followed by stderr. There is no PATH.
fn run(node: &Path, arguments: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-affinity"));
    let output = command
        .env_clear()
        .arg("--node")
        .arg(node)
        .args(arguments)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

fn write(tree: &TempDir, name: &str, text: &str) -> String {
    let path = tree.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    path.display().to_string()
}

#[test]
fn a_refusal_exits_1_with_one_line_of_json() {
    let (code, text) = run(machine("DMA").tree().path(), &["check", "--json"]);
    assert_eq!((code, text.lines().count()), (1, 1));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(
        (&report["format"], &report["verdict"]),
        (&json!(1), &json!("refuse"))
    );
    let finding = report["findings"][0].as_object().unwrap();
    assert!(
        finding
            .keys()
            .eq(["check", "verdict", "devices", "message", "remedy"])
    );
    assert_eq!(
        (&finding["check"], &finding["verdict"]),
        (&json!("iommu-peers"), &json!("refuse"))
    );
    assert_eq!(finding["devices"], json!(["0000:03:00.0", "0000:04:00.0"]));
}

#[test]
fn a_pass_says_what_it_rests_on_and_what_is_unknown() {
    let tree = machine("identity").tree();
    write(
        &tree,
        "sys/bus/pci/devices/0000:02:01.0/config",
        &"\0".repeat(64),
    );
    let (code, text) = run(tree.path(), &["check"]);
    assert_eq!(code, 0);
    for part in [
        "pass-through (identity): 2\n",
        "switch ports between peers: 3; redirecting: 0; unknown: 1\n",
        "  pass\n",
        "note: acs-unknown: ",
        "note: kernel-log-unknown: ",
    ] {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[test]
fn report_exits_0_and_bad_input_2() {
    let tree = machine("DMA").tree();
    let with = |toml| {
        run(
            tree.path(),
            &[
                "check",
                "--json",
                "--config",
                &write(&tree, "site.toml", toml),
            ],
        )
    };
    let (code, text) = with("[prolog]\naction = 'report'");
    assert!(
        code == 0 && text.starts_with(r#"{"format":1,"verdict":"warn""#),
        "{text}"
    );
    let (code, text) = with("[prolog]\naction = 'reprot'");
    assert!(code == 2 && text.contains("site.toml: line 2"), "{text}");
    assert_eq!(run(&tree.path().join("proc"), &["check"]).0, 2);
}

#[test]
fn a_capture_gets_the_findings_of_its_machine() {
    let mut machine = machine("DMA-FQ");
    for device in &mut machine.devices {
        if let Kind::Bridge(bridge) = &mut device.kind {
            bridge.acs = Some(0x1d);
        }
    }
    let tree = machine.tree();
    write(
        &tree,
        "etc/os-release",
        "ID=rocky\nID_LIKE=\"rhel centos fedora\"\n",
    );
    write(&tree, "proc/cmdline", "ro iommu=pt\n");
    let fault = "3,1,1,-;nvidia 0000:04:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0011 address=0x1000 flags=0x0020]\n";
    write(&tree, "dev/kmsg", fault);
    let capture = tree.path().join("node.tar.gz");
    assert_eq!(
        run(tree.path(), &["capture", capture.to_str().unwrap()]).0,
        0
    );
    let direct = run(tree.path(), &["check"]);
    for part in ["acs-redirect", "iommu-faults", "grubby", "already asks"] {
        assert!(direct.1.contains(part), "{part:?} is not in:\n{}", direct.1);
    }
    assert_eq!(run(&capture, &["check"]), direct);
}

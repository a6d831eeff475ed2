//! Virtual machines that hide locality, and the overrides that give it back.

use std::path::Path;

use crate::fleet;
use crate::run::{self, json, json_with, tasks};

/// Azure's published layout of NDv4: GPU pairs on NUMA nodes 1, 0, 3 and 2, each with two HCAs.
fn ndv4_file() -> String {
    let cpu = |(numa, (gpus, nics)): (usize, ([u32; 2], [u32; 2]))| {
        let devices = [gpus, nics]
            .concat()
            .into_iter()
            .map(|domain| format!("<pci busid=\"{domain:04x}:00:00.0\"/>\n"));
        format!(
            "<cpu numaid=\"{numa}\">\n<pci busid=\"ffff:ff:0{numa}.0\">\n{}</pci>\n</cpu>\n",
            devices.collect::<String>()
        )
    };
    let nodes = [
        ([3, 4], [0x103, 0x104]),
        ([1, 2], [0x101, 0x102]),
        ([0xd, 0xe], [0x107, 0x108]),
        ([0xb, 0xc], [0x105, 0x106]),
    ];
    format!(
        "<system version=\"1\">\n{}</system>\n",
        nodes.into_iter().enumerate().map(cpu).collect::<String>()
    )
}

pub fn import(file: &Path) -> String {
    run::stdout(
        std::process::Command::new(run::PROGRAM)
            .arg("import")
            .arg(file),
    )
}

/// What Azure tells the users of NDv4 to set by hand.
pub fn assert_ndv4_table(toml: &str) {
    let plan = json_with(
        fleet::azure().tree().path(),
        toml,
        "plan --gpu-affinity strict",
    );
    assert_eq!(
        tasks(&plan, "/memory/nodes"),
        ["1", "1", "0", "0", "3", "3", "2", "2"]
    );
    assert_eq!(tasks(&plan, "/cpus")[..3], ["24-35", "36-47", "0-11"]);
    assert_eq!(
        tasks(&plan, "/nics"),
        (0..8).map(|n| format!("mlx5_ib{n}:1")).collect::<Vec<_>>()
    );
}

#[test]
fn hidden_locality_is_unknown_and_strict_refuses() {
    let tree = fleet::azure().tree();
    assert_eq!(
        tasks(&json(tree.path(), "plan"), "/locality"),
        ["unknown"; 8]
    );
    let refusal = run::stderr(
        &mut run::command(tree.path(), "plan --gpu-affinity strict"),
        1,
    );
    assert!(refusal.contains("[devices]"), "{refusal}");
    let topo = json(tree.path(), "topo");
    assert_eq!(topo["matrix"]["paths"][0][8], "?");
    assert_eq!(topo["cross_host"], serde_json::json!([]));
}

#[test]
fn imported_overrides_give_azures_table() {
    assert_ndv4_table(&import(run::file(ndv4_file().as_bytes()).path()));
}

#[test]
fn files_saved_on_windows_read_like_clean_ones() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let toml = import(run::file(ndv4_file().as_bytes()).path());
    let wide: Vec<u8> = windows(&ndv4_file())
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [windows(&ndv4_file()).into_bytes(), wide] {
        assert_eq!(import(run::file(&bytes).path()), toml);
    }
    assert_ndv4_table(&windows(&toml));
}

#[test]
fn cpus_in_an_override_become_the_gpus_slice() {
    let toml = "[devices.\"0001:00:00.0\"]\ncpus = \"40-47\"\n[devices.\"0002:00:00.0\"]\ncpus = \"24-31\"\n";
    let plan = json_with(
        fleet::azure().tree().path(),
        toml,
        "plan --gpus 0,1 -c8 --gpu-affinity strict",
    );
    assert_eq!(tasks(&plan, "/cpus"), ["40-47", "24-31"]);
}

#[test]
fn an_override_that_the_machine_contradicts_is_an_error() {
    let tree = fleet::azure().tree();
    for (keys, expected) in [
        ("numa = 9", "no NUMA node 9"),
        ("cpus = \"200-201\"", "none of CPUs 200-201"),
        ("numa = 0\ncpus = \"20-30\"", "not all in NUMA node 0"),
    ] {
        let config = run::file(format!("[devices.\"0001:00:00.0\"]\n{keys}\n").as_bytes());
        let name = config.path().display().to_string();
        let error = run::stderr(
            &mut run::command(tree.path(), &format!("topo --config {name}")),
            2,
        );
        assert!(
            [&name, "0001:00:00.0", expected]
                .iter()
                .all(|part| error.contains(part)),
            "{error}"
        );
    }
}

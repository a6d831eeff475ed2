//! Times the prolog on a healthy DGX A100 tree, side by side with `lstopo-no-graphics --input`.
//!
//! Both are whole processes, from spawn to exit, run in turn so that they meet the same load.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use gpu_affinity_testkit::machines;
use gpu_affinity_testkit::timing::{Contender, race};

const ROUNDS: usize = 100;
/// The prolog is to take less than this share of lstopo's time.
const TARGET: f64 = 0.25;

fn main() -> ExitCode {
    let tree = machines::dgx_a100().iommu("identity").tree();
    write_kernel_log(tree.path());
    let mut prolog = Command::new(env!("CARGO_BIN_EXE_gpu-affinity-prolog"));
    prolog.arg("--node").arg(tree.path()).env_clear();
    let prolog = Contender {
        name: "gpu-affinity-prolog",
        command: prolog,
        is_right: str::is_empty,
    };
    println!("A healthy DGX A100 tree, {ROUNDS} runs each, in ms:");
    let [ours, theirs] = race([prolog, Contender::lstopo(tree.path())], ROUNDS);
    let ratio = ours / theirs;
    println!("ratio of medians: {ratio:.3} (target: under {TARGET})");
    ExitCode::from(u8::from(ratio >= TARGET))
}

/// A large server logs some thousands of records as it boots, and the prolog reads them all.
fn write_kernel_log(root: &Path) {
    let record = |n| {
        format!(
            "6,{n},{n}000,-;pci 0000:00:01.0: Adding to iommu group {n}\n SUBSYSTEM=pci\n DEVICE=+pci:0000:00:01.0\n"
        )
    };
    fs::create_dir(root.join("dev")).unwrap();
    fs::write(
        root.join("dev/kmsg"),
        (0..5000).map(record).collect::<String>(),
    )
    .unwrap();
}

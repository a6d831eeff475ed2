//! Times the prolog on a healthy DGX A100 tree, side by side with `lstopo-no-graphics --input`.
//!
//! Both are whole processes, from spawn to exit, run in turn so that they meet the same load.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use gpu_affinity_testkit::machines;

const WARM_UP: usize = 5;
const ROUNDS: usize = 100;
/// The prolog is to take less than this share of lstopo's time.
const TARGET: f64 = 0.25;

fn main() -> ExitCode {
    let tree = machines::dgx_a100().iommu("identity").tree();
    write_kernel_log(tree.path());
    let mut prolog = Command::new(env!("CARGO_BIN_EXE_gpu-affinity-prolog"));
    prolog.arg("--node").arg(tree.path()).env_clear();
    // Left on, libpciaccess would scan this machine's bus, and not the tree's.
    let mut lstopo = Command::new("lstopo-no-graphics");
    lstopo
        .arg("--input")
        .arg(tree.path())
        .env("HWLOC_COMPONENTS", "-pci");
    if lstopo.output().is_err() {
        println!("SKIPPED: lstopo-no-graphics is not installed");
        return ExitCode::SUCCESS;
    }
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..WARM_UP + ROUNDS {
        ours.push(time(&mut prolog, |text| text.is_empty()));
        theirs.push(time(&mut lstopo, |text| {
            text.contains("PU L#255") && text.contains("mlx5_7")
        }));
    }
    println!("A healthy DGX A100 tree, {ROUNDS} runs each, in ms:");
    let ratio =
        summarise("gpu-affinity-prolog", &mut ours) / summarise("lstopo-no-graphics", &mut theirs);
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

fn time(command: &mut Command, is_right: fn(&str) -> bool) -> Duration {
    let start = Instant::now();
    let output = command.output().unwrap();
    let took = start.elapsed();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && is_right(&text),
        "{command:?}: {text}"
    );
    took
}

/// Prints a line, and returns the median.
fn summarise(name: &str, times: &mut [Duration]) -> f64 {
    let times = &mut times[WARM_UP..];
    times.sort_unstable();
    let [low, median, high] = [10, 50, 90].map(|at| times[ROUNDS * at / 100].as_secs_f64() * 1e3);
    println!("{name:20} median {median:7.2}   10% {low:7.2}   90% {high:7.2}");
    median
}

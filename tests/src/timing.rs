//! Times whole processes, from spawn to exit, for the benchmarks.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

const WARM_UP: usize = 5;

/// A command to time.
pub struct Contender {
    /// For the report.
    pub name: &'static str,
    /// What to run.
    pub command: Command,
    /// Whether what it printed shows that it did its work.
    pub is_right: fn(&str) -> bool,
}

impl Contender {
    /// hwloc's reading of a DGX A100 tree.
    pub fn lstopo(tree: &Path) -> Self {
        let mut command = Command::new("lstopo-no-graphics");
        // Left on, libpciaccess would scan this machine's bus, and not the tree's.
        command
            .arg("--input")
            .arg(tree)
            .env("HWLOC_COMPONENTS", "-pci");
        let is_right = |text: &str| text.contains("PU L#255") && text.contains("mlx5_7");
        Self {
            name: "lstopo-no-graphics",
            command,
            is_right,
        }
    }

    /// Checks what the command prints, and then discards that, so that no pipe is timed.
    fn prepare(&mut self) {
        // Cargo's library path would have the loader search dozens of directories at each start.
        let output = self
            .command
            .env_remove("LD_LIBRARY_PATH")
            .output()
            .unwrap_or_else(|error| panic!("{}: {error}", self.name));
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && (self.is_right)(&text),
            "{:?}: {text}",
            self.command
        );
        self.command.stdout(Stdio::null()).stderr(Stdio::null());
    }

    fn milliseconds(&mut self) -> f64 {
        let start = Instant::now();
        let status = self.command.status();
        let took = start.elapsed();
        assert!(
            status.is_ok_and(|status| status.success()),
            "{:?}",
            self.command
        );
        took.as_secs_f64() * 1e3
    }
}

/// Runs the commands in turn, so that they meet the same load. Prints a line for each, and returns
/// their medians in milliseconds.
pub fn race<const N: usize>(mut contenders: [Contender; N], rounds: usize) -> [f64; N] {
    contenders.iter_mut().for_each(Contender::prepare);
    let laps: Vec<[f64; N]> = (0..WARM_UP + rounds)
        .map(|_| contenders.each_mut().map(Contender::milliseconds))
        .collect();
    std::array::from_fn(|index| {
        let mut times: Vec<f64> = laps[WARM_UP..].iter().map(|lap| lap[index]).collect();
        times.sort_by(f64::total_cmp);
        let [low, median, high] = [10, 50, 90].map(|percent| times[rounds * percent / 100]);
        println!(
            "{:24} median {median:7.2}   10% {low:7.2}   90% {high:7.2}",
            contenders[index].name
        );
        median
    })
}

//! `make demo`: tasks and a launcher's workers under Slurm alone, and under `--gpu-affinity=strict`.

use gpu_affinity_lab::host::say;
use gpu_affinity_lab::{Boot, Guest, Release, demo};

fn main() {
    let release = *Release::selected().last().expect("at least one release");
    let guest = Guest::boot(release, &Boot::default());
    say("lab: starting Slurm, and running four jobs");
    print!("\n{}", demo(&guest));
}

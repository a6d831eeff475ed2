//! What the plugin adds to a step's launch under real Slurm: its time, and slurmstepd's memory.
//!
//! `LAB_PAIRS` sets how many pairs of runs are timed. One guest runs at a time.

use std::process::ExitCode;

use gpu_affinity_lab::{Boot, Guest, PLUGIN, Release};

const PAIRS_A_SCRIPT: usize = 10;
/// The plugin is to add less than this to the first step, in percent, and to slurmstepd, in KiB.
const TIME_TARGET: f64 = 2.0;
const MEMORY_TARGET: u64 = 2_000_000 / 1024;

fn main() -> ExitCode {
    let pairs: usize =
        std::env::var("LAB_PAIRS").map_or(600, |pairs| pairs.parse().expect("a number"));
    let met = Release::selected()
        .into_iter()
        .map(|release| measure(release, pairs));
    ExitCode::from(u8::from(met.filter(|met| !met).count() > 0))
}

/// Whether the targets are met.
fn measure(release: Release, pairs: usize) -> bool {
    let guest = Guest::boot(release, &Boot::default());
    let [with, without] = ["optional", "#"].map(|control| slurmstepd_kib(&guest, control));
    println!(
        "[{release}] slurmstepd of a GPU step: {without} KiB resident alone, {with} with the plugin"
    );
    // Waking another emulated CPU takes a time that varies far more than the plugin's does.
    guest
        .root("for pid in $(pgrep -x 'slurm.*|munged'); do taskset -apc 0 $pid; done")
        .ok();
    let most = report(&guest, "srun -n4 true", pairs);
    report(
        &guest,
        "srun -n4 -c2 --gpus=4 --exclusive true",
        pairs.div_ceil(6),
    );
    most < TIME_TARGET && with.saturating_sub(without) < MEMORY_TARGET
}

/// Prints what the plugin adds to a step. Returns the top of the quiet half's interval, in percent.
///
/// The host's speed can halve for seconds at a time. Choosing pairs by their sum leaves those times
/// out, and favours neither side.
fn report(guest: &Guest, step: &str, pairs: usize) -> f64 {
    let mut times: Vec<[f64; 2]> = (0..pairs.div_ceil(PAIRS_A_SCRIPT))
        .flat_map(|_| time_pairs(guest, step))
        .collect();
    times.sort_by(|a, b| (a[0] + a[1]).total_cmp(&(b[0] + b[1])));
    let summarise = |which: &str, times: &[[f64; 2]]| {
        let [_, alone, _] = median(times.iter().map(|[_, without]| *without));
        let [low, added, high] = median(
            times
                .iter()
                .map(|[with, without]| 100.0 * (with / without - 1.0)),
        );
        println!(
            "[{}] {step}, {which} {} pairs: {alone:.0} ms alone; the plugin adds {added:.2}% (95%: {low:.2} to {high:.2})",
            guest.release,
            times.len()
        );
        high
    };
    summarise("all", &times);
    summarise("the quieter", &times[..times.len() / 2])
}

/// The median, between the ends of its 95% interval by the sign test.
fn median(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let (middle, last) = (values.len() / 2, values.len() - 1);
    let reach = (0.98 * (values.len() as f64).sqrt()).ceil() as usize;
    [
        middle.saturating_sub(reach + 1),
        middle,
        last.min(middle + reach),
    ]
    .map(|rank| values[rank])
}

/// Milliseconds with the plugin and without. Which goes first alternates.
fn time_pairs(guest: &Guest, step: &str) -> Vec<[f64; 2]> {
    let script = format!(
        r#"set -e
        taskset -pc 0 $$ >/dev/null
        run() {{
            echo "$1 {PLUGIN}" >/etc/slurm/plugstack.conf
            while [ -n "$(squeue -h)" ]; do :; done
            start=$EPOCHREALTIME; {step}; echo "$start $EPOCHREALTIME"
        }}
        for ((pair = 0; pair < {PAIRS_A_SCRIPT}; pair += 2)); do
            with=$(run optional); echo "$with $(run '#')"
            without=$(run '#'); echo "$(run optional) $without"
        done"#
    );
    let pair = |line: &str| {
        let times: Vec<f64> = line
            .split(' ')
            .map(|time| time.parse().expect("a time"))
            .collect();
        [1e3 * (times[1] - times[0]), 1e3 * (times[3] - times[2])]
    };
    guest.root(&script).ok().stdout.lines().map(pair).collect()
}

fn slurmstepd_kib(guest: &Guest, control: &str) -> u64 {
    guest.configure(|site| site.plugstack(&format!("{control} {PLUGIN}")));
    let task = r#"[ $SLURM_LOCALID != 0 ] || sed -n "s/^Rss: *//p" /proc/$PPID/smaps_rollup"#;
    let job = guest
        .root(&format!("srun -n4 -c2 --gpus=4 --exclusive sh -c '{task}'"))
        .ok();
    job.stdout
        .trim_end_matches([' ', 'k', 'B', '\n'])
        .parse()
        .expect("a size")
}

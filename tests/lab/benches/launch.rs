//! What the plugin adds to a step's launch under real Slurm: its time, and slurmstepd's memory.
//!
//! `LAB_PAIRS` sets how many pairs of runs are timed. The releases run side by side, a core each.

use gpu_affinity_lab::{Boot, Guest, PLUGIN, Release};

const STEPS: [&str; 2] = ["srun -n4 true", "srun -n4 -c2 --gpus=4 --exclusive true"];
const PAIRS_A_SCRIPT: usize = 10;

fn main() {
    let pairs: usize =
        std::env::var("LAB_PAIRS").map_or(100, |pairs| pairs.parse().expect("a number"));
    std::thread::scope(|scope| {
        for release in Release::selected() {
            scope.spawn(move || measure(release, pairs));
        }
    });
}

fn measure(release: Release, pairs: usize) {
    let guest = Guest::boot(release, &Boot::default());
    let [with, without] = ["optional", "#"].map(|control| slurmstepd_kib(&guest, control));
    println!(
        "[{release}] slurmstepd of a GPU step: {without} KiB resident alone, {with} with the plugin"
    );
    for step in STEPS {
        let times: Vec<[f64; 2]> = (0..pairs.div_ceil(PAIRS_A_SCRIPT))
            .flat_map(|_| time_pairs(&guest, step))
            .collect();
        let count = times.len() as f64;
        let alone = times.iter().map(|[_, without]| without).sum::<f64>() / count;
        let gaps = || times.iter().map(|[with, without]| with - without);
        let added = gaps().sum::<f64>() / count;
        let error =
            (gaps().map(|gap| (gap - added).powi(2)).sum::<f64>() / (count - 1.0) / count).sqrt();
        let percent = |milliseconds: f64| 100.0 * milliseconds / alone;
        println!(
            "[{release}] {step}: {alone:.0} ms alone; the plugin adds {added:.1} ms, {:.1}% ± {:.1} (95%, {count} pairs)",
            percent(added),
            percent(1.96 * error)
        );
    }
}

/// Milliseconds with the plugin and without. Which goes first alternates.
fn time_pairs(guest: &Guest, step: &str) -> Vec<[f64; 2]> {
    let script = format!(
        r#"set -e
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

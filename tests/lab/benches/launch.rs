//! What the plugin adds to a step's launch under real Slurm: its time, and slurmstepd's memory.
//!
//! On a shared host, launches vary by ten times what the plugin costs. So it is timed with many
//! copies loaded, each of which does the whole work. `LAB_PAIRS` sets how many pairs of each kind of
//! step are timed.

use std::process::ExitCode;

use gpu_affinity_lab::{Boot, Guest, PLUGIN, Release, built};

const CPU_SRUN: &str = "srun -n4";
const GPU_SRUN: &str = "srun -n4 -c2 --gpus=4 --exclusive";
const COPIES: usize = 20;
const PAIRS_A_SCRIPT: usize = 10;
const PAIRS: usize = 200;
/// The plugin is to add at most this to the GPU step, in percent.
const GPU_TARGET: f64 = 2.5;
/// And this to the step without GPUs.
const CPU_TARGET: f64 = 2.0;
/// And less than this to slurmstepd, in KiB.
const MEMORY_TARGET: u64 = 2_000_000 / 1024;

fn main() -> ExitCode {
    let pairs: usize =
        std::env::var("LAB_PAIRS").map_or(PAIRS, |pairs| pairs.parse().expect("a number"));
    let missed = std::thread::scope(|scope| {
        let start = |release| scope.spawn(move || measure(release, pairs));
        let guests: Vec<_> = Release::selected().into_iter().map(start).collect();
        guests
            .into_iter()
            .any(|guest| !guest.join().unwrap_or(false))
    });
    ExitCode::from(u8::from(missed))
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
    // Under `auto`, the first copy would leave the others nothing to move.
    let targets = [
        (
            "a GPU step",
            report(&guest, GPU_SRUN, "report", pairs) <= GPU_TARGET,
        ),
        (
            "a step without GPUs",
            report(&guest, CPU_SRUN, "auto", pairs) <= CPU_TARGET,
        ),
        ("memory", with.saturating_sub(without) < MEMORY_TARGET),
    ];
    for (name, _) in targets.iter().filter(|(_, is_met)| !is_met) {
        println!("[{release}] MISSED the target for {name}");
    }
    targets.iter().all(|(_, is_met)| *is_met)
}

/// Prints what one copy adds to a step, and returns the top of the interval, in percent.
fn report(guest: &Guest, srun: &str, mode: &str, pairs: usize) -> f64 {
    let plugstack = install_copies(guest, mode);
    let times: Vec<[f64; 2]> = (0..pairs.div_ceil(PAIRS_A_SCRIPT))
        .flat_map(|_| time_pairs(guest, srun, &plugstack))
        .collect();
    let [_, alone, _] = median(times.iter().map(|[_, without]| *without));
    let percent = |[with, without]: &[f64; 2]| 100.0 * (with / without - 1.0) / COPIES as f64;
    let [low, added, high] = median(times.iter().map(percent));
    println!(
        "[{}] {srun} true: {alone:.0} ms alone; with {COPIES} loaded, each adds {added:.2}% (95%: {low:.2} to {high:.2}; {} pairs)",
        guest.release,
        times.len()
    );
    high
}

/// Returns the plugstack.conf that loads them, having seen that each one runs.
fn install_copies(guest: &Guest, mode: &str) -> String {
    let plugin = std::fs::read(built().join("libgpu_affinity.so")).expect("the plugin");
    for copy in 1..=COPIES {
        guest.put(&format!("{PLUGIN}.{copy}"), renamed(&plugin, copy), 0o755);
    }
    let line = |copy| format!("optional {PLUGIN}.{copy} default={mode}\n");
    let plugstack: String = (1..=COPIES).map(line).collect();
    let script = format!(
        "set -e
        echo '{plugstack}' >/etc/slurm/plugstack.conf
        : >/var/log/slurm/n1.log
        {GPU_SRUN} true"
    );
    assert_eq!(guest.root(&script).ok().stderr, "");
    let log = guest.slurmd_log("n1");
    assert_eq!(log.matches("local_after=").count(), COPIES, "{log}");
    plugstack
}

/// The plugin under a name of its own, and so with its own option, lock and saved facts. Slurm would
/// otherwise take time to complain of each copy's option, in srun and again in slurmstepd.
fn renamed(plugin: &[u8], copy: usize) -> Vec<u8> {
    // A compiler may split a name into words of eight bytes.
    let (old, new) = (b"gpu-affi", format!("g{copy:02}-affi"));
    let mut renamed = plugin.to_vec();
    for start in (0..plugin.len()).filter(|&start| plugin[start..].starts_with(old)) {
        renamed[start..][..old.len()].copy_from_slice(new.as_bytes());
    }
    renamed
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

/// Milliseconds with this plugstack.conf and with an empty one. Which goes first alternates.
fn time_pairs(guest: &Guest, srun: &str, plugstack: &str) -> Vec<[f64; 2]> {
    let script = format!(
        r#"set -e
        taskset -pc 0 $$ >/dev/null
        plugstack='{plugstack}'
        run() {{
            echo "$1" >/etc/slurm/plugstack.conf
            while [ -n "$(squeue -h)" ]; do :; done
            start=$EPOCHREALTIME; {srun} true && echo "$start $EPOCHREALTIME"
        }}
        for ((pair = 0; pair < {PAIRS_A_SCRIPT}; pair += 2)); do
            with=$(run "$plugstack"); without=$(run ''); echo "$with $without"
            without=$(run ''); with=$(run "$plugstack"); echo "$with $without"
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
    let job = guest.root(&format!("{GPU_SRUN} sh -c '{task}'")).ok();
    job.stdout
        .trim_end_matches([' ', 'k', 'B', '\n'])
        .parse()
        .expect("a size")
}

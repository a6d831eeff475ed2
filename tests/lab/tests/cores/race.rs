//! Steps of every kind start and end at once, and tell when and where they ran.

use std::collections::{BTreeMap, BTreeSet};

use gpu_affinity_lab::host::say;
use gpu_affinity_lab::{Guest, User};
use gpu_affinity_testkit::cpulist;

use crate::whole_job;

const ROUNDS: usize = 29;
/// Each of these runs its step again and again. All but the last fit in the node together.
const LANES: [&str; 8] = [
    "-c2 --gpus=1",
    "-c2 --gpus=1",
    "-c4 --gpus=2",
    "-c2 --gres=none",
    "-c4 --gres=none",
    "-c1 --gres=none --gpu-affinity=off",
    "-c2 --gres=none",
    "-c2 --gpus=1 --overlap",
];

/// A task appends a line when it starts and another before it ends, so two tasks whose lines
/// interleave ran at the same time. The plugin unsets `SLURM_CPU_BIND` in a step that it has moved.
const TASK: &str = r#"
where() { while read -r key cpus; do [ $key != Cpus_allowed_list: ] || break; done </proc/$$/status; }
where; echo "up $0 $cpus ${SLURM_CPU_BIND:+stayed}" >>events
read -rt $((RANDOM % 6)).$((RANDOM % 9 + 1)) <>idle
where; echo "down $0 $cpus" >>events"#;

pub fn racing_steps_never_share_a_core(guest: &Guest) {
    let mut script = format!("racer='{TASK}'\n");
    for (lane, flags) in LANES.iter().enumerate() {
        let step = format!("srun -Q --exact -n1 {flags} bash -c \"$racer\" {lane}.$round");
        script += &format!("for round in {{1..{ROUNDS}}}; do {step}; done &\n");
    }
    let traded = || guest.slurmd_log("n1").matches("traded=yes").count();
    let traded_before = traded();
    let job = whole_job(guest, User::Alice, &(script + "wait; cat events"));

    let mut running: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
    let (mut steps, mut pairs, mut displaced) = (0, 0, 0);
    for line in job.stdout.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        let flags = LANES[words[1][..1].parse::<usize>().unwrap()];
        let cores: BTreeSet<u32> = cpulist::parse(words[2]).iter().map(|cpu| cpu / 2).collect();
        if flags.contains("--overlap") {
            continue;
        }
        if words[0] == "down" {
            assert_eq!(
                running.remove(words[1]),
                Some(cores),
                "{line}: it was moved as it ran"
            );
            continue;
        }
        assert_eq!(
            cores.len(),
            if flags.contains("-c4") { 2 } else { 1 },
            "{line}"
        );
        for (other, theirs) in &running {
            assert!(
                cores.is_disjoint(theirs),
                "{line} shares with {other}\n{job}"
            );
        }
        steps += 1;
        pairs += running.len();
        displaced += usize::from(flags.contains("--gres=none") && words.len() == 3);
        running.insert(words[1], cores);
    }
    let traded = traded() - traded_before;
    let tally =
        format!("{steps} steps, {pairs} pairs at once, {traded} traded, {displaced} moved aside");
    say(format!("[{}] {tally}", guest.release));
    assert!(
        steps >= 200 && pairs > 0 && traded > 0 && displaced > 0,
        "{tally}"
    );
}

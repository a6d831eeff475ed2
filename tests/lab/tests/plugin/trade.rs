//! Steps that Slurm kept apart stay apart, whichever of them trades.

use gpu_affinity_lab::{Case, Guest, Output, cases, count_local, disjoint};

use crate::judge::{HOLD, WHOLE, all_placed, labelled, untouched};

const GPU_STEP: &str = "srun --exact -n4 -c2 --gpus=4 bash -c";
const CPU_STEP: &str = "srun --exact -n4 -c2 --gres=none --gpus=0 bash -c";
/// How often the race of two steps is run.
const RACES: usize = 5;

pub fn cases() -> Vec<Case> {
    cases![
        a_step_after_a_trade_stays_apart,
        a_step_before_or_with_a_trade_stays_apart
    ]
}

#[track_caller]
fn apart(job: &Output, first: &str, second: &str) {
    assert!(
        disjoint(&[labelled(job, first, 4), labelled(job, second, 4)].concat()),
        "{first} and {second}\n{job}"
    );
}

pub fn a_step_after_a_trade_stays_apart(guest: &Guest) {
    let script = format!(
        "{HOLD}{GPU_STEP} 'hold gpu' & gpu=$!; await gpu.up
        {CPU_STEP} 'hold second' & await second.up; : >gpu.end; wait $gpu
        {CPU_STEP} 'probe third'; : >second.end; wait"
    );
    let job = guest.sbatch(WHOLE, &script).ok();
    all_placed(guest, &job, "gpu", 4);
    apart(&job, "gpu", "second");
    // The third is given what the trader gave up, where the second now runs.
    apart(&job, "second", "third");
    assert!(
        untouched(&job, "second", 4)
            .iter()
            .all(|task| task.cpus.len() == 2),
        "{job}"
    );
}

fn a_step_before_or_with_a_trade_stays_apart(guest: &Guest) {
    let mut script = format!(
        "{HOLD}{CPU_STEP} 'hold early' & await early.up; {GPU_STEP} 'probe late'; : >early.end; wait\n"
    );
    // The CPU step's delay, in milliseconds, closes in on the moment that decides who is first.
    script += &format!(
        "delay=1000 change=800
        for ((race = 0; race < {RACES}; race++)); do
            {GPU_STEP} \"hold gpu$race\" >out & read -rt $((delay / 1000)).$(printf %03d $((delay % 1000))) <>idle
            {CPU_STEP} \"hold cpu$race\" & await gpu$race.up; await cpu$race.up; touch gpu$race.end cpu$race.end; wait
            cat out; if grep -q cpus=12-13 out; then ((delay -= change, change /= 2)); else ((delay += change)); fi
        done"
    );
    let job = guest.sbatch(WHOLE, &script).ok();
    apart(&job, "early", "late");
    (0..RACES).for_each(|race| apart(&job, &format!("gpu{race}"), &format!("cpu{race}")));
    let traded = (0..RACES).filter(|race| {
        count_local(&labelled(&job, &format!("gpu{race}"), 4), &guest.machine()) == 4
    });
    eprintln!(
        "the GPU step was all local in {} of {RACES} races",
        traded.count()
    );
}

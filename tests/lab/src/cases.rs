//! Many named cases in one boot.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use crate::host::{lock, say, setting, target, try_lock};
use crate::{Boot, Guest, Release};

/// One check, which fails by panicking.
pub struct Case {
    name: String,
    check: Box<dyn Fn(&Guest) + Sync>,
}

impl Case {
    /// A case from a closure, for tables. [`cases!`](crate::cases!) names functions.
    pub fn new(name: impl Into<String>, check: impl Fn(&Guest) + Sync + 'static) -> Self {
        Self {
            name: name.into(),
            check: Box::new(check),
        }
    }
}

/// A `Vec<Case>` of functions that take a `&Guest`, named as they are written.
#[macro_export]
macro_rules! cases {
    ($($function:path),* $(,)?) => {
        vec![$($crate::Case::new(stringify!($function), $function)),*]
    };
}

/// Runs the cases on every release, one boot each. See [`run_on`].
pub fn run(boot: &Boot, cases: &[Case]) {
    run_on(&Release::ALL, boot, cases);
}

/// Runs the cases in order on each release, goes on after a failure, and panics at the end if any failed.
///
/// Every case starts from `boot.site` with idle nodes, and fails if it leaves one drained.
/// None is run twice: what srun says of its own rare faults, it also says when slurmstepd crashes.
/// `LAB_CASES` (parts of names, with commas between) and `LAB_RELEASE` narrow the run.
pub fn run_on(releases: &[Release], boot: &Boot, cases: &[Case]) {
    let filter = setting("LAB_CASES").unwrap_or_default();
    let chosen = |case: &&Case| filter.split(',').any(|part| case.name.contains(part));
    let wanted: Vec<&Case> = cases.iter().filter(chosen).collect();
    let mut failures = Vec::new();
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for &release in releases {
            let runs_as = release.runs_as().filter(|_| !wanted.is_empty());
            let skipped = cases.len() - runs_as.map_or(0, |_| wanted.len());
            if skipped > 0 {
                say(format!(
                    "[{release}] {skipped} cases skipped by LAB_CASES, LAB_RELEASE or LAB_SLURM"
                ));
            }
            if let Some(release) = runs_as {
                let wanted = &wanted;
                threads.push(scope.spawn(move || one_boot(release, boot, wanted)));
            }
        }
        for thread in threads {
            failures.extend(thread.join().unwrap_or_else(|panic| vec![message(&*panic)]));
        }
    });
    assert!(
        failures.is_empty(),
        "failed in the lab:\n{}",
        failures.join("\n")
    );
}

fn one_boot(release: Release, boot: &Boot, cases: &[&Case]) -> Vec<String> {
    let _turn = turn();
    let guest = Guest::boot(release, boot);
    let mut failures = Vec::new();
    for case in cases {
        let (start, cpu) = (Instant::now(), guest.cpu_time());
        let result = catch_unwind(AssertUnwindSafe(|| {
            guest.configure(|_| boot.site.clone());
            (case.check)(&guest);
            guest.clear_jobs();
        }));
        let verdict = if result.is_ok() { "ok" } else { "FAILED" };
        say(format!(
            "[{release}] {} ... {verdict} ({:.1?}, {:.1?} of CPU)",
            case.name,
            start.elapsed(),
            guest.cpu_time().saturating_sub(cpu)
        ));
        if let Err(panic) = result {
            say(message(&*panic));
            say(guest.logs());
            failures.push(format!("[{release}] {}", case.name));
            guest.restart_slurm();
        }
    }
    let cpu = guest.cpu_time();
    say(format!(
        "[{release}] the guest took {cpu:.0?} of CPU, with its boot"
    ));
    failures
}

fn message(panic: &(dyn std::any::Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    format!(
        "{:.12000}",
        text.or(panic.downcast_ref::<&str>().copied())
            .unwrap_or("a panic")
    )
}

/// Waits for leave to run a guest, which lasts until the file is closed. Each guest takes a whole
/// core, so all the test programs of one checkout together run `LAB_GUESTS` at a time, or two.
fn turn() -> File {
    let most = setting("LAB_GUESTS").map_or(2, |text| text.parse().expect("LAB_GUESTS: a number"));
    let turns = target().join("lab/turns");
    // Those who wait are served in order, more or less, by the kernel's queue for this lock.
    let _first_in_line = lock(&turns);
    loop {
        if let Some(turn) = (0..most.max(1)).find_map(|n: u32| try_lock(&turns.join(n.to_string())))
        {
            return turn;
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

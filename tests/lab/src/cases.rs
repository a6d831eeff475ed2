//! Many named cases in one boot.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex};
use std::time::Instant;

use crate::host::{say, setting};
use crate::{Boot, Guest, Release};

/// srun 24.11 now and then loses the output of a step that ends at once, with no plugin loaded too.
/// A case that fails so is run once more.
const SLURMS_OWN_RACE: &str = "aborted before step completely launched";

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
/// `LAB_CASES` (parts of names, with commas between) and `LAB_RELEASE` narrow the run.
pub fn run_on(releases: &[Release], boot: &Boot, cases: &[Case]) {
    let filter = setting("LAB_CASES").unwrap_or_default();
    let chosen = |case: &&Case| filter.split(',').any(|part| case.name.contains(part));
    let wanted: Vec<&Case> = cases.iter().filter(chosen).collect();
    let mut failures = Vec::new();
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for &release in releases {
            let wanted = if Release::selected().contains(&release) {
                &wanted[..]
            } else {
                &[]
            };
            if wanted.len() < cases.len() {
                let skipped = cases.len() - wanted.len();
                say(format!(
                    "[{release}] {skipped} cases skipped by LAB_CASES or LAB_RELEASE"
                ));
            }
            if !wanted.is_empty() {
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
    let _turn = Turn::wait();
    let guest = Guest::boot(release, boot);
    let mut failures = Vec::new();
    for case in cases {
        let start = Instant::now();
        let attempt = || {
            catch_unwind(AssertUnwindSafe(|| {
                guest.configure(|_| boot.site.clone());
                (case.check)(&guest);
                guest.clear_jobs();
            }))
        };
        let mut result = attempt();
        if result
            .as_ref()
            .is_err_and(|panic| message(&**panic).contains(SLURMS_OWN_RACE))
        {
            say(format!(
                "[{release}] {} ... run again: srun said \"{SLURMS_OWN_RACE}\"",
                case.name
            ));
            guest.restart_slurm();
            result = attempt();
        }
        let verdict = if result.is_ok() { "ok" } else { "FAILED" };
        say(format!(
            "[{release}] {} ... {verdict} ({:.1?})",
            case.name,
            start.elapsed()
        ));
        if let Err(panic) = result {
            say(message(&*panic));
            say(guest.logs());
            failures.push(format!("[{release}] {}", case.name));
            guest.restart_slurm();
        }
    }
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

/// Leave to run a guest. Each takes a whole core, so there are `LAB_GUESTS` at a time, or two.
struct Turn;

static RUNNING: Mutex<usize> = Mutex::new(0);
static ENDED: Condvar = Condvar::new();

impl Turn {
    fn wait() -> Self {
        let most = setting("LAB_GUESTS")
            .and_then(|text| text.parse().ok())
            .unwrap_or(2)
            .max(1);
        let running = RUNNING.lock().expect("no panic under this lock");
        *ENDED
            .wait_while(running, |n| *n >= most)
            .expect("no panic under this lock") += 1;
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *RUNNING.lock().expect("no panic under this lock") -= 1;
        ENDED.notify_one();
    }
}

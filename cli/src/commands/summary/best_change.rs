//! The one change that would help the most processes.

use std::cmp::Reverse;

use gpu_affinity_core::place::report::FarCause;

use super::sums::{REPORT, Sums};
use super::totals::Totals;

/// A change to the site's settings or to its users' jobs.
#[derive(Debug, serde::Serialize)]
pub struct Change {
    /// How many workers the change would help, or how many tasks if the logs have no workers.
    pub processes: u64,
    pub change: String,
}

pub fn best_change(totals: &Totals) -> Option<Change> {
    let changes = more_cpus(totals)
        .into_iter()
        .chain([to_auto(totals)])
        .chain(remedies(totals));
    changes
        .filter(|it| it.processes > 0)
        .min_by_key(|it| Reverse(it.processes))
}

fn more_cpus(totals: &Totals) -> Option<Change> {
    let users = totals.users.ranked(|sums| sums.workers.short_of_cpus);
    let (user, _) = users.first()?;
    Some(Change {
        processes: totals.all.workers.short_of_cpus,
        change: format!("ask for more CPUs with a larger -c, above all in the jobs of {user}"),
    })
}

fn to_auto(totals: &Totals) -> Change {
    let gain = if totals.has_workers() {
        totals
            .forecast
            .map(|it| it.local_auto.saturating_sub(it.local))
    } else {
        totals
            .modes
            .get(REPORT)
            .map(|it| it.local_after.saturating_sub(it.local_before))
    };
    Change {
        processes: gain.unwrap_or(0),
        change: "switch from report to auto, with default=auto in plugstack.conf".into(),
    }
}

fn remedies(totals: &Totals) -> Vec<Change> {
    let far = if totals.has_workers() {
        Sums::far_workers
    } else {
        Sums::stay_far
    };
    let remedy = |(_, sums): (&str, &Sums)| match sums.main_cause()? {
        // `to_auto` covers steps that were not placed, and a run of a second has nothing to gain.
        FarCause::NotPlaced | FarCause::Brief => None,
        cause => Some(Change {
            processes: far(sums),
            change: format!("{}, since {}", cause.remedy(), cause.reason()),
        }),
    };
    totals
        .causes
        .ranked(far)
        .into_iter()
        .filter_map(remedy)
        .collect()
}

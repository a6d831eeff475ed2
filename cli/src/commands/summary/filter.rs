//! `--job`, `--user` and `--since`: which lines count.

use std::str::FromStr;

use super::line::Job;
use crate::input::job_name::JobName;

/// How Slurm, rsyslog and `journalctl -o short-iso` write a time. A 0 stands for any digit.
const TIME: &[u8; 19] = b"0000-00-00T00:00:00";

#[derive(Debug, Clone, Default, PartialEq, Eq, clap::Args)]
pub struct Filter {
    /// Only this job, as squeue names it: 70, or 70_2 for one element of an array
    #[arg(long)]
    job: Option<JobName>,

    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    user: Option<String>,

    /// Only lines from this time on, by the log's own clock: 2026-01-05 or 2026-01-05T10:30
    #[arg(long, value_name = "TIME")]
    since: Option<Time>,
}

/// What becomes of a line.
pub enum FilterResult {
    Counts,
    LeftOut,
    /// It is left out because `--since` cannot tell when it was written.
    Undated,
}

impl Filter {
    /// Decides whether a job's line counts. `before` is the text ahead of our prefix, which has the time stamp.
    pub fn judge(&self, before: &[u8], job: &Job) -> FilterResult {
        let is_other_job = self.job.is_some_and(|name| !names(name, job));
        let is_other_user = self.user.is_some() && self.user.as_deref() != job.user;
        if is_other_job || is_other_user {
            return FilterResult::LeftOut;
        }
        let Some(since) = self.since else {
            return FilterResult::Counts;
        };
        match Time::first_in(before) {
            Some(time) if time >= since => FilterResult::Counts,
            Some(_) => FilterResult::LeftOut,
            None => FilterResult::Undated,
        }
    }
}

/// Whether `name` selects this job. An array's id selects all its elements.
fn names(name: JobName, job: &Job) -> bool {
    match name.element {
        Some(_) => job.array == Some(name),
        None => job.id == name.id || job.array.is_some_and(|array| array.id == name.id),
    }
}

/// A time in the form of [`TIME`], which sorts as text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Time([u8; TIME.len()]);

impl Time {
    fn first_in(text: &[u8]) -> Option<Self> {
        let fits = |(&byte, &form): (&u8, &u8)| match form {
            b'0' => byte.is_ascii_digit(),
            _ => byte == form,
        };
        let mut windows = text.windows(TIME.len());
        let found = windows.find(|window| window.iter().zip(TIME).all(fits))?;
        found.try_into().ok().map(Self)
    }
}

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let wrong = "expected a date such as 2026-01-05, or a time such as 2026-01-05T10:30";
        let text = text.replace(' ', "T");
        let whole = match text.len() {
            10 => text + "T00:00:00",
            16 => text + ":00",
            19 => text,
            _ => return Err(wrong),
        };
        let time = Self::first_in(whole.as_bytes()).ok_or(wrong)?;
        let ranges = [0..=9999, 1..=12, 1..=31, 0..=23, 0..=59, 0..=59];
        let mut parts = whole.split(['-', 'T', ':']).zip(ranges);
        let is_in_range =
            parts.all(|(part, range)| part.parse().is_ok_and(|it| range.contains(&it)));
        if is_in_range { Ok(time) } else { Err(wrong) }
    }
}

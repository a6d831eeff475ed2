//! Reads the line that a GPU step leaves in the slurmd log.

use gpu_affinity_core::place::report::FarCause;
use gpu_affinity_core::sys::limits;

use crate::input::job_name::JobName;

pub const PREFIX: &[u8] = b"gpu-affinity: ";
/// Linux allows no longer user name.
const NAME_BYTES: usize = 256;

/// A line that has our prefix.
#[derive(Debug, PartialEq, Eq)]
pub enum Line<'a> {
    /// One of a step's two lines.
    Whole(Job<'a>, Event<'a>),
    /// It begins as a step's line, but is cut or garbled.
    Damaged,
    /// A warning, or the prefix inside somebody else's message.
    Other,
}

/// The job that a line is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Job<'a> {
    pub id: u32,
    /// The job's name as an element of an array. Only a closing line has it.
    pub array: Option<JobName>,
    pub user: Option<&'a str>,
}

/// What a line says of its step.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// A step whose tasks were counted.
    Counted(Step<'a>),
    Launcher,
    /// A step that sets its own CPUs. Its line has no counts of local tasks.
    BindsItself,
    /// A step whose tasks' GPUs were not certain at its launch. Its line has no counts of local tasks.
    GpuUncertain,
    /// A refused step, with its `reason=`. An older plugin did not log the reason.
    Refused(Option<&'a str>),
    /// A step with an error, with its `reason=` if that was logged.
    Error(Option<&'a str>),
    /// A step's closing line.
    Ended(Ended<'a>),
    /// A step under `off`, which has no counts.
    Off,
}

/// One step on one node.
#[derive(Debug, PartialEq, Eq)]
pub struct Step<'a> {
    pub mode: &'a str,
    pub tasks: u64,
    pub local_before: u64,
    pub local_after: u64,
    pub names: Names<'a>,
}

/// What a line is filed under. An older plugin logged fewer of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Names<'a> {
    pub user: Option<&'a str>,
    pub partition: Option<&'a str>,
    pub node: Option<&'a str>,
    pub cause: Option<&'a str>,
}

/// What became of one step's workers on one node.
#[derive(Debug, PartialEq, Eq)]
pub struct Ended<'a> {
    pub mode: &'a str,
    pub watcher: &'a str,
    pub workers: Workers,
    /// Under `report`, the workers that `auto` would have made local.
    pub local_auto: Option<u64>,
    /// The step's number of GPUs multiplied by its seconds, if the line has both.
    pub gpu_seconds: Option<u64>,
    /// Whether it is a batch script or salloc's shell, which lasts while the job's other steps run.
    pub is_script: bool,
    pub names: Names<'a>,
}

/// A number of workers, and how many of them were local, were moved, or were short of CPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
pub struct Workers {
    pub count: u64,
    pub local: u64,
    pub moved: u64,
    pub short_of_cpus: u64,
}

/// Reads a line, given as the text before our prefix and the text after it.
pub fn parse<'a>(before: &[u8], after: &'a [u8]) -> Line<'a> {
    // Slurm's own errors quote file names that a user chose, and such a name could imitate our line.
    let in_error =
        || memchr::memchr_iter(b':', before).any(|colon| before[..colon].ends_with(b"error"));
    if !(after.starts_with(b"job=") || after.starts_with(b"ended job=")) || in_error() {
        return Line::Other;
    }
    // In a JSON log, a quote ends the message.
    let message = &after[..memchr::memchr(b'"', after).unwrap_or(after.len())];
    let text = str::from_utf8(message).ok();
    text.and_then(parse_message).unwrap_or(Line::Damaged)
}

fn parse_message(text: &str) -> Option<Line<'_>> {
    let ended = text.strip_prefix("ended ");
    let mut fields = Fields(ended.unwrap_or(text).trim_ascii_end());
    let job = Job {
        id: fields.take("job=")?.parse().ok()?,
        array: None,
        user: None,
    };
    let step = fields.take("step=")?;
    let mode = fields.take("mode=")?;
    match ended {
        Some(_) => closing(job, step, mode, fields),
        None => opening(job, mode, fields),
    }
}

fn closing<'a>(
    mut job: Job<'a>,
    step: &str,
    mode: &'a str,
    mut fields: Fields<'a>,
) -> Option<Line<'a>> {
    let watcher = fields.take("watcher=")?;
    let mut number = |key| fields.take(key).map_or(Some(0), count);
    let workers = Workers {
        count: number("workers=")?,
        local: number("local=")?,
        moved: number("moved=")?,
        short_of_cpus: number("short_of_cpus=")?,
    };
    fields.take("cpu_wait=");
    let cause = fields.take("cause=");
    let user = fields.take("user=");
    let partition = fields.take("partition=");
    job.user = user;
    let mut seconds = None;
    let mut gpus = None;
    let mut local_auto = None;
    // `node=` is last, so a line that has it was not cut at an earlier field.
    let node = loop {
        match fields.next_field()? {
            ("node", name) => break name,
            ("seconds", value) => seconds = Some(u64::from(value.parse::<u32>().ok()?)),
            ("gpus", value) => gpus = Some(count(value)?),
            ("array", value) => job.array = Some(value.parse().ok()?),
            ("local_auto", value) => local_auto = Some(count(value)?),
            _ => {}
        }
    };
    let parts = [
        workers.local,
        workers.moved,
        workers.short_of_cpus,
        local_auto.unwrap_or(0),
    ];
    if parts.iter().any(|&part| part > workers.count) || !fields.rest_are_fields() {
        return None;
    }
    let gpu_seconds = match (gpus, seconds) {
        // `gpus=` is 0 where Slurm counts no whole GPU for the step.
        (Some(gpus @ 1..), Some(seconds)) => Some(gpus * seconds),
        _ => None,
    };
    let ended = Ended {
        mode,
        watcher,
        workers,
        local_auto,
        gpu_seconds,
        is_script: step == "batch" || step == "interactive",
        names: Names {
            user,
            partition,
            node: Some(node),
            cause,
        },
    };
    Some(Line::Whole(job, Event::Ended(ended)))
}

fn opening<'a>(job: Job<'a>, mode: &'a str, mut fields: Fields<'a>) -> Option<Line<'a>> {
    let result = fields.take("result=")?;
    let tasks = count(fields.take("tasks=")?)?;
    let local = match fields.take("local_before=") {
        Some(before) => Some((count(before)?, count(fields.take("local_after=")?)?)),
        None => None,
    };
    let traded = fields.take("traded=")?;
    if traded != "yes" && traded != "no" {
        return None;
    }
    let user = fields.take("user=");
    let partition = fields.take("partition=");
    let gpus = fields.take("gpus=");
    let cause = fields.take("cause=");
    let reason = fields.take("reason=");
    let node = fields.take("node=");
    // A whole line has both `user=` and `gpus=`, or, from an older plugin, neither.
    let is_whole = user.is_some() == gpus.is_some_and(|gpus| !gpus.is_empty())
        && !cause.is_some_and(is_cut_cause)
        && fields.rest_are_fields();
    if !is_whole {
        return None;
    }
    let event = match (result, local) {
        ("launcher", _) => Event::Launcher,
        ("refused", _) => Event::Refused(reason),
        ("error", _) => Event::Error(reason),
        ("placed" | "kept", None) if mode == "off" => Event::Off,
        ("placed" | "kept", None) if cause == Some(FarCause::BindsItself.word()) => {
            Event::BindsItself
        }
        ("placed" | "kept", None) if cause == Some(FarCause::GpuUncertain.word()) => {
            Event::GpuUncertain
        }
        ("placed" | "kept", Some((before, after))) if before.max(after) <= tasks => {
            Event::Counted(Step {
                mode,
                tasks,
                local_before: before,
                local_after: after,
                names: Names {
                    user,
                    partition,
                    node,
                    cause,
                },
            })
        }
        _ => return None,
    };
    Some(Line::Whole(Job { user, ..job }, event))
}

/// Parses a count. A number above the limit on tasks can only be damage.
fn count(word: &str) -> Option<u64> {
    let number = word.parse::<usize>().ok()?;
    if number <= limits::TASKS {
        Some(number as u64)
    } else {
        None
    }
}

/// Whether a word is only the start of a known cause. Any other unknown word is accepted, since a newer plugin may
/// have written it.
fn is_cut_cause(word: &str) -> bool {
    let begins = |cause: &FarCause| cause.word() != word && cause.word().starts_with(word);
    FarCause::ALL.iter().any(begins)
}

fn is_in_key(byte: u8) -> bool {
    byte.is_ascii_lowercase() || byte == b'_'
}

/// What is left of a line's `key=value` fields, whose order is fixed.
struct Fields<'a>(&'a str);

impl<'a> Fields<'a> {
    /// Takes the next field's value, if the field has this key. A `[` ends the value: it starts the time stamp of
    /// another line, which was written after this line was cut.
    fn take(&mut self, key: &str) -> Option<&'a str> {
        let rest = self.0.strip_prefix(key)?;
        let length = memchr::memchr2(b' ', b'[', rest.as_bytes()).unwrap_or(rest.len());
        if length > NAME_BYTES {
            return None;
        }
        let (value, rest) = rest.split_at(length);
        self.0 = rest.strip_prefix(' ').unwrap_or(rest);
        Some(value)
    }

    /// The next field's key and value.
    fn next_field(&mut self) -> Option<(&'a str, &'a str)> {
        let key_length = self.0.bytes().position(|it| !is_in_key(it))?;
        let (key, rest) = self.0.split_at(key_length);
        self.0 = rest;
        Some((key, self.take("=")?))
    }

    /// Whether all that is left could be fields of a newer plugin.
    fn rest_are_fields(&self) -> bool {
        let is_key = |key: &str| key.bytes().all(is_in_key);
        let is_field = |word: &str| {
            word.len() <= NAME_BYTES && word.split_once('=').is_some_and(|(key, _)| is_key(key))
        };
        self.0.is_empty() || self.0.split(' ').all(is_field)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_VERSION: &str =
        "job=7 step=0 mode=auto result=placed tasks=4 local_before=0 local_after=2 traded=yes";

    fn read(text: &str) -> Line<'_> {
        parse(b"[7.0] ", text.as_bytes())
    }

    #[test]
    fn a_line_cut_anywhere_is_never_misread() {
        let whole = format!("{FIRST_VERSION} user=alice partition=gpu gpus=4 cause=job-cpus");
        let mut counted = Vec::new();
        for end in 0..=whole.len() {
            let cut = &whole[..end];
            if let Line::Whole(_, Event::Counted(step)) = read(cut) {
                assert_eq!((step.tasks, step.local_before, step.local_after), (4, 0, 2));
                counted.push((step.names.user, step.names.partition, step.names.cause));
            }
            let glued = format!("{cut}[2026-01-05T10:00:00.000] [8.0] done with job");
            assert!(!matches!(read(&glued), Line::Whole(..)), "{glued}");
        }
        counted.dedup();
        let (user, partition) = (Some("alice"), Some("gpu"));
        let whole_lines = [
            (None, None, None),
            (user, partition, None),
            (user, partition, Some("job-cpus")),
        ];
        assert_eq!(counted, whole_lines);
    }

    #[test]
    fn fields_of_a_newer_plugin_are_passed_over() {
        let line = format!("{FIRST_VERSION} user=a partition=b gpus=1 cause=new more_of=it");
        assert!(
            matches!(read(&line), Line::Whole(_, Event::Counted(step)) if step.names.cause == Some("new"))
        );
    }

    #[test]
    fn a_closing_line_is_read_whole_or_not_at_all() {
        let whole = "ended job=9 step=0 mode=report watcher=ok workers=4 local=1 moved=0 user=a \
            partition=b seconds=600 gpus=2 array=7_2 restart=1 newer=x local_auto=3 node=n1";
        let Line::Whole(job, Event::Ended(ended)) = read(whole) else {
            panic!("{:?}", read(whole));
        };
        assert_eq!(job.array, "7_2".parse().ok());
        assert_eq!((ended.gpu_seconds, ended.local_auto), (Some(1200), Some(3)));
        for end in "ended job=".len()..whole.len() - "=n1".len() {
            let cut = &whole[..end];
            assert_eq!(read(cut), Line::Damaged, "{cut}");
            let glued = format!("{cut}[2026-01-05T10:00:00.000] node=n2");
            assert_eq!(read(&glued), Line::Damaged, "{glued}");
        }
        for (right, wrong) in [("auto=3", "auto=5"), ("=600", "=-1"), ("7_2", "7_x")] {
            assert_eq!(read(&whole.replace(right, wrong)), Line::Damaged);
        }
    }

    #[test]
    fn counts_that_cannot_be_are_damage() {
        for (right, wrong) in [("after=2", "after=5"), ("tasks=4", "tasks=99999999999")] {
            assert_eq!(read(&FIRST_VERSION.replace(right, wrong)), Line::Damaged);
        }
    }
}

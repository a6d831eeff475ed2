//! Reading files that may hang in a driver, on a file server or on a process's lock, under a time limit.
//!
//! Such files are read by a *reader*: a child that is left behind if it does not finish.
#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::calls::shared_memory;
use super::child::{self, Child};

/// A reader's name in `ps`.
const NAME: &CStr = c"gpu-aff-reader";
/// After this long another reader takes the files that are left, so that one file cannot hold up the rest.
const PATIENCE: Duration = Duration::from_millis(20);

/// Why a read has no result.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unread {
    /// The read failed with this error number.
    Failed(i32),
    /// The read did not finish in time. This holds the pid of its reader, if the reader is still there. The
    /// reader has been sent SIGKILL and is never reaped, so the pid cannot pass to another process.
    TimedOut(Option<i32>),
}

/// Gives what `read` finds for each item, and returns within `limit` even if `read` hangs.
pub fn read_each<I, T: Serialize + DeserializeOwned + Clone>(
    items: &[I],
    limit: Duration,
    read: impl Fn(&I) -> io::Result<T>,
) -> Vec<Result<T, Unread>> {
    let failed = |error: io::Error| Unread::Failed(error.raw_os_error().unwrap_or(libc::EIO));
    // For each item, the pid of the reader that took it, or 0.
    let takers: &[AtomicU32] = match shared_memory(items.len()) {
        Ok(takers) => takers,
        Err(error) => return vec![Err(failed(error)); items.len()],
    };
    let work = || {
        let _ = rustix::thread::set_name(NAME);
        let own = std::process::id();
        for (position, (item, taker)) in items.iter().zip(takers).enumerate() {
            if taker.compare_exchange(0, own, SeqCst, SeqCst).is_ok() {
                child::answer(&(position, read(item).map_err(failed)));
            }
        }
    };
    let deadline = Instant::now() + limit;
    // The error for an item that no reader took.
    let mut untaken = Unread::TimedOut(None);
    let mut readers = Vec::new();
    let mut answers = vec![None; items.len()];
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if takers.iter().any(|taker| taker.load(SeqCst) == 0) {
            match Child::fork(&[], work) {
                Ok(reader) => readers.push(reader),
                Err(error) => untaken = failed(error),
            }
        }
        let Some(newest) = readers.last_mut() else {
            break;
        };
        let _ = newest.wait(left.min(PATIENCE));
        readers.retain_mut(|reader| {
            let is_running = reader.status().is_none();
            for (position, answer) in reader.answers::<(usize, Result<T, Unread>)>() {
                answers[position] = Some(answer);
            }
            is_running
        });
    }
    let stuck: Vec<i32> = readers.into_iter().filter_map(Child::abandon).collect();
    let missing = |taker: &AtomicU32| match taker.load(SeqCst) as i32 {
        0 => Err(untaken.clone()),
        pid if stuck.contains(&pid) => Err(Unread::TimedOut(Some(pid))),
        _ => Err(Unread::TimedOut(None)),
    };
    (answers.into_iter().zip(takers))
        .map(|(answer, taker)| answer.unwrap_or_else(|| missing(taker)))
        .collect()
}

/// Whether this process is a reader that cannot die, because a driver still holds it.
pub(crate) fn is_stuck(pid: i32) -> bool {
    let asleep = format!("{pid} ({}) D ", NAME.to_string_lossy());
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.starts_with(&asleep))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::{Directory, Files};

    #[test]
    fn each_file_gets_its_own_answer_or_its_own_error() {
        let tree = tempfile::tempdir().unwrap();
        let root = Directory(tree.path().into());
        let text = |n: usize| vec![n as u8; n * 50];
        fs::create_dir(root.0.join("1")).unwrap();
        (2..100).for_each(|n| fs::write(root.0.join(n.to_string()), text(n)).unwrap());
        let paths = Vec::from_iter((0..100).map(|n| n.to_string()));
        let errors = [libc::ENOENT, libc::EISDIR].map(|it| Err(Unread::Failed(it)));
        let expected = errors.into_iter().chain((2..100).map(|n| Ok(text(n))));
        let answers = read_each(&paths, Duration::from_secs(60), |it| {
            root.read(it, usize::MAX)
        });
        assert_eq!(answers, Vec::from_iter(expected));
    }

    #[test]
    fn a_stuck_read_costs_only_its_own_answer() {
        let answers = read_each(&Vec::from_iter(0..20), Duration::from_secs(3), |&item| {
            std::thread::sleep(Duration::from_secs(if item == 0 { 60 } else { 0 }));
            Ok(item)
        });
        assert!(matches!(answers[0], Err(Unread::TimedOut(_))));
        assert_eq!(answers[1..], Vec::from_iter((1..20).map(Ok)));
    }

    #[test]
    fn a_reader_that_was_reaped_is_not_named() {
        let answers = read_each(&[()], Duration::from_secs(60), |()| -> io::Result<()> {
            crate::sys::calls::exit_now(1)
        });
        assert_eq!(answers, [Err(Unread::TimedOut(None))]);
    }
}

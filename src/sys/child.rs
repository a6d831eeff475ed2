//! Every child process of the product, and the one way to wait for one.
//!
//! Work that may hang in a driver or on a dead file server is done in a child, because a process
//! cannot end or call `exec` while one of its threads hangs in that way. A child writes to files in
//! memory, not to pipes. So it never waits for its parent to read, and a child that is left behind
//! holds no pipe that Slurm waits for.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::stdio;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::calls::{check, exit_now};
use super::process::sleep_while_alive;

/// The most that is read of a child's output at a time.
const OUTPUT_BYTES: u64 = 64 << 20;

/// A child that has been started. Dropping it kills the child, and does not wait for that.
#[derive(Debug)]
pub struct Child {
    pid: Pid,
    stdout: File,
    stderr: File,
    /// How much of `stdout` has been taken as answers.
    taken: u64,
    status: Option<ExitStatus>,
}

impl Child {
    /// Runs a program.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        Self::start(|stdout, stderr| {
            let command = command.stdin(Stdio::null()).stdout(stdout.try_clone()?);
            Ok(command.stderr(stderr.try_clone()?).spawn()?.id() as i32)
        })
    }

    /// Runs `work` in a copy of this process, which inherits no descriptors but `kept`.
    pub fn fork(kept: &[RawFd], work: impl FnOnce()) -> io::Result<Self> {
        Self::start(|stdout, stderr| {
            // SAFETY: the child takes no lock that another thread may hold but the allocator's and
            // the loader's, which the C library resets. It never returns into its caller.
            let pid = check(unsafe { libc::fork() })?;
            if pid == 0 {
                let run = || detach(stdout, stderr, kept).map(|()| work());
                let ran = panic::catch_unwind(AssertUnwindSafe(run));
                exit_now(if matches!(ran, Ok(Ok(()))) { 0 } else { 101 });
            }
            Ok(pid)
        })
    }

    fn start(run: impl FnOnce(&File, &File) -> io::Result<i32>) -> io::Result<Self> {
        let (stdout, stderr) = (memory_file("stdout")?, memory_file("stderr")?);
        Ok(Self {
            pid: Pid::from_raw(run(&stdout, &stderr)?).ok_or(io::ErrorKind::NotFound)?,
            stdout,
            stderr,
            taken: 0,
            status: None,
        })
    }

    /// The child's exit status, if it has ended.
    pub fn status(&mut self) -> Option<ExitStatus> {
        if self.status.is_none() {
            self.status = match waitpid(Some(self.pid), WaitOptions::NOHANG) {
                Ok(ended) => ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw())),
                // This process ignores SIGCHLD, and the child has ended.
                Err(_) => Some(ExitStatus::default()),
            };
        }
        self.status
    }

    /// Waits for the child to end. At the limit the child is left running, and the error's kind is `TimedOut`.
    pub fn wait(&mut self, limit: Duration) -> io::Result<ExitStatus> {
        let start = Instant::now();
        loop {
            let waited = start.elapsed();
            if let Some(status) = self.status() {
                return Ok(status);
            } else if waited >= limit {
                let why = format!("no answer in {limit:.0?}");
                return Err(io::Error::new(io::ErrorKind::TimedOut, why));
            }
            // An old kernel cannot wake this at the child's end, so the sleeps begin short.
            let pause = Duration::from_millis(1) + waited / 4;
            sleep_while_alive(self.pid.as_raw_pid(), pause.min(limit - waited));
        }
    }

    /// Its process number.
    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Kills the child, and waits at most `limit` for it to end. False if a driver keeps it from ending.
    pub fn kill(&mut self, limit: Duration) -> bool {
        self.signal_kill();
        self.wait(limit).is_ok()
    }

    /// Kills the child. If it does not end at once, it is left unreaped, and its pid is returned.
    pub fn abandon(mut self) -> Option<i32> {
        if self.kill(Duration::from_millis(2)) {
            return None;
        }
        // With a status set, `drop` does not reap the child.
        self.status = Some(ExitStatus::default());
        Some(self.pid())
    }

    /// Sends SIGKILL, unless the child has been reaped. Until then its pid cannot pass to another process.
    /// A driver may never let the child die.
    fn signal_kill(&mut self) -> bool {
        self.status().is_none() && kill_process(self.pid, Signal::KILL).is_ok()
    }

    /// What it has printed.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&read_from(&self.stdout, 0)).into()
    }

    /// What it has printed on its standard error.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&read_from(&self.stderr, 0)).into()
    }

    /// The values that the child has given to [`answer`] since the last call. Lines that a library
    /// printed are skipped.
    pub fn answers<T: DeserializeOwned>(&mut self) -> Vec<T> {
        let mut bytes = read_from(&self.stdout, self.taken);
        bytes.truncate(bytes.iter().rposition(|&it| it == b'\n').unwrap_or(0));
        self.taken += bytes.len() as u64;
        let lines = bytes.split(|&byte| byte == b'\n');
        lines.flat_map(serde_json::from_slice).collect()
    }

    /// Waits for it to end, and gives its last answer.
    pub fn result<T: DeserializeOwned>(&mut self, limit: Duration) -> io::Result<T> {
        let status = self.wait(limit)?;
        let ended = || io::Error::other(format!("it ended with {status}"));
        self.answers().pop().ok_or_else(ended)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // This may run during a panic, so it does not ask the clock, which can panic again.
        if self.signal_kill() {
            sleep_while_alive(self.pid(), Duration::from_millis(2));
            self.status();
        }
    }
}

/// In a child: tells the parent a value.
pub fn answer(value: &impl Serialize) {
    // The first newline ends any line that a library left open.
    let line = format!("\n{}\n", serde_json::to_string(value).unwrap_or_default());
    // The parent reports an answer that is missing.
    let _ = rustix::io::write(stdio::stdout(), line.as_bytes());
}

/// The result of `work`, which runs in a forked child. A child that is late is killed.
pub fn answer_in_time<T: Serialize + DeserializeOwned>(
    limit: Duration,
    work: impl FnOnce() -> T,
) -> io::Result<T> {
    Child::fork(&[], || answer(&work()))?.result(limit)
}

/// In a child: has the kernel kill it when the thread that started it ends.
pub fn die_with_parent() -> io::Result<()> {
    Ok(rustix::process::set_parent_process_death_signal(Some(
        Signal::KILL,
    ))?)
}

/// An empty file in memory.
pub fn memory_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// In a new child: ties its life to its parent's, redirects its standard streams, and closes every other
/// descriptor but `kept`.
fn detach(stdout: &File, stderr: &File, kept: &[RawFd]) -> io::Result<()> {
    die_with_parent()?;
    stdio::dup2_stdout(stdout)?;
    stdio::dup2_stderr(stderr)?;
    stdio::dup2_stdin(File::open("/dev/null")?)?;
    let names = fs::read_dir("/proc/self/fd")?.flatten();
    let open = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for descriptor in Vec::from_iter(open.filter(|&it: &RawFd| it > 2 && !kept.contains(&it))) {
        // SAFETY: the code that owns these descriptors never runs again in the child.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

fn read_from(file: &File, offset: u64) -> Vec<u8> {
    let length = file
        .metadata()
        .map_or(0, |it| it.len().saturating_sub(offset));
    let mut bytes = vec![0; length.min(OUTPUT_BYTES) as usize];
    let count = file.read_at(&mut bytes, offset).unwrap_or(0);
    bytes.truncate(count);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    #[test]
    fn a_child_that_hangs_is_given_up_at_the_limit_and_one_that_answers_is_heard() {
        let long = "x".repeat(1 << 20);
        assert_eq!(answer_in_time(LONG, || long.clone()).unwrap(), long);
        let (start, hang) = (Instant::now(), || std::thread::sleep(LONG));
        let error = answer_in_time(Duration::from_millis(20), hang).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        assert!(start.elapsed() < Duration::from_secs(30));
    }

    #[test]
    fn neither_a_grandchild_nor_a_flood_of_output_holds_the_wait_up() {
        let script = "sleep 5 & head -c 1000000 /dev/zero; echo; echo 7; echo oops >&2; exit 3";
        let mut child = Child::spawn(Command::new("sh").args(["-c", script])).unwrap();
        assert_eq!(child.wait(Duration::from_secs(4)).unwrap().code(), Some(3));
        assert_eq!(
            (child.answers::<u8>(), child.stderr()),
            (vec![7], "oops\n".into())
        );
        assert_eq!(child.answers::<u8>(), [0; 0]);
    }
}

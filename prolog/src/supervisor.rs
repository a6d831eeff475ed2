//! Keeps the prolog's two promises: it ends within five seconds, and fails only by a verdict.
//!
//! Slurm drains a node on any non-zero exit, signal or timeout. So the work is done in a child. A
//! thread would not do: a process cannot end while one of its threads is stuck in a driver.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, panic};

use log::error;

use crate::worker::{self, Options};
use crate::{logging, nvlink};

const WORKER: &str = "gpu-affinity-prolog-worker";
const LIMIT: Duration = Duration::from_millis(4500);

/// The whole of `gpu-affinity-prolog`.
pub fn main() -> ExitCode {
    nvlink::serve_if_child();
    logging::start();
    let options = match Options::parse(env::args_os().skip(1)) {
        Ok(options) => options,
        Err(why) => return usage(&why),
    };
    if crate::started_as(WORKER) {
        worker::run(options);
        return ExitCode::SUCCESS;
    }
    let refused = panic::catch_unwind(|| {
        supervise().unwrap_or_else(|why| {
            error!("the node was not judged: cannot start a process: {why}");
            false
        })
    });
    ExitCode::from(u8::from(refused.unwrap_or(false)))
}

fn usage(why: &str) -> ExitCode {
    let asked = |names: [&str; 2]| env::args_os().any(|it| names.iter().any(|name| it == *name));
    let version = concat!("gpu-affinity-prolog ", env!("CARGO_PKG_VERSION"), "\n");
    // With the stream closed there is nobody to tell.
    let _ = if asked(["-h", "--help"]) {
        write!(io::stdout(), "{}", worker::USAGE)
    } else if asked(["-V", "--version"]) {
        write!(io::stdout(), "{version}")
    } else {
        let _ = writeln!(io::stderr(), "gpu-affinity-prolog: {why}; try --help");
        return ExitCode::from(2);
    };
    ExitCode::SUCCESS
}

/// Whether the worker refused the node, whatever became of it afterwards.
fn supervise() -> io::Result<bool> {
    let deadline = Instant::now() + LIMIT;
    // The worker gets neither of this process's streams: slurmd waits until those are closed.
    let (mut verdict, stdout) = UnixStream::pair()?;
    let (messages, stderr) = UnixStream::pair()?;
    verdict.set_nonblocking(true)?;
    let mut child = Command::new(crate::SELF)
        .arg0(WORKER)
        .args(env::args_os().skip(1))
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(stdout))
        .stderr(OwnedFd::from(stderr))
        .spawn()?;
    let trouble = match relay(messages, deadline).and_then(|()| child.wait()) {
        Ok(status) => (!status.success()).then(|| format!("ended with {status}")),
        Err(_) => {
            // Not reaped: if it is stuck in a driver, the wait would be too.
            let _ = child.kill();
            Some(format!(
                "did not end in {LIMIT:?}, as when a driver or a file system hangs"
            ))
        }
    };
    let mut said = [0; worker::REFUSED.len()];
    let refused = verdict.read_exact(&mut said).is_ok() && said == worker::REFUSED;
    match trouble {
        Some(what) if refused => error!("the node is refused, but the drain {what}"),
        Some(what) => error!("the node was not judged: the check {what}"),
        None => {}
    }
    Ok(refused)
}

/// Copies the worker's messages to stderr until it ends, or fails at the deadline.
fn relay(mut messages: UnixStream, deadline: Instant) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        // A limit of zero is an error, as it should be here.
        messages.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match messages.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => drop(io::stderr().write_all(&buffer[..length])),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

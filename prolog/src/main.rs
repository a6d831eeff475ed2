//! `gpu-affinity-prolog`, for Slurm's `Prolog=` and `HealthCheckProgram=`.
//!
//! It ends within five seconds. Slurm gives it no arguments, and then it fails only when it refuses the node.
//! Slurm drains a node on any non-zero exit, signal or timeout, so the work is done in a child.
#![forbid(unsafe_code)]

mod drain;
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, panic};

use gpu_affinity_core::sys::child::Child;
use gpu_affinity_services::logging;
use log::error;

use worker::Options;

const LIMIT: Duration = Duration::from_millis(4500);

fn main() -> ExitCode {
    logging::start("gpu-affinity-prolog");
    let options = match Options::parse(env::args_os().skip(1)) {
        Ok(options) => options,
        Err(why) => return usage(&why),
    };
    let refused = panic::catch_unwind(|| {
        supervise(options).unwrap_or_else(|why| {
            error!("the node was not judged: cannot start a process: {why}");
            false
        })
    });
    if refused.unwrap_or(false) {
        ExitCode::from(1)
    } else {
        ExitCode::SUCCESS
    }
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

/// Runs the check in a child. Returns whether the child refused the node, even if the child then hung
/// or crashed.
fn supervise(options: Options) -> io::Result<bool> {
    let mut child = Child::fork(&[], || worker::run(options))?;
    let trouble = match child.wait(LIMIT) {
        Ok(status) if status.success() => None,
        Ok(status) => Some(format!("ended with {status}")),
        Err(_) => Some(format!(
            "did not end in {LIMIT:?}, as when a driver or a file system hangs"
        )),
    };
    let _ = io::stderr().write_all(child.stderr().as_bytes());
    let refused = child.answers::<String>() == [worker::REFUSED];
    match trouble {
        Some(what) if refused => error!("the node is refused, but the drain {what}"),
        Some(what) => error!("the node was not judged: the check {what}"),
        None => {}
    }
    Ok(refused)
}

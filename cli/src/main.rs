//! `gpu-affinity`: see, dry-run and diagnose GPU placement.
#![cfg_attr(not(test), no_main)]

mod commands;
#[cfg(test)]
#[path = "../tests/machines/fuzz.rs"]
mod fuzz;
mod input;
mod outcome;
mod render;

use clap::{CommandFactory, Parser};

use input::source;

/// See, dry-run and diagnose GPU placement under Slurm
#[derive(Debug, Parser)]
#[command(
    name = "gpu-affinity",
    version,
    after_help = "Exit status: 0 fine; 1 refused, or not local; 2 bad input."
)]
struct Cli {
    #[command(flatten)]
    source: source::Source,
    #[command(subcommand)]
    command: commands::Command,
}

/// The C library calls this. Rust's own start would first read `/proc/self/maps` and set up a stack
/// for signals, only to name a stack overflow, and that takes a twentieth of a `plan`.
#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main() -> std::ffi::c_int {
    // As in any Rust program, a closed pipe is an error to handle, and a panic exits 101.
    // SAFETY: no other thread exists yet, and ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    std::process::exit(std::panic::catch_unwind(run).map_or(101, i32::from))
}

fn run() -> u8 {
    gpu_affinity_prolog::nvlink::serve_if_child();
    gpu_affinity_watcher::nvml::serve_if_child();
    let Cli { source, command } = Cli::parse();
    match command.run(&source, Cli::command) {
        Ok(()) => 0,
        Err(failure) => {
            outcome::print_stderr(&failure.message);
            failure.code
        }
    }
}

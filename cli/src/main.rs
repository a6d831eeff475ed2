//! `gpu-affinity`: see, dry-run and diagnose GPU placement.

mod capture;
mod check;
#[cfg(test)]
#[path = "../tests/machines/fuzz.rs"]
mod fuzz;
mod import;
mod input;
mod links;
mod lstopo;
mod outcome;
mod source;
mod topo;
mod xml;

use std::process::ExitCode;

use clap::Parser;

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
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Topo(topo::Topo),
    Check(check::Check),
    Capture(capture::Take),
    Import(import::Import),
    #[command(name = lstopo::trial::COMMAND, hide = true)]
    TryXml,
}

fn main() -> ExitCode {
    gpu_affinity_prolog::nvlink::serve_if_child();
    let Cli { source, command } = Cli::parse();
    let result = match command {
        Command::Topo(topo) => topo.run(&source),
        Command::Check(check) => check.run(&source),
        Command::Capture(capture) => capture.run(&source),
        Command::Import(import) => import.run(),
        Command::TryXml => lstopo::trial::serve(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            outcome::tell(&failure.message);
            ExitCode::from(failure.code)
        }
    }
}

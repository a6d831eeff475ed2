//! `gpu-affinity`: see, dry-run and diagnose GPU placement.

mod check;
mod outcome;
mod source;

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
    Check(check::Check),
}

fn main() -> ExitCode {
    gpu_affinity_prolog::nvlink::serve_if_child();
    let Cli { source, command } = Cli::parse();
    let result = match command {
        Command::Check(check) => check.run(&source),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            outcome::tell(&failure.message);
            ExitCode::from(failure.code)
        }
    }
}

//! `gpu-affinity`: see, dry-run and diagnose GPU placement.

mod anchored;
mod capture;
mod check;
mod doctor;
mod exec;
#[cfg(test)]
#[path = "../tests/machines/fuzz.rs"]
mod fuzz;
mod generate;
mod import;
mod input;
mod links;
mod lstopo;
mod outcome;
mod plan;
mod show;
mod source;
mod svg;
mod tasks;
mod topo;
mod xml;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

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
    /// Show where each task of a step would run, and change nothing
    Plan(plan::Args),
    /// Run as a task: show its real binding, and whether it is local
    Show(show::Args),
    /// Place one worker of torchrun or mpirun, then run it
    Exec(exec::Args),
    Check(check::Check),
    Capture(capture::Take),
    Import(import::Import),
    Doctor(doctor::Doctor),
    #[command(hide = true)]
    Generate(generate::Generate),
    #[command(name = lstopo::trial::COMMAND, hide = true)]
    TryXml,
}

fn main() -> ExitCode {
    gpu_affinity_prolog::nvlink::serve_if_child();
    let Cli { source, command } = Cli::parse();
    let result = match command {
        Command::Topo(topo) => topo.run(&source),
        Command::Plan(args) => plan::run(&source, &args),
        Command::Show(args) => show::run(&source, &args),
        Command::Exec(args) => exec::run(&source, &args),
        Command::Check(check) => check.run(&source),
        Command::Capture(capture) => capture.run(&source),
        Command::Import(import) => import.run(),
        Command::Doctor(doctor) => doctor.run(&source),
        Command::Generate(generate) => generate.run(Cli::command()),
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

//! The subcommands, a module each.

mod bench;
mod capture;
mod check;
mod doctor;
mod exec;
mod generate;
mod import;
mod jobs;
mod plan;
mod show;
mod summary;
mod topo;

use crate::input::source::Source;
use crate::outcome::Failure;

// clap builds the options of the chosen command only. A doc comment on a command's options struct would replace the
// help text given here, so those structs have none.
#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show the GPUs under each numbering, the NICs, and the paths between them
    Topo(topo::Topo),
    /// Show where each task of a step would run, and change nothing
    Plan(Box<plan::Args>),
    /// Run as a task: show its real binding, and whether it is local
    Show(show::Args),
    /// Place one worker of torchrun or mpirun, then run it
    Exec(exec::Args),
    /// Show where this node's running jobs are, with or without the plugin
    Jobs(jobs::Args),
    /// Total the plugin's lines in slurmd's logs, by user, partition, node and cause
    Summary(summary::Args),
    /// Measure each GPU's bandwidth from each NUMA node or to its peers, or test our assumptions
    Bench(bench::Args),
    /// Give the prolog's verdict on the IOMMU, without draining or logging
    Check(check::CheckArgs),
    /// Save the files that the other commands read, without host names or serial numbers
    Capture(capture::Args),
    /// Print a cloud's NCCL topology file as TOML overrides
    Import(import::Import),
    /// Check the installation and Slurm's configuration, and suggest lines that make allocations
    /// GPU-local
    ///
    /// Prints nothing if all is well. Exits 1 if there is a fault; advice alone exits 0.
    Doctor(doctor::Doctor),
    /// Write this program's man pages and shell completions
    #[command(hide = true)]
    Generate(generate::Generate),
}

impl Command {
    /// Runs the command. `whole` describes the whole program, for its manual pages.
    pub fn run(self, source: &Source, whole: fn() -> clap::Command) -> Result<(), Failure> {
        match self {
            Self::Topo(topo) => topo.run(source),
            Self::Plan(args) => plan::run(source, &args),
            Self::Show(args) => show::run(source, &args),
            Self::Exec(args) => exec::run(source, &args),
            Self::Jobs(args) => jobs::run(source, &args),
            Self::Summary(args) => summary::run(&args),
            Self::Bench(args) => bench::run(source, &args),
            Self::Check(check) => check.run(source),
            Self::Capture(capture) => capture.run(source),
            Self::Import(import) => import.run(),
            Self::Doctor(doctor) => doctor.run(source),
            Self::Generate(generate) => generate.run(whole()),
        }
    }
}

//! `gpu-affinity bench`: tries on real GPUs what the other commands only read or assume.
//!
//! Only children load a vendor's runtime, since a faulty driver can hang or crash the process that calls it.

mod bandwidth;
mod devices;
mod pages;
mod peers;
mod runtime;
mod self_test;

use std::time::Duration;

use crate::input::source::Source;
use crate::outcome::Failure;
use devices::Bench;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Exit status: 0 all is well; 1 the hardware disagrees with the map, a pair of GPUs is at \
    fault, an assumption is contradicted, or --peers needs --force; 2 there is no GPU runtime, or \
    something could not be measured or tested."
)]
pub struct Args {
    /// Only compare the runtime's device order with ours, and copy nothing
    #[arg(long, group = "test")]
    order_only: bool,

    /// Copy between each pair of GPUs, and see that the data arrives, and how fast
    #[arg(long, group = "test")]
    peers: bool,

    /// Start a small GPU process, and check what the product assumes of the driver. The report names
    /// no host, user or serial number
    #[arg(long, group = "test")]
    self_test: bool,

    /// With --peers, copy even on a node that `check` refuses or cannot judge. That may hang a GPU
    /// until a reboot
    #[arg(long, requires = "peers")]
    force: bool,

    /// The size of each copy. Without --peers, one such buffer is pinned on every NUMA node
    /// [default: 64, or four times the L3 cache if that is more; 256 with --peers]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u16).range(1..=i64::from(bandwidth::MOST_MIB)))]
    mib: Option<u16>,

    /// Give up when the runtime has been silent for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Measures, and prints the result.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let bench = Bench::new(source, Duration::from_secs(args.timeout.into()))?;
    if args.peers {
        peers::run(&bench, args.mib.unwrap_or(256), args.force, args.json)
    } else if args.self_test {
        self_test::run(&bench, args.json)
    } else {
        bandwidth::run(&bench, args.mib, args.order_only, args.json)
    }
}

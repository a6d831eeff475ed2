//! Places the workers that a step's tasks start. The plugin runs it, with a brief on its input.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use gpu_affinity_core::report::with_prefix;
use gpu_affinity_core::worker::brief::Brief;
use gpu_affinity_watcher::{nvml, run};

const USAGE: &str = "the plugin starts this program for a step; to place one worker by hand, \
    use `gpu-affinity exec -- CMD`";

fn main() -> ExitCode {
    nvml::serve_if_child();
    match brief() {
        Ok(brief) => {
            run(&brief);
            ExitCode::SUCCESS
        }
        Err(why) => {
            eprint!("{}", with_prefix(&format!("workers are not placed: {why}")));
            ExitCode::from(2)
        }
    }
}

fn brief() -> Result<Brief, Box<dyn std::error::Error>> {
    if std::env::args_os().len() > 1 || io::stdin().is_terminal() {
        return Err(USAGE.into());
    }
    Ok(io::read_to_string(io::stdin())?.parse()?)
}

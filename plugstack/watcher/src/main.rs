//! Places the workers that a step's tasks start. The plugin runs it, with the step on its input and a
//! file for its numbers on its output.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use gpu_affinity_core::worker::WATCHER_VERSION;
use gpu_affinity_core::worker::config::WatcherConfig;
use gpu_affinity_services::logging;

const USAGE: &str = "the plugin starts this program for a step; to place one worker by hand, \
    use `gpu-affinity exec -- CMD`";

fn main() -> ExitCode {
    let argument = std::env::args_os().nth(1);
    if argument.as_ref().is_some_and(|it| it == "--version") {
        println!("{WATCHER_VERSION}");
        return ExitCode::SUCCESS;
    } else if argument.is_some() || io::stdin().is_terminal() {
        eprintln!("gpu-affinity-watcher: {USAGE}");
        return ExitCode::from(2);
    }
    // Behind a jail it is started by its descriptor, whose number would be its name.
    let _ = rustix::thread::set_name(c"gpu-affinity-watcher");
    logging::start("gpu-affinity");
    let text = io::read_to_string(io::stdin()).map_err(|error| error.to_string());
    match text.and_then(|text| WatcherConfig::parse(&text)) {
        Ok(config) => gpu_affinity_watcher::run(&config),
        Err(why) => {
            log::error!("workers are not placed: {why}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

//! `gpu-affinity exec`: places one worker of torchrun or an MPI launcher, then becomes it.

mod pool;

use std::cell::LazyCell;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpu_affinity_core::config::{Mode, Settings, Site, Spec};
use gpu_affinity_core::network::UcxSetup;
use gpu_affinity_core::numbering::{Masks, VisibleGpus};
use gpu_affinity_core::place::{PlacementContext, WorkerInputs};
use gpu_affinity_core::sys::{Changes, Env, bind};
use gpu_affinity_core::worker::LocalRank;

use crate::input::process::{
    ARGUMENTS, network_for, openable, own_env, parse_spec, settings_in_job,
};
use crate::input::source::Source;
use crate::outcome::{Failure, print_stderr};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// As for srun [default: the job's, or else auto]
    #[arg(long, value_name = "SPEC", value_parser = parse_spec)]
    gpu_affinity: Option<Spec>,

    /// The worker's program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only on failure.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    for (name, value) in place_if_wanted(source, args.gpu_affinity.as_ref())? {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let error = command.exec();
    Err(Failure::input(format!(
        "cannot run {:?}: {error}",
        args.command[0]
    )))
}

/// Binds this process, and returns the changes to its variables.
fn place_if_wanted(source: &Source, spec: Option<&Spec>) -> Result<Changes, Failure> {
    let env = own_env();
    let mode = settings_in_job(&Site::default(), &env, spec).mode;
    if ARGUMENTS.disable || mode == Mode::Off {
        return Ok(Changes::new());
    }
    let worker = LocalRank::find(&env).map_err(Failure::input)?;
    let placed = source.site().and_then(|site| {
        place(
            source,
            &site,
            &settings_in_job(&site, &env, spec),
            &worker,
            &env,
        )
    });
    // Only `strict` refuses, but a file that the user named must be usable.
    let is_fatal = mode == Mode::Strict || source.node.is_some() || source.config.is_some();
    match placed {
        Err(failure) if !is_fatal => {
            print_stderr(&format!(
                "worker {} is not placed: {}",
                worker.rank, failure.message
            ));
            Ok(Changes::new())
        }
        placed => placed,
    }
}

fn place(
    source: &Source,
    site: &Site,
    settings: &Settings,
    worker: &LocalRank,
    env: &Env,
) -> Result<Changes, Failure> {
    let node = source.machine(site, env)?;
    let openable = openable(source, &node);
    if openable.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Changes::new());
    }
    let own = bind::cpus_of(0).map_err(Failure::input)?;
    let pool = pool::of(worker, &node, &own, env);
    let network = network_for(source, &node);
    let ucx = LazyCell::new(|| UcxSetup::read(env));
    let inputs = WorkerInputs {
        context: PlacementContext {
            node: &node,
            network: &network,
            nic: &site.nic,
            settings,
            ucx: &|| *ucx,
        },
        worker,
        pool: &pool.cpus,
        pool_is_shared: pool.is_shared,
        own: &own,
        env,
        visible: &VisibleGpus::read(&node, openable, env, Masks::All),
    };
    // Every worker reaches the same refusal and prints it, since a launcher may kill the rest when one exits.
    let outcome = inputs.decide().map_err(Failure::refused)?;
    for message in &outcome.messages {
        print_stderr(message);
    }
    if settings.mode == Mode::Report {
        return Ok(Changes::new());
    }
    if let Some(warning) = outcome.apply().map_err(Failure::refused)? {
        print_stderr(&format!("worker {}: {warning}", worker.rank));
    }
    Ok(outcome.changes)
}

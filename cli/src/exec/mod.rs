//! `gpu-affinity exec`: places one worker of torchrun or an MPI launcher, then becomes it.
//!
//! The workers do not talk. Each plans all of them from the same input, and takes its own part.

mod pool;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpu_affinity_core::bind;
use gpu_affinity_core::config::{Mode, Policy, Spec};
use gpu_affinity_core::env::{self, Changes, Context, Env};
use gpu_affinity_core::plan::{self, Need, Note, Request, Task};
use gpu_affinity_core::report::{TaskRow, task_table};
use gpu_affinity_core::step::{Masks, Selection, Worker};

use crate::outcome::{Failure, tell};
use crate::source::Source;
use crate::tasks::{machine_for, openable, own_env};

/// The options of `exec`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// As for srun
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    gpu_affinity: Spec,

    /// The worker's program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only on failure.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let env = own_env();
    let policy = args.gpu_affinity.over(Policy::default());
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    if policy.mode != Mode::Off {
        let worker = Worker::find(&env).map_err(Failure::input)?;
        // `auto` never refuses, but a file that the user named must be usable.
        let is_fatal =
            policy.mode == Mode::Strict || source.node.is_some() || source.config.is_some();
        let changes = place(source, &policy, &worker, &env).or_else(|failure| match is_fatal {
            true => Err(failure),
            false => {
                tell(&format!(
                    "worker {} is not placed: {}",
                    worker.rank, failure.message
                ));
                Ok(Changes::new())
            }
        })?;
        for (name, value) in changes {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }
    let error = command.exec();
    Err(Failure::input(format!(
        "cannot run {:?}: {error}",
        args.command[0]
    )))
}

/// Binds this process, and returns the changes to its variables.
fn place(
    source: &Source,
    policy: &Policy,
    worker: &Worker,
    inherited: &Env,
) -> Result<Changes, Failure> {
    let site = source.site()?;
    let node = machine_for(source, &site, inherited)?;
    let openable = openable(source, &node);
    if openable.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Changes::new());
    }
    let selection = Selection::read(&node, openable, inherited, Masks::All);
    let own = bind::cpus_of(0).map_err(Failure::input)?;
    let pool = pool::of(worker, &node, &own, inherited);
    let (count, rank) = if pool.is_shared {
        (worker.count(selection.gpus.len()), worker.rank)
    } else {
        (1, 0)
    };
    let held = pool.cpus.cpus().unwrap_or(&own);
    let request = Request {
        tasks: plan::deal(&selection.gpus, count)
            .into_iter()
            .map(|gpus| Task {
                gpus,
                cpus: held.clone(),
            })
            .collect(),
        pool: pool.cpus.clone(),
        threads_per_core: worker.threads_per_core,
        need: worker.cpus_per_task.map_or(Need::Unstated, Need::PerTask),
        mem_bind: worker.mem_bind,
        ..Request::default()
    };
    // Every worker reaches the same refusal, and a launcher may kill the rest when one exits.
    let mut plan = plan::plan(&node, &request, policy, &site.nic).map_err(Failure::refused)?;
    if !plan.binds_cpus {
        plan.tasks[rank].cpus = own;
    }

    // What was exported for the launcher is not the user's own, and gives way.
    let mut changes = env::stale_for_worker(inherited);
    let mut env = inherited.clone();
    env::apply(&mut env, &changes);
    let context = Context {
        node: &node,
        plan: &plan,
        policy,
        nic: &site.nic,
        selection: &selection,
        env: &env,
    };
    if rank == 0 {
        if policy.verbose || policy.mode == Mode::Report {
            let row = |(rank, task)| TaskRow::new(&node, rank, task, env::variables(context, rank));
            tell(&task_table(
                &plan.tasks.iter().enumerate().map(row).collect::<Vec<_>>(),
            ));
        }
        plan.notes
            .iter()
            .filter(|&note| note.is_due(policy) && *note != Note::Launcher)
            .for_each(|note| tell(&note.to_string()));
    }
    if policy.mode == Mode::Report {
        return Ok(Changes::new());
    }
    bind::apply(&plan.tasks[rank], plan.binds_cpus).map_err(Failure::refused)?;
    changes.extend(env::unset(
        env::CPU_BIND.into_iter().filter(|_| plan.binds_cpus),
    ));
    changes.extend(env::variables(context, rank));
    Ok(env::recorded(inherited, changes))
}

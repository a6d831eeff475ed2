//! `gpu-affinity jobs`: where this node's jobs run, according to the kernel and the GPU drivers.
//!
//! [`scan`] finds each step's processes. [`drivers`] tells which GPUs they use, or else [`claims`]
//! does from their variables. [`rows`] reads where they run, and [`verdict`] judges each job.

mod claims;
pub(super) mod drivers;
mod json;
mod prometheus;
pub(super) mod residence;
mod rows;
mod samples;
mod scan;
mod settings;
mod text;
mod verdict;

use gpu_affinity_core::config::Spec;
use gpu_affinity_core::sys::{Directory, Files, printable};

use super::doctor::gres_layout;
use crate::input::job_name::JobName;
use crate::input::process::{openable, own_env, parse_spec, settings_in_job};
use crate::input::source::Source;
use crate::outcome::{Failure, print};
use drivers::Drivers;
use scan::Step;
use verdict::Job;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Root sees every job, and a user their own. From a login node:\n  \
    srun --jobid=JOB --overlap --ntasks-per-node=1 gpu-affinity jobs JOB"
)]
pub struct Args {
    /// Only this job, as squeue names it
    job: Option<JobName>,

    /// As for srun; `within=` says what counts as local
    #[arg(long, value_name = "SPEC", value_parser = parse_spec)]
    gpu_affinity: Option<Spec>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Print metrics for node_exporter's textfile collector
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,

    /// Put users' names in the metrics, and add a series for each process with its program's name.
    /// Whoever can reach the exporter can read them
    #[arg(long, requires = "prometheus")]
    with_names: bool,
}

/// Whether a step belongs to the job that the user named.
fn is_job_of(job: JobName, step: &Step) -> bool {
    let is = |name, number: u32| step.variable(name) == Some(&number.to_string());
    match job.element {
        Some(element) => is("SLURM_ARRAY_JOB_ID", job.id) && is("SLURM_ARRAY_TASK_ID", element),
        None => step.job == job.id,
    }
}

/// All that is printed.
struct JobsReport {
    host: String,
    jobs: Vec<Job>,
    notes: Vec<String>,
}

/// Prints the jobs. A far job does not make the command fail, so that a timer can run it.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let files = match &source.node {
        None => Directory::live(),
        Some(root) if root.is_dir() => Directory(root.clone()),
        Some(_) => return Err(source.bad("a file holds no processes; run `jobs` on the node")),
    };
    let (site, node, settings_load) = settings::read(source, args.prometheus)?;
    let host = printable(
        &files
            .text("proc/sys/kernel/hostname")
            .unwrap_or("this node".into()),
    );
    // Root sees every job. Any other user sees only their own.
    let viewer = Some(uzers::get_effective_uid()).filter(|&uid| uid != 0);

    let mut steps = scan::steps(&files, viewer);
    if let Some(name) = args.job {
        steps.retain(|step| is_job_of(name, step));
        if steps.is_empty() {
            let whose = if viewer.is_some() { " of yours" } else { "" };
            return Err(Failure::input(format!(
                "no job {name}{whose} is running on {host}. If it has ended, add up its lines in the slurmd log with \
                `gpu-affinity summary --job {name}`. If it runs on another host, use:\n  \
                srun --jobid={name} --overlap --ntasks-per-node=1 gpu-affinity jobs {name}"
            )));
        }
    }
    let mut report = JobsReport {
        host,
        jobs: Vec::new(),
        notes: Vec::new(),
    };
    if !steps.is_empty() && !node.gpus.is_empty() {
        let layout = gres_layout(&node);
        let in_use = claims::gpus_of_steps(&node, layout.as_ref(), &steps);
        let is_in_use = |gpu| in_use.as_ref().is_none_or(|gpus| gpus.contains(&gpu));
        let drivers = Drivers::ask_about(&files, &node, openable(source, &node), is_in_use);
        let within = settings_in_job(&site, &own_env(), args.gpu_affinity.as_ref()).within;
        let mut jobs = rows::jobs(&files, &node, layout.as_ref(), &drivers, &steps);
        let all_rows = jobs.iter_mut().flat_map(|job| &mut job.rows).collect();
        samples::measure(&files, &node, within, all_rows);
        rows::add_memory(&files, source.files()?, &node, &mut jobs);
        report.jobs = jobs
            .into_iter()
            .map(|job| Job::judge(&node, within, job))
            .collect();
        let mut rows = report.jobs.iter().flat_map(|job| &job.rows);
        if rows.any(|row| row.evidence == rows::Evidence::Variables) {
            report.notes.push(format!(
                "{}, so a GPU is the one that the process's variables point to",
                drivers.silence
            ));
        }
    }
    print(&if args.json {
        json::document(&node, &report)
    } else if args.prometheus {
        prometheus::metrics(&node, &report, settings_load, args.with_names)
    } else {
        text::report(&node, &report, viewer.is_some())
    })
}

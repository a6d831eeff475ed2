//! `gpu-affinity plan`: a dry run of the plugin's planner.

use gpu_affinity_core::config::{Mode, Policy, Spec};
use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::env::{self, Changes, Context, Env};
use gpu_affinity_core::limits::{self, quoted};
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::plan::{self, Need, Pool, Request, Task};
use gpu_affinity_core::report::TaskRow;
use gpu_affinity_core::step::Selection;

use crate::outcome::Failure;
use crate::source::Source;
use crate::tasks::{machine_for, own_env, print_tasks};

/// The options of `plan`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Tasks on the node [default: one for each GPU]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=limits::TASKS as u64))]
    ntasks: Option<u64>,

    /// CPUs for each task [default: an even share]
    #[arg(short = 'c', long, value_name = "C", value_parser = clap::value_parser!(u64).range(1..=u64::from(limits::CPUS)))]
    cpus_per_task: Option<u64>,

    /// The job's CPUs, such as 0-63 [default: all]
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuSet>,

    /// The step's GPUs, by position in PCI order, such as 4-7 [default: all]
    #[arg(long, value_name = "LIST")]
    gpus: Option<CpuSet>,

    /// As for srun
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    gpu_affinity: Spec,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Also draw the node and the plan into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<std::path::PathBuf>,
}

/// Prints where each task would run.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let site = source.site()?;
    let node = machine_for(source, &site, &own_env())?;
    if node.gpus.is_empty() {
        return Err(source.bad("this machine has no GPU"));
    }
    let policy = args.gpu_affinity.over(Policy::default());
    let selection = Selection::of_all(args.gpus(&node)?);
    let request = args.request(&node, &selection.gpus, &policy)?;
    let plan = plan::plan(&node, &request, &policy, &site.nic).map_err(Failure::refused)?;
    if let Some((file, held)) = args.svg.as_ref().zip(request.pool.cpus()) {
        crate::svg::write(file, &node, held, &plan)?;
    }

    let context = Context {
        node: &node,
        plan: &plan,
        policy: &policy,
        nic: &site.nic,
        selection: &selection,
        env: &Env::new(),
    };
    let row = |(rank, placement)| {
        let changes = if policy.mode == Mode::Off {
            Changes::new()
        } else {
            env::variables(context, rank)
        };
        TaskRow::new(&node, rank, placement, changes)
    };
    let rows: Vec<TaskRow> = plan.tasks.iter().enumerate().map(row).collect();
    let mut notes: Vec<String> = plan.notes.iter().map(ToString::to_string).collect();
    match policy.mode {
        Mode::Off => {}
        Mode::Report => notes.push("report changes nothing; this is what auto would do".into()),
        _ if rows.iter().any(|row| row.devices.is_none()) => {
            notes.push("device numbers are unknown: nothing here tells the runtime's own order, so Slurm's variables would stay".into());
        }
        _ => {}
    }
    print_tasks(&rows, &notes, args.json)
}

impl Args {
    fn gpus(&self, node: &Node) -> Result<Vec<GpuIndex>, Failure> {
        let Some(positions) = &self.gpus else {
            return Ok(node.gpu_indices().collect());
        };
        within("--gpus", positions, &(0..node.gpus.len() as u32).collect())?;
        Ok(positions
            .iter()
            .map(|position| GpuIndex(position as usize))
            .collect())
    }

    fn request(&self, node: &Node, gpus: &[GpuIndex], policy: &Policy) -> Result<Request, Failure> {
        let pool = self.cpus.clone().unwrap_or_else(|| node.cpus());
        within("--cpus", &pool, &node.cpus())?;
        let tasks = self.ntasks.map_or(gpus.len(), |tasks| tasks as usize);
        let each = self.cpus_per_task.map(|each| each as usize);
        // Under strict, the refusal says more: which tasks, and what would fit.
        if let Some(each) = each
            .filter(|each| each * tasks > pool.len() && (policy.mode != Mode::Strict || tasks == 1))
        {
            return Err(Failure::input(format!(
                "-n{tasks} -c{each} asks for {} CPUs, but the job has {}",
                each * tasks,
                pool.len()
            )));
        }
        Ok(Request {
            tasks: plan::deal(gpus, tasks)
                .into_iter()
                .map(|gpus| Task {
                    gpus,
                    cpus: pool.clone(),
                })
                .collect(),
            need: each.map_or(Need::Unstated, Need::PerTask),
            pool: Pool::Job(pool),
            ..Request::default()
        })
    }
}

fn within(option: &str, asked: &CpuSet, present: &CpuSet) -> Result<(), Failure> {
    match !asked.is_empty() && asked.is_subset(present) {
        true => Ok(()),
        false => Err(Failure::input(format!(
            "{option} {}: choose from this machine's {present}",
            quoted(&asked.to_string())
        ))),
    }
}

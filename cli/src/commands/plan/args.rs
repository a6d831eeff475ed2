//! `plan`'s options, and the request that they stand for.

use std::ffi::OsString;

use gpu_affinity_core::config::{Mode, Settings, Spec};
use gpu_affinity_core::cores;
use gpu_affinity_core::node::{GpuIndex, Node};
use gpu_affinity_core::numbering::deal;
use gpu_affinity_core::plan::{
    CommandKind, CpuBind, CpuRequest, Pool, Request, Task, TradableCpus,
};
use gpu_affinity_core::script::{
    Command, CommandSigns, Disk, GpuAssignment, JobScript, KindDecision, PATIENCE, SignKind, scan,
    scan_in_time,
};
use gpu_affinity_core::slurm::finding::{IN_AN_IMAGE, with_variables};
use gpu_affinity_core::sys::{CpuSet, child, limits, quoted};

use super::alone;
use super::cpu_bind::Binding;
use crate::input::process::{own_env, parse_spec};
use crate::outcome::Failure;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Tasks on the node [default: one for each GPU]
    #[arg(short = 'n', long, visible_alias = "ntasks-per-node", value_name = "N", value_parser = clap::value_parser!(u64).range(1..=limits::TASKS as u64))]
    pub ntasks: Option<u64>,

    /// CPUs for each task [default: an even share]
    #[arg(short = 'c', long, value_name = "C", value_parser = clap::value_parser!(u64).range(1..=u64::from(limits::CPUS)))]
    pub cpus_per_task: Option<u64>,

    /// The job's CPUs, such as 0-63 [default: all]
    #[arg(long, value_name = "LIST")]
    pub cpus: Option<CpuSet>,

    /// How many GPUs the step has, as for srun; or a list or range of their positions in PCI order, such as 4-7 or 4-4 [default: all]
    #[arg(long, value_name = "N|LIST", value_parser = count_or_positions)]
    pub gpus: Option<Gpus>,

    /// How many GPUs the step has. They are taken to be the first in PCI order
    #[arg(short = 'G', long, value_name = "[TYPE:]N", value_parser = typed_count, conflicts_with = "gpus")]
    pub gpus_per_node: Option<usize>,

    /// How many GPUs the step has, as srun's --gres spells it
    #[arg(long, value_name = "gpu[:TYPE][:N]", value_parser = gres_count, conflicts_with_all = ["gpus", "gpus_per_node"])]
    pub gres: Option<usize>,

    #[command(flatten)]
    pub owner: super::job::JobArgs,

    /// The job holds the whole node, as it does without --cpus
    #[arg(long, conflicts_with = "cpus")]
    pub exclusive: bool,

    /// As for srun, such as cores, none or map_cpu:0,16
    #[arg(long, alias = "cpu_bind", value_name = "TYPE", value_parser = Binding::parse)]
    pub cpu_bind: Option<Binding>,

    /// As for srun with pyxis. The image is not opened, so the step's kind is `unread`
    #[arg(long, value_name = "IMAGE")]
    pub container_image: Option<OsString>,

    /// As for srun [default: the site's words, and then $GPU_AFFINITY_DEFAULT]
    #[arg(long, value_name = "SPEC", value_parser = parse_spec)]
    pub gpu_affinity: Option<Spec>,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// Also draw the node and the plan into this file. A square is a CPU, in its task's colour, and a
    /// far one is hatched
    #[arg(long, value_name = "FILE")]
    pub svg: Option<std::path::PathBuf>,

    /// The step's command. It is read and not run, to tell whether it sets its own CPUs or picks its GPUs. Of a job script, only the srun lines are listed
    #[arg(value_name = "COMMAND", last = true)]
    pub command: Vec<OsString>,
}

/// A value of `--gpus`.
#[derive(Debug, Clone)]
pub enum Gpus {
    Count(usize),
    Positions(CpuSet),
}

fn count_or_positions(text: &str) -> Result<Gpus, String> {
    if text.contains([',', '-']) && !text.contains(':') {
        text.parse()
            .map(Gpus::Positions)
            .map_err(|why| why.to_string())
    } else {
        typed_count(text)
            .map(Gpus::Count)
            .map_err(|why| why + ", or positions such as 0-0")
    }
}

impl Args {
    pub fn gpus(&self, node: &Node) -> Result<Vec<GpuIndex>, Failure> {
        let first = |count| {
            if count <= node.gpus.len() {
                Ok(node.gpu_indices().take(count).collect())
            } else {
                Err(Failure::input(format!(
                    "{count} GPUs are asked for, but this machine has {}",
                    node.gpus.len()
                )))
            }
        };
        let positions = match &self.gpus {
            Some(Gpus::Positions(positions)) => positions,
            Some(Gpus::Count(count)) => return first(*count),
            None => return first(self.gpus_per_node.or(self.gres).unwrap_or(node.gpus.len())),
        };
        require_subset("--gpus", positions, &(0..node.gpus.len() as u32).collect())?;
        Ok(positions
            .iter()
            .map(|position| GpuIndex(position as usize))
            .collect())
    }

    fn tasks(&self, gpus: usize) -> usize {
        self.ntasks.map_or(gpus, |tasks| tasks as usize)
    }

    fn words(&self) -> Vec<String> {
        let words = self.command.iter();
        words.map(|word| word.to_string_lossy().into()).collect()
    }

    /// The job script that the command runs, if it is not one step's.
    pub fn job_script(&self) -> Result<Option<JobScript>, Failure> {
        let command = Command {
            words: &self.words(),
            directory: &std::env::current_dir().unwrap_or_default(),
            env: &own_env(),
        };
        match command.words.first().map(String::as_str) {
            None => Ok(None),
            Some("srun") => Err(Failure::input(
                "give srun's options to plan, and after -- only the command that srun runs",
            )),
            // If the files do not answer in time, the later scan of the command reports that.
            Some(_) => Ok(
                child::answer_in_time(PATIENCE, || JobScript::find(command, &Disk)).unwrap_or(None),
            ),
        }
    }

    /// Decides the kind of the step from its command and its container image.
    pub fn judge(&self, gpus: usize, settings: &Settings) -> KindDecision {
        let mut finding = CommandSigns::default();
        if self.container_image.is_some() {
            finding.add(SignKind::Unread, IN_AN_IMAGE, None);
        }
        if !self.command.is_empty() {
            finding.merge(&search(&self.words()));
        }
        finding.judge(settings, GpuAssignment::of(self.tasks(gpus), gpus))
    }

    /// Each task's CPUs under Slurm alone, where they can be foretold.
    pub fn masks_alone(&self, node: &Node, gpus: &[GpuIndex]) -> Option<Vec<CpuSet>> {
        let (job, tasks) = (self.job(node), self.tasks(gpus.len()));
        let each = self.cpus_per_task.map(|each| each as usize);
        let by_default = || alone::masks(node, &job, gpus, tasks, each);
        let Some(binding) = &self.cpu_bind else {
            return by_default();
        };
        match (binding.kind, each) {
            (CpuBind::Explicit, _) => binding.masks(node, &job, tasks),
            (CpuBind::Unbound, None) => Some(vec![job.clone(); tasks]),
            (CpuBind::Unbound, Some(_)) => Some(vec![by_default()?.iter().collect(); tasks]),
            (CpuBind::Unset, Some(_)) => by_default(),
            _ => None,
        }
    }

    pub fn job(&self, node: &Node) -> CpuSet {
        self.cpus.clone().unwrap_or_else(|| node.cpus())
    }

    /// The request that the plugin would make for the job's only step.
    pub fn request(
        &self,
        node: &Node,
        gpus: &[GpuIndex],
        handling: CommandKind,
        settings: &Settings,
    ) -> Result<Request, Failure> {
        let job = self.job(node);
        require_subset("--cpus", &job, &node.cpus())?;
        let tasks = self.tasks(gpus.len());
        let each = self.cpus_per_task.map(|each| each as usize);
        let binding = self.cpu_bind.clone().unwrap_or_default();
        let whole_job = Request {
            cpu_bind: binding.kind,
            whole_cores: binding.whole_cores,
            tasks: Task::all_on(deal(gpus, tasks), &job),
            need: each.map_or(CpuRequest::Unstated, CpuRequest::PerTask),
            handling,
            pool: Pool::Step(job.clone()),
            tradable: Some(TradableCpus::within(&job, job.clone())),
            ..Request::default()
        };
        let masks = self.masks_alone(node, gpus);
        if let (CpuBind::Explicit, Some(masks)) = (binding.kind, &masks) {
            for mask in masks {
                require_subset("--cpu-bind", mask, &job)?;
            }
            return Ok(Request {
                tasks: whole_job.tasks_on(masks),
                ..whole_job
            });
        }
        match each {
            None => Ok(whole_job),
            Some(each) if each * tasks <= job.len() => {
                let Some(masks) = masks else {
                    return Ok(cores::alone(node, &job, each * tasks, &whole_job, settings));
                };
                let as_given = Request {
                    tasks: whole_job.tasks_on(&masks),
                    pool: Pool::Step(masks.iter().collect()),
                    ..whole_job
                };
                Ok(cores::alone_from(node, &job, as_given, settings))
            }
            // Slurm would not start this step. strict's refusal says which tasks, and what would fit.
            Some(_) if settings.mode == Mode::Strict && tasks > 1 && handling.places_tasks() => {
                Ok(Request {
                    pool: Pool::Job(job),
                    tradable: None,
                    ..whole_job
                })
            }
            Some(each) => Err(Failure::input(format!(
                "-n{tasks} -c{each} asks for {} CPUs, but the job has {}",
                each * tasks,
                job.len()
            ))),
        }
    }
}

/// The signs in a command, as srun would find them in this directory and with these variables.
pub fn search(words: &[String]) -> CommandSigns {
    let command = Command {
        words,
        directory: &std::env::current_dir().unwrap_or_default(),
        env: &own_env(),
    };
    with_variables(scan_in_time(|disk| scan(command, disk)), command.env)
}

/// Parses a count of GPUs, such as `4` or `a100:4`.
fn typed_count(text: &str) -> Result<usize, String> {
    let count = text.rsplit(':').next().and_then(|count| count.parse().ok());
    count
        .filter(|&count| count > 0)
        .ok_or_else(|| "give a count above 0, such as 4 or a100:4".into())
}

/// The GPUs in a list such as `gpu:a100:2,nic:1`. An entry with no count means one.
fn gres_count(text: &str) -> Result<usize, String> {
    let count = |entry: &str| {
        let mut parts = entry.trim().trim_start_matches("gres/").split(':');
        let is_gpu = parts.next() == Some("gpu");
        let count = parts
            .next_back()
            .and_then(|count| count.parse::<u32>().ok());
        is_gpu.then(|| count.unwrap_or(1) as usize)
    };
    match text.split(',').filter_map(count).sum() {
        0 => Err("it names no GPU; write gpu:4 or gpu:a100:4".into()),
        count => Ok(count),
    }
}

/// Fails unless an option names a non-empty part of what the machine has.
fn require_subset(option: &str, asked: &CpuSet, present: &CpuSet) -> Result<(), Failure> {
    if !asked.is_empty() && asked.is_subset(present) {
        Ok(())
    } else {
        Err(Failure::input(format!(
            "{option} {}: choose from this machine's {present}",
            quoted(&asked.to_string())
        )))
    }
}

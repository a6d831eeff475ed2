//! Whether srun has to search its command: only if the step may have GPUs and may be placed.
//!
//! srun must decide before Slurm has made the step. If srun wrongly skips the search, the node treats the step as
//! unread. That harms no job under `auto`. But `near` and `strict` place an unread step, so under those modes
//! srun searches whenever it is in doubt.

use super::JOB_SPEC;
use super::srun::{self, Component};
use crate::config::{Arguments, Job, Mode, NamedSpec, Settings, Site, Spec};
use crate::sys::Env;

/// The variables with which a job or its user asks for GPUs, or in which Slurm names a job's.
const GPU_VARIABLES: [&str; 11] = [
    "SLURM_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "SLURM_SHARDS_ON_NODE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_EXCLUSIVE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
];

/// The variables whose value may name a GPU.
const RESOURCE_VARIABLES: [&str; 3] = ["SLURM_GRES", "SLURM_STEP_GRES", "SLURM_TRES_PER_TASK"];

/// What srun knows before it has asked Slurm for its step.
#[derive(Clone, Copy)]
pub struct Srun<'a> {
    /// Its arguments, of which the first is its own name.
    pub words: &'a [String],
    /// Its variables.
    pub env: &'a Env,
    /// The plugin's arguments on its host.
    pub arguments: &'a Arguments,
    /// The user's SPEC.
    pub spec: Option<&'a Spec>,
}

impl Srun<'_> {
    /// Why no search is needed, as a clause, or `None` if one is. `strongest_mode` is called only
    /// if the answer depends on the site's TOML.
    pub fn why_not_search(&self, strongest_mode: impl FnOnce() -> Mode) -> Option<&'static str> {
        const OFF: &str = "srun did not read it, as the plugin is off on srun's host";
        const NO_GPU: &str = "srun did not read it, as it asked for no GPU; give it --gpus";
        if self.arguments.disable {
            return Some(OFF);
        }
        let components = Vec::from_iter(srun::components(self.words));
        // A later component of a heterogeneous step may have another SPEC.
        let [component] = &components[..] else {
            return None;
        };
        let gres = component.value("gres").or(self.variable("SLURM_GRES"));
        if gres.is_some_and(|gres| gres.eq_ignore_ascii_case("none")) {
            return Some(NO_GPU);
        }
        let typed_mode = self.spec.and_then(Spec::mode);
        let mode = match typed_mode {
            Some(mode) if !self.arguments.enforce => mode,
            _ => strongest_mode(),
        };
        match mode {
            Mode::Off => Some(OFF),
            Mode::Near | Mode::Strict => None,
            Mode::Report | Mode::Auto => (!self.may_have_gpus(component)).then_some(NO_GPU),
        }
    }

    /// The strongest mode that the step can have at this site.
    pub fn strongest_mode(&self, site: &Site) -> Mode {
        // Every field is named, so that a new table that can set a mode cannot be forgotten here.
        let Site {
            partitions,
            qos,
            accounts,
            users,
            format: _,
            nic: _,
            devices: _,
            slurm: _,
            prolog: _,
        } = site;
        let job = Job::from_env(self.env);
        let typed = self
            .spec
            .map(|it| it.clone().with_mode_of(self.env.get(JOB_SPEC)));
        let mode = |words| Settings::with_tables(self.arguments, words, &job, typed.as_ref()).mode;
        let in_own_job = self.variable("SLURM_JOB_ID").is_some()
            && srun::long_option(self.words, "jobid").is_none();
        let by_partition = match &job.partition {
            Some(name) if in_own_job => mode(partitions.get(name).and_then(NamedSpec::spec)),
            // Slurm has yet to choose the partition.
            _ => partitions
                .values()
                .map(|it| mode(it.spec()))
                .fold(mode(None), Mode::max),
        };
        // Only the node can tell which of these tables' entries apply, so all of them count here.
        let others = [qos, accounts, users]
            .into_iter()
            .flat_map(|table| table.values());
        let with_modes = others
            .filter_map(NamedSpec::spec)
            .filter(|it| it.mode().is_some());
        with_modes.map(Some).map(mode).fold(by_partition, Mode::max)
    }

    fn may_have_gpus(&self, component: &Component) -> bool {
        let names_gpu = |text: &str| {
            let text = text.to_ascii_lowercase();
            ["gpu", "shard", "mps"].iter().any(|it| text.contains(it))
        };
        let is_in_a_job = self.variable("SLURM_JOB_ID").is_some();
        let by_option = component
            .options
            .iter()
            .any(|&(name, value, _)| match name {
                _ if name.starts_with("gpu-a") => false,
                // An exclusive job has all its nodes' GPUs.
                _ if name.starts_with("exclus") => !is_in_a_job,
                "jobid" | "het-group" => true,
                _ => names_gpu(name) || (!is_in_a_job && value.is_some_and(names_gpu)),
            });
        let by_variable = GPU_VARIABLES
            .iter()
            .any(|name| self.variable(name).is_some())
            || RESOURCE_VARIABLES
                .iter()
                .filter_map(|name| self.variable(name))
                .any(names_gpu);
        // Slurm names a job's GPUs only on its nodes, and only that node's.
        let is_elsewhere =
            self.variable("SLURMD_NODENAME").is_none() || self.variable("SLURM_HET_SIZE").is_some();
        by_option || by_variable || (is_in_a_job && is_elsewhere)
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }
}

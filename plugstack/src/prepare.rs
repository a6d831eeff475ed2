//! In slurmstepd, as root, before the fork: everything that is read once for a step.

use gpu_affinity_core::config::{Arguments, Mode, Policy, Site, Spec};
use gpu_affinity_core::env::{self, Changes};
use gpu_affinity_core::limits;
use gpu_affinity_core::node::{Directory, Node};
use gpu_affinity_core::step::{BINDING_HINT, Kind, Step, counts_cards};
use slurm_spank::SpankHandle;

use crate::page::Page;
use crate::{guarded, slurm};

/// A step on its way to its tasks.
pub struct Launch {
    pub step: Step,
    /// `None` if the plugin is to do nothing at all.
    pub page: Option<Page>,
    /// The tasks' processes, as they are forked.
    pub pids: Vec<i32>,
    /// The user's SPEC. With one, warnings reach their stderr.
    pub spec: Option<Spec>,
    pub policy: Policy,
    pub site: Site,
    pub work: Work,
    pub warnings: Vec<String>,
}

/// What is to be done for the step's tasks.
pub enum Work {
    /// It has no GPU, or the plugin is disabled.
    Nothing,
    /// Its mode is `off`.
    Off,
    Place(Node),
    /// It cannot be placed, for this reason.
    Broken(String),
}

impl Launch {
    pub fn prepare(spank: &SpankHandle) -> Option<Self> {
        let step = slurm::step(spank)
            .inspect_err(|error| slurm::log_error(&error.to_string()))
            .ok()?;
        if step.kind == Kind::Extern {
            return None;
        }
        let spec = slurm::option(spank, &step.env).map(|text| text.parse::<Spec>());
        let mut launch = Self {
            step,
            page: None,
            pids: Vec::new(),
            spec: spec.clone().map(Result::unwrap_or_default),
            policy: Policy::default(),
            site: Site::default(),
            work: Work::Nothing,
            warnings: Vec::new(),
        };
        let arguments = match slurm::arguments(spank) {
            Ok(arguments) if arguments.disable => return None,
            Ok(arguments) => arguments,
            Err(error) => {
                launch.warnings.push(format!("disabled by a bad {error}"));
                return Some(launch);
            }
        };
        // Every step gets a page, since even one without GPUs may have to move aside for a trade.
        let page = launch
            .forget_outer_step(spank)
            .and_then(|()| match launch.step.tasks {
                tasks @ 1..=limits::TASKS => {
                    Page::new(tasks).map_err(|error| format!("cannot map a shared page: {error}"))
                }
                tasks => Err(format!(
                    "{tasks} tasks on one node are over the limit of {}",
                    limits::TASKS
                )),
            });
        if launch.step.has_gpus() {
            if let Some(Err(error)) = spec {
                // Clients check the SPEC, so this one was forged or sent through the REST API.
                launch
                    .warnings
                    .push(format!("--gpu-affinity is ignored: {error}"));
            }
            let read = page
                .as_ref()
                .map_err(String::clone)
                .and_then(|_| guarded(|| launch.read_node(spank, &arguments))?);
            launch.work = read.unwrap_or_else(Work::Broken);
        }
        launch.page = page.ok();
        Some(launch)
    }

    /// Whether the user typed `strict`, so that the plugin's own trouble fails the step.
    pub fn insists(&self) -> bool {
        self.spec.as_ref().and_then(Spec::mode) == Some(Mode::Strict)
    }

    fn forget_outer_step(&mut self, spank: &SpankHandle) -> Result<(), String> {
        self.change_env(spank, &env::stale(&self.step.env))?;
        // The step's own copy keeps the hint, which is for this step alone.
        slurm::change_env(
            spank,
            &env::unset(
                self.step
                    .env
                    .contains_key(BINDING_HINT)
                    .then_some(BINDING_HINT),
            ),
        )
    }

    fn change_env(&mut self, spank: &SpankHandle, changes: &Changes) -> Result<(), String> {
        env::apply(&mut self.step.env, changes);
        slurm::change_env(spank, changes)
    }

    fn read_node(&mut self, spank: &SpankHandle, arguments: &Arguments) -> Result<Work, String> {
        self.policy = arguments.resolve(None, self.spec.as_ref()).policy;
        self.site = Site::load(arguments.config.as_deref()).map_err(|error| error.to_string())?;
        let partition = self
            .step
            .env
            .get("SLURM_JOB_PARTITION")
            .and_then(|name| self.site.partitions.get(name));
        let resolved = arguments.resolve(partition, self.spec.as_ref());
        self.policy = self
            .step
            .sparing_own_masks(resolved.policy, self.spec.is_some());
        if let Some(asked) = resolved.raised_from {
            self.warnings.push(format!(
                "this site enforces {}, in place of {asked}",
                self.policy.mode
            ));
        }
        if self.policy.mode == Mode::Off {
            return Ok(Work::Off);
        }
        // Slurm sets this for a task but never clears it, so it may be an outer step's.
        self.change_env(spank, &env::unset(["SLURMD_TRES_BIND"]))?;
        let mut node = Node::discover(&Directory::live()).map_err(|error| format!("/{error}"))?;
        self.site.correct(&mut node)?;
        if counts_cards(&self.step.env) {
            node.merge_intel_tiles();
        }
        Ok(Work::Place(node))
    }
}

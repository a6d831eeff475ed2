//! Before the fork: everything that is read once for a step.

use std::time::Instant;

use gpu_affinity_core::config::{Arguments, Mode, Settings, Site, Spec};
use gpu_affinity_core::place::record;
use gpu_affinity_core::slurm::{JOB_SPEC, STEP_SPEC, StepType, finding, srun};
use gpu_affinity_core::sys::{Changes, env, limits};
use slurm_spank::SpankHandle;

use super::{NodeFiles, Root, cores, job, machine, watcher};
use crate::launch::{Launch, LaunchAction, LaunchError};
use crate::{guarded, page, slurm};

/// Reads the step, its settings and the machine. `None` if nothing more is to be done for the step.
pub fn prepare(spank: &SpankHandle, files: Option<NodeFiles>) -> Option<(Root, page::Reader)> {
    let mut step = slurm::step(spank)
        .inspect_err(|error| slurm::log_error(&error.to_string()))
        .ok()?;
    if step.kind == StepType::Extern {
        return None;
    }
    let lock = match step.kind {
        StepType::Srun(_) => Some(cores::JobLock::announce(&step)),
        _ => None,
    };
    let mut warnings = Vec::new();
    let arguments = slurm::arguments(spank).unwrap_or_else(|error| {
        warnings.push(format!("disabled by a bad {error}"));
        Arguments {
            disable: true,
            ..Arguments::default()
        }
    });
    let may_place = files.is_some();
    let spec = slurm::option(spank, &step.env).map(|text| {
        if arguments.disable {
            return Spec::default();
        }
        text.parse::<Spec>().unwrap_or_else(|error| {
            // Clients check the SPEC, so this one was forged or sent through the REST API.
            if may_place {
                warnings.push(format!("--gpu-affinity is ignored: {error}"));
            }
            Spec::default()
        })
    });
    let spec = spec.map(|spec| spec.with_mode_of(step.env.get(JOB_SPEC)));
    let mut settings =
        Settings::with_tables(&arguments, None, &step.job_by_variables(), spec.as_ref());
    if arguments.disable {
        settings.mode = Mode::Off;
        settings.verbose = false;
    }
    let finding = finding::sruns_finding(&mut step.env, slurm::command(spank).len());
    if !may_place && finding::may_bind_unseen(&finding, &step.env) {
        // The step may bind itself, so it moves only when it must.
        settings.trade = false;
    }
    let mut launch = Launch {
        finding,
        step,
        uid: spank.job_uid().ok(),
        started: Instant::now(),
        settings,
        site: Site::default(),
        action: LaunchAction::Nothing,
        warnings,
        watcher: Default::default(),
        counts: None,
    };

    // Every step gets a page, since even one that is not placed may have to move aside for another.
    let ((writer, reader), page_error) = match map_page(launch.step.tasks) {
        Ok(page) => (page, None),
        Err(error) => (Default::default(), Some(error)),
    };
    let cleared = launch.forget_outer_step(spank, &arguments);
    let mut logger = None;
    if let Some(files) = files {
        launch.watcher = files.watcher;
        logger = files.logger;
        let read = || {
            if let Some(error) = page_error {
                return Err(error);
            }
            cleared?;
            launch.site = files.site?;
            launch.read_site_and_machine(spank, &arguments, spec.as_ref())
        };
        let work = guarded(read).unwrap_or_else(|panic| Err(LaunchError::Panic(panic)));
        launch.action = launch.settle_unlisted_gpus(work.unwrap_or_else(LaunchAction::Broken));
    }
    if matches!(launch.action, LaunchAction::Nothing) && !arguments.disable {
        launch.warn_if_no_gpu(spank);
    }
    // Only srun's steps have cores of their own to be kept apart.
    if !may_place && lock.is_none() && launch.warnings.is_empty() {
        return None;
    }
    let root = Root {
        launch,
        arguments,
        spec,
        page: writer,
        pids: Vec::new(),
        ended: 0,
        lock,
        logger,
    };
    Some((root, reader))
}

fn map_page(tasks: usize) -> Result<(page::Writer, page::Reader), LaunchError> {
    match tasks {
        1..=limits::TASKS => page::map(tasks).map_err(LaunchError::Page),
        _ => Err(LaunchError::TooManyTasks(tasks)),
    }
}

impl Launch {
    /// Unsets the variables that srun or an outer step left for the plugin, so that the tasks do not
    /// inherit them.
    fn forget_outer_step(
        &mut self,
        spank: &SpankHandle,
        arguments: &Arguments,
    ) -> Result<(), LaunchError> {
        // The step's own copy of the variables keeps srun's hints, which are for this step alone.
        let outer_jobs_mark = if self.step.kind == StepType::Batch {
            Some(finding::JOB_BINDS)
        } else {
            None
        };
        let ours = srun::HINTS
            .into_iter()
            .chain([STEP_SPEC])
            .chain(outer_jobs_mark);
        let present = ours.filter(|name| spank.getenv_os(name).is_ok_and(|it| it.is_some()));
        slurm::change_env(spank, &env::unset(present))?;
        if arguments.disable {
            return Ok(());
        }
        self.change_env(spank, &record::stale(&self.step.env))
    }

    fn change_env(&mut self, spank: &SpankHandle, changes: &Changes) -> Result<(), LaunchError> {
        env::apply(&mut self.step.env, changes);
        Ok(slurm::change_env(spank, changes)?)
    }

    fn read_site_and_machine(
        &mut self,
        spank: &SpankHandle,
        arguments: &Arguments,
        spec: Option<&Spec>,
    ) -> Result<LaunchAction, LaunchError> {
        // Slurm shows a step's programs only the job's SPEC, and `exec` must follow the step's.
        let typed = slurm::option(spank, &self.step.env);
        if let Some(spec) = spec
            && typed.as_ref() != self.step.env.get(JOB_SPEC)
        {
            self.change_env(
                spank,
                &Changes::from([(STEP_SPEC.into(), Some(spec.to_string()))]),
            )?;
        }
        let job = job::identify(&self.step, self.uid, &self.site, &mut self.warnings);
        self.settings = Settings::for_job(arguments, &self.site, &job, spec);
        if let Some(typed) = self.settings.raised_from() {
            self.warnings.push(format!(
                "this site enforces {}, in place of {typed}",
                self.settings.mode
            ));
        }
        if self.settings.mode == Mode::Off {
            return Ok(LaunchAction::Off);
        }
        // Slurm sets this for a task but never clears it, so it may be an outer step's.
        self.change_env(spank, &env::unset(["SLURMD_TRES_BIND"]))?;
        let (node, network) = machine::read(&self.site, &self.step.env, &mut self.warnings)?;
        self.counts = if self.settings.watches_workers() {
            Some(watcher::counts_file().map_err(LaunchError::Page)?)
        } else {
            None
        };
        Ok(LaunchAction::Place(node, network))
    }
}

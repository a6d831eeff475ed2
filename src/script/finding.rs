//! The signs that a search found, and the kind of step that follows from them under a mode.
//!
//! A sign is something in a step's command, scripts or variables that bears on its choice of CPUs or GPUs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{Settings, Visible};
use crate::plan::CommandKind;
use crate::sys::printable;

/// What a sign says of a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum SignKind {
    /// It takes its CPUs or its GPU from this product's variables or from `gpu-affinity exec`.
    Ours,
    /// It uses `gpu-affinity exec`, which follows a GPU mask. Such a step has [`Self::Ours`] too.
    Exec,
    /// It sets its own CPUs.
    Binder,
    /// It runs GROMACS's mdrun, which pins itself only if nobody else has.
    Mdrun,
    /// It picks its own GPUs.
    GpuMask,
    /// Some of what it runs could not be read.
    Unread,
}

/// One sign. Its text may be the user's, and is never for the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sign {
    /// What it says of the step.
    pub kind: SignKind,
    /// What was seen, as a clause.
    pub what: String,
    /// The script and the line, unless it is on the command line or among the variables.
    pub place: Option<(String, usize)>,
}

impl fmt::Display for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.what))?;
        match &self.place {
            Some((file, line)) => write!(f, " ({}, line {line})", printable(file)),
            None => Ok(()),
        }
    }
}

/// The first sign of each kind. With none, the step is plain.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandSigns(Vec<Sign>);

/// What only the node knows of a step.
#[derive(Debug, Clone, Copy, Default)]
pub struct GpuAssignment {
    /// Whether it has more tasks than GPUs, and each task has several to choose from.
    pub tasks_share_gpus: bool,
    /// Whether the user exported a GPU mask that Slurm has not overwritten.
    pub has_users_mask: bool,
}

impl GpuAssignment {
    /// For this many tasks that all see this many GPUs.
    pub fn of(tasks: usize, gpus: usize) -> Self {
        Self {
            tasks_share_gpus: (2..tasks).contains(&gpus),
            has_users_mask: false,
        }
    }
}

/// The kind of a step under one mode, and why.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KindDecision {
    /// What may be done at its launch.
    pub handling: CommandKind,
    /// The sign that decided, if any did.
    pub sign: Option<Sign>,
}

/// A sign's text travels in a variable, so it is cut to this many characters.
const MOST_CHARACTERS: usize = 200;

/// The end of a text that is too long for a sign, or else the whole text.
fn end_of(text: &str) -> String {
    match text.char_indices().nth_back(MOST_CHARACTERS) {
        Some((cut, _)) => format!("...{}", &text[cut..]),
        None => text.into(),
    }
}

impl CommandSigns {
    /// For a step of which nothing could be read, for this reason.
    pub fn unread(why: &str) -> Self {
        let mut finding = Self::default();
        finding.add(SignKind::Unread, why, None);
        finding
    }

    /// Notes a sign, unless one of its kind is known.
    pub fn add(&mut self, kind: SignKind, what: &str, place: Option<(&str, usize)>) {
        if self.get(kind).is_none() {
            self.0.push(Sign {
                kind,
                what: end_of(what),
                place: place.map(|(file, line)| (end_of(file), line)),
            });
        }
    }

    /// Adds the other's signs.
    pub fn merge(&mut self, other: &Self) {
        for Sign { kind, what, place } in &other.0 {
            let place = place.as_ref().map(|(file, line)| (file.as_str(), *line));
            self.add(*kind, what, place);
        }
    }

    /// The sign of this kind.
    pub fn get(&self, kind: SignKind) -> Option<&Sign> {
        self.0.iter().find(|sign| sign.kind == kind)
    }

    /// Whether the step sets its own CPUs. That does not depend on its tasks or its GPUs.
    pub fn binds_itself(&self, settings: &Settings) -> bool {
        self.judge(settings, GpuAssignment::default()).handling == CommandKind::BindsItself
    }

    /// The kind of the step under these settings.
    pub fn judge(&self, settings: &Settings, step: GpuAssignment) -> KindDecision {
        let is_hard = settings.mode.is_hard();
        let seen = |kind| self.get(kind).cloned();
        let circumstance = |holds: bool, what: &str| {
            if !holds || is_hard {
                return None;
            }
            Some(Sign {
                kind: SignKind::GpuMask,
                what: what.into(),
                place: None,
            })
        };
        // mdrun leaves alone the CPUs that it is given.
        let mdrun_pins = !is_hard && self.get(SignKind::Ours).is_none();
        let mdrun = || {
            if mdrun_pins {
                seen(SignKind::Mdrun)
            } else {
                None
            }
        };
        let may_choose = step.tasks_share_gpus && settings.visible != Visible::Own;
        let sign = seen(SignKind::Binder)
            .or_else(mdrun)
            .or_else(|| seen(SignKind::Exec))
            .or_else(|| seen(SignKind::GpuMask))
            .or_else(|| seen(SignKind::Ours))
            .or_else(|| seen(SignKind::Unread))
            .or_else(|| circumstance(step.has_users_mask, "a GPU mask of yours overrides Slurm's"))
            .or_else(|| circumstance(may_choose, "it has more tasks than GPUs"));
        let handling = match sign.as_ref().map(|sign| sign.kind) {
            None | Some(SignKind::Ours | SignKind::Exec) => CommandKind::Plain,
            Some(SignKind::Binder | SignKind::Mdrun) => CommandKind::BindsItself,
            Some(SignKind::GpuMask) if is_hard => CommandKind::CpusOnly,
            Some(SignKind::Unread) if is_hard => CommandKind::Plain,
            Some(_) if self.get(SignKind::Unread).is_some() => CommandKind::Unread,
            Some(_) => CommandKind::GpuUncertain,
        };
        KindDecision { handling, sign }
    }
}

impl KindDecision {
    /// The kind's word in JSON.
    pub fn word(&self) -> &'static str {
        match self.sign.as_ref().map(|sign| sign.kind) {
            None | Some(SignKind::Ours | SignKind::Exec) => "plain",
            Some(SignKind::Binder | SignKind::Mdrun) => "binds-itself",
            Some(SignKind::GpuMask | SignKind::Unread) => "gpu-uncertain",
        }
    }

    /// The kind, its reason and what follows from it, in one line.
    pub fn explain(&self, settings: &Settings) -> String {
        let Some(sign) = &self.sign else {
            return "the command is plain: nothing in it sets CPUs or picks a GPU".into();
        };
        let later = if settings.workers {
            "; the watcher places each process once it holds a GPU"
        } else {
            ""
        };
        match self.handling {
            CommandKind::Plain if matches!(sign.kind, SignKind::Ours | SignKind::Exec) => {
                format!("the command is plain: {sign}")
            }
            CommandKind::Plain => format!(
                "each task's GPU is uncertain: {sign}; {} places it by its rank",
                settings.mode
            ),
            CommandKind::CpusOnly => format!(
                "each task's GPU is uncertain: {sign}; it gets no memory policy and no port{later}"
            ),
            CommandKind::GpuUncertain | CommandKind::Unread => format!(
                "each task's GPU is uncertain: {sign}; it starts as Slurm laid it out{later}"
            ),
            CommandKind::BindsItself => {
                format!("the command binds itself: {sign}; it starts as under Slurm alone")
            }
        }
    }
}

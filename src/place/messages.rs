//! What the user is told of a planned step.

use super::{PlacementContext, PlannedStep};
use crate::config::Mode;
use crate::place::report::{Advice, FarCause};
use crate::plan::{Note, NumaIndex};
use crate::sys::list;

impl PlannedStep<'_> {
    /// Whether the user is shown the whole plan: under `verbose`, or if they typed `report`.
    pub(super) fn shows_table(&self) -> bool {
        let settings = self.context.settings;
        settings.verbose || (settings.mode == Mode::Report && settings.typed_mode.is_some())
    }

    /// The text of each of the plan's notes that `is_due` accepts. A running step prints some, and a dry run all.
    pub fn notes(&self, is_due: impl Fn(&Note) -> bool) -> Vec<String> {
        let say = |note: &Note| {
            match note {
            Note::Launcher if self.context.settings.workers => {
                "this task is taken for a launcher and keeps its CPUs; its workers are placed as they start".into()
            }
            Note::Idle { idle, pool } => format!(
                "{} leaves {idle} of {pool} CPUs idle; --gpu-affinity=auto would use them",
                self.context.settings.mode
            ),
            other => other.to_string(),
        }
        };
        let due = self.plan.notes.iter().filter(|note| is_due(note));
        due.map(say).collect()
    }

    /// A message that names the ports which are down, and would be nearer to a task than the ports that it has.
    pub fn ports_down(&self) -> Option<String> {
        let with_ports = self.plan.tasks.iter().filter(|task| !task.nics.is_empty());
        let missed = self.ports.missed(
            self.context.node,
            with_ports.map(|task| &task.gpus[..]).collect(),
        );
        let names = Vec::from_iter(missed.iter().map(ToString::to_string)).join(", ");
        if names.is_empty() {
            return None;
        }
        Some(format!(
            "some tasks have a farther NIC, since a nearer port is down: {names}"
        ))
    }

    /// Whether a running step prints this note. `cause` is the cause in the line of [`Self::reason`], if that is printed.
    pub(super) fn is_due(&self, note: &Note, cause: Option<FarCause>) -> bool {
        let settings = self.context.settings;
        match (note, cause) {
            (Note::Launcher, _) if settings.workers => self.shows_table(),
            (Note::Unconfined, Some(FarCause::Unconfined))
            | (Note::UserBinding, Some(FarCause::UserBinding))
            | (Note::Overcommitted, Some(FarCause::Overcommitted)) => false,
            _ => note.is_due(settings),
        }
    }

    /// Why tasks stay far, and the remedy, in one line. Unknown locality has a message of its own.
    pub fn reason(&self, advice: Option<Advice>) -> Option<String> {
        let Advice { cause, remedy } = advice.filter(|it| it.cause != FarCause::Unknown)?;
        let all = self.plan.tasks.len();
        let local = self.plan.local_tasks();
        let who = match all - local {
            _ if self.is_launcher() => {
                "some of this launcher's GPUs have none of its CPUs next to them".to_owned()
            }
            1 if all == 1 => "the task is not next to its GPU".to_owned(),
            1 => format!("1 of {all} tasks is not next to its GPU"),
            far => format!("{far} of {all} tasks are not next to their GPU"),
        };
        Some(format!("{who}: {}; {remedy}", cause.reason()))
    }

    /// A launcher is never refused, so under `strict` this warning names the GPUs whose workers cannot be local.
    pub(super) fn launcher_warning(&self) -> Option<String> {
        let PlacementContext { node, settings, .. } = self.context;
        if settings.mode != Mode::Strict
            || !self.is_launcher()
            || !self.request.handling.places_tasks()
        {
            return None;
        }
        let machine = NumaIndex::new(node);
        let task = self.plan.tasks.first()?;
        let stranded = task.gpus.iter().filter(|&&gpu| {
            let near = machine.local_cpus(&[gpu], settings.within);
            !near.is_empty() && !near.intersects(&task.cpus)
        });
        let names = list(stranded.map(|&gpu| node.gpu(gpu)));
        if names.is_empty() {
            return None;
        }
        Some(format!(
            "none of this launcher's CPUs ({}) is next to GPU {names}, so a worker there cannot be local",
            task.cpus
        ))
    }
}

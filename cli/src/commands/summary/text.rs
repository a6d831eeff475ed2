//! The totals, for a person.
//!
//! Where the logs have workers, every figure is of workers. A task may be a shell that holds no GPU,
//! so tasks are shown only if nothing better is known.

use gpu_affinity_core::place::report::{FarCause, REASONS, table};
use gpu_affinity_core::sys::{counted, printable};

use super::best_change::{Change, best_change};
use super::filter::Filter;
use super::gpu_time::hours;
use super::sums::{REPORT, Sums};
use super::table::{Table, UNRECORDED, Words};
use super::totals::Totals;

/// The most rows that a table shows. The JSON has them all.
const ROWS: usize = 15;

pub fn report(totals: &Totals) -> String {
    let paragraphs = [
        headline(totals) + &watchers(totals),
        gpu_hours(totals),
        by_name("MODE", &totals.modes, totals),
        by_name("USER", &totals.users, totals),
        by_name("PARTITION", &totals.partitions, totals),
        by_name("NODE", &totals.nodes, totals),
        causes(totals),
        reasons("were refused", &totals.refusal_reasons)
            + &reasons("had an error", &totals.error_reasons),
        uncounted(totals) + &lines(totals),
        best_change(totals).map(advice).unwrap_or_default(),
    ];
    let written: Vec<String> = paragraphs.into_iter().filter(|it| !it.is_empty()).collect();
    written.join("\n")
}

fn headline(totals: &Totals) -> String {
    if totals.has_workers() {
        workers(totals) + &forecast(totals)
    } else if totals.all.tasks > 0 {
        tasks(totals)
    } else if totals.used_lines > 0 {
        String::new()
    } else if totals.filter == Filter::default() {
        "No GPU step is in these logs. The plugin writes to the slurmd log of each compute node,\n\
        and only if SlurmdDebug (for the journal, SlurmdSyslogDebug) is info or higher.\n"
            .into()
    } else {
        "No GPU step in these logs matches. A step is logged only on the nodes where it ran.\n"
            .into()
    }
}

/// The share is rounded down, so that 100% means all.
fn share_row(label: &str, part: u64, all: u64) -> [String; 3] {
    [
        label.to_owned(),
        part.to_string(),
        format!("({}%)", part * 100 / all),
    ]
}

fn tasks(totals: &Totals) -> String {
    let all = &totals.all;
    let row = |label, tasks| share_row(label, tasks, all.tasks);
    let mut rows = vec![
        row("Local under Slurm alone:", all.local_before),
        row("Local as they ran:", all.tasks - all.ran_far),
    ];
    if totals.modes.get(REPORT).is_some_and(|it| it.tasks > 0) {
        rows.push(row("Local with auto in place of report:", all.local_after));
    }
    let tasks = counted(all.tasks, "task");
    let steps = counted(all.steps, "GPU step");
    format!("{tasks} in {steps}\n{}", table("", rows))
}

fn workers(totals: &Totals) -> String {
    let all = totals.all.workers;
    let short = format!(
        "Short of CPUs, in {}:",
        counted(totals.all.short_steps, "step")
    );
    let rows = [
        share_row("Local for most of their time:", all.local, all.count),
        share_row("Moved by the watcher:", all.moved, all.count),
        share_row(&short, all.short_of_cpus, all.count),
    ];
    format!(
        "{} held a GPU\n{}",
        counted(all.count, "worker"),
        table("", rows)
    )
}

fn forecast(totals: &Totals) -> String {
    let mut text = String::new();
    let mut unknown = totals.modes.get(REPORT).map_or(0, |it| it.workers.count);
    if let Some(forecast) = totals.forecast {
        unknown = unknown.saturating_sub(forecast.workers);
        text += &format!(
            "Of {} under report, auto would have {} next to their GPU, in place of {}.\n",
            counted(forecast.workers, "worker"),
            forecast.local_auto,
            forecast.local
        );
    }
    if unknown > 0 {
        let workers = counted(unknown, "worker");
        text += &format!("For {workers} under report, the lines do not say what auto would do.\n");
    }
    text
}

fn watchers(totals: &Totals) -> String {
    let states = totals.watchers.ranked(|it| it.steps).into_iter();
    let line = |(state, sums): (&str, &Sums)| {
        format!(
            "The watcher was {} in {}, whose workers may be missing here.\n",
            printable(state),
            counted(sums.steps, "step")
        )
    };
    states
        .filter(|it| it.0 != "ok")
        .take(ROWS)
        .map(line)
        .collect()
}

fn in_hours(milliseconds: u64) -> String {
    format!("{:.2}", hours(milliseconds))
}

fn gpu_hours(totals: &Totals) -> String {
    let mut text = String::new();
    if let Some(time) = totals.all.time {
        let unwatched = time
            .total
            .saturating_sub(time.local)
            .saturating_sub(time.far);
        let rows = [
            ("With workers far from their GPU:", time.far),
            ("With workers short of CPUs:", time.short_of_cpus),
            ("With no worker seen:", unwatched),
        ];
        let rows = rows.map(|(label, part)| [label.to_owned(), in_hours(part)]);
        text += &format!("{} GPU-hours\n{}", in_hours(time.total), table("", rows));
    }
    if totals.untimed_steps > 0 {
        let steps = counted(totals.untimed_steps, "step");
        text += &format!("The GPU-hours of {steps} with workers are unknown.\n");
    }
    text
}

fn by_name<const MOST: usize>(heading: &str, names: &Table<MOST>, totals: &Totals) -> String {
    let has_workers = totals.has_workers();
    let has_hours = totals.all.time.is_some();
    let mut ranked = names.ranked(|sums| {
        if has_workers {
            (
                sums.far_time(),
                sums.far_workers(),
                sums.time.map(|it| it.total),
            )
        } else {
            (0, sums.ran_far, None)
        }
    });
    if has_workers {
        ranked.retain(|(_, sums)| sums.workers.count > 0 || sums.time.is_some());
    }
    if ranked.iter().all(|(name, _)| *name == UNRECORDED) {
        return String::new();
    }
    let row = |&(name, sums): &(&str, &Sums)| {
        let (counts, cause) = if has_workers {
            let counts = vec![
                sums.workers.count,
                sums.far_workers(),
                sums.workers.short_of_cpus,
            ];
            (counts, sums.main_cause_of_workers())
        } else {
            let counts = vec![
                sums.steps,
                sums.tasks,
                sums.local_before,
                sums.local_after,
                sums.ran_far,
            ];
            (counts, sums.main_cause())
        };
        let mut cells = vec![name.to_owned()];
        cells.extend(counts.iter().map(u64::to_string));
        if has_hours {
            let times = sums
                .time
                .map(|it| [it.total, it.far, it.short_of_cpus].map(in_hours));
            cells.extend(times.unwrap_or_default());
        }
        cells.push(cause.map_or("", FarCause::word).into());
        cells
    };
    let counts = if has_workers {
        "WORKERS FAR SHORT"
    } else {
        "STEPS TASKS LOCAL-BEFORE LOCAL-AFTER RAN-FAR"
    };
    let times = if has_hours {
        " GPU-HOURS HOURS-FAR HOURS-SHORT"
    } else {
        ""
    };
    let headings = format!("{heading} {counts}{times} MAIN-CAUSE");
    let mut text = table(&headings, ranked.iter().take(ROWS).map(row));
    if ranked.len() > ROWS {
        text += &format!("and {} more, which --json lists\n", ranked.len() - ROWS);
    }
    text
}

fn causes(totals: &Totals) -> String {
    let (noun, far): (_, fn(&Sums) -> u64) = if totals.has_workers() {
        ("worker", Sums::far_workers)
    } else {
        ("task", Sums::stay_far)
    };
    let mut ranked = totals.causes.ranked(|sums| (sums.far_time(), far(sums)));
    ranked.retain(|(_, sums)| far(sums) > 0);
    if ranked.is_empty() {
        return String::new();
    }
    let mut text = format!("Why {noun}s stay far:\n");
    for (word, sums) in ranked.into_iter().take(ROWS) {
        text += &format!("{}: {}", printable(word), counted(far(sums), noun));
        if !totals.has_workers() {
            text += &format!(" in {}", counted(sums.steps, "step"));
        } else if let Some(time) = sums.time {
            text += &format!(", for {} GPU-hours", in_hours(time.far));
        }
        text += &match sums.main_cause() {
            Some(cause) => format!(
                "\n  Why: {}.\n  Remedy: {}.\n",
                cause.reason(),
                cause.remedy()
            ),
            None if word == UNRECORDED => {
                "\n  The plugin that wrote these lines logged no cause.\n".into()
            }
            None => "\n  This version of gpu-affinity does not know that cause.\n".into(),
        };
    }
    text
}

fn advice(Change { processes, change }: Change) -> String {
    let who = if processes == 1 {
        "process"
    } else {
        "processes"
    };
    format!(
        "The change that would gain most, for {processes} {who}: {}.\n",
        printable(&change)
    )
}

fn reasons(what: &str, reasons: &Words) -> String {
    let line = |(word, sums): (&str, &Sums)| {
        let (_, meaning) = REASONS.iter().find(|it| it.0 == word)?;
        Some(format!(
            "{word}: {}, since {meaning}.\n",
            counted(sums.steps, "step")
        ))
    };
    let lines = String::from_iter(reasons.ranked(|it| it.steps).into_iter().filter_map(line));
    if lines.is_empty() {
        lines
    } else {
        format!("Why steps {what}:\n{lines}")
    }
}

fn uncounted(totals: &Totals) -> String {
    let kinds = [
        (totals.launchers, "launcher", ""),
        (totals.binds_itself, "step", " bound by hand"),
        (totals.gpu_uncertain, "step", " with uncertain GPUs"),
        (totals.refused, "refused step", ""),
        (totals.errors, "step", " with an error"),
        (totals.off, "step", " under off"),
    ];
    let present = kinds.into_iter().filter(|kind| kind.0 > 0);
    let listed: Vec<String> = present
        .map(|(count, noun, rest)| counted(count, noun) + rest)
        .collect();
    if listed.is_empty() {
        return String::new();
    }
    format!("Counted apart: {}.\n", listed.join(", "))
}

fn lines(totals: &Totals) -> String {
    format!(
        "Read {}: {} of GPU steps, {} other, {} cut or garbled.\n",
        counted(totals.lines, "line"),
        totals.used_lines,
        totals.other_lines(),
        totals.damaged_lines
    )
}

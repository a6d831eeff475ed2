//! The totals as JSON. A table is written a row at a time, since a whole one is large.

use std::io::{self, Write};

use gpu_affinity_core::place::report::FarCause;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};

use super::best_change::best_change;
use super::gpu_time::{GpuTime, hours};
use super::sums::Sums;
use super::table::{Table, Words};
use super::totals::Totals;

pub fn write(totals: &Totals, output: &mut dyn Write) -> io::Result<()> {
    let mut serializer = serde_json::Serializer::new(&mut *output);
    let mut map = serializer.serialize_map(None)?;
    map.serialize_entry("format", &1)?;
    map.serialize_entry("total", &counts(&totals.all))?;
    map.serialize_entry("gpu_hours", &totals.all.time.map(gpu_hours))?;
    map.serialize_entry("users", &by_name(&totals.users))?;
    map.serialize_entry("partitions", &by_name(&totals.partitions))?;
    map.serialize_entry("nodes", &by_name(&totals.nodes))?;
    map.serialize_entry("workers", &totals.all.workers)?;
    map.serialize_entry("forecast", &totals.forecast)?;
    map.serialize_entry("steps_short_of_cpus", &totals.all.short_steps)?;
    map.serialize_entry("steps_without_hours", &totals.untimed_steps)?;
    map.serialize_entry("watchers", &steps(&totals.watchers))?;
    map.serialize_entry("refusal_reasons", &steps(&totals.refusal_reasons))?;
    map.serialize_entry("error_reasons", &steps(&totals.error_reasons))?;
    map.serialize_entry("best_change", &best_change(totals))?;
    map.serialize_entry("causes", &causes(&totals.causes))?;
    map.serialize_entry("launchers", &totals.launchers)?;
    map.serialize_entry("binds_itself", &totals.binds_itself)?;
    map.serialize_entry("gpu_uncertain", &totals.gpu_uncertain)?;
    map.serialize_entry("modes", &by_name(&totals.modes))?;
    map.serialize_entry("refused", &totals.refused)?;
    map.serialize_entry("errors", &totals.errors)?;
    map.serialize_entry("off", &totals.off)?;
    let lines = json!({"used": totals.used_lines, "other": totals.other_lines(), "damaged": totals.damaged_lines});
    map.serialize_entry("lines", &lines)?;
    map.serialize_entry("damaged_files", &totals.damaged_files)?;
    map.end()?;
    output.write_all(b"\n")
}

/// A table as a JSON object, keyed by name. Each row's value is built only when it is written.
struct TableObject<'a> {
    rows: Vec<(&'a str, &'a Sums)>,
    value: fn(&Sums) -> Value,
}

impl Serialize for TableObject<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(
            self.rows
                .iter()
                .map(|&(name, sums)| (name, (self.value)(sums))),
        )
    }
}

fn counts(sums: &Sums) -> Value {
    json!({"steps": sums.steps, "tasks": sums.tasks,
        "local_before": sums.local_before, "local_after": sums.local_after})
}

fn gpu_hours(time: GpuTime) -> Value {
    json!({"total": hours(time.total), "local": hours(time.local), "far": hours(time.far),
        "short_of_cpus": hours(time.short_of_cpus)})
}

fn by_name<const MOST: usize>(table: &Table<MOST>) -> TableObject<'_> {
    let value = |sums: &Sums| {
        let mut row = counts(sums);
        row["ran_far"] = sums.ran_far.into();
        row["main_cause"] = sums.main_cause().map(FarCause::word).into();
        if sums.workers.count > 0 {
            row["workers"] = json!(sums.workers);
        }
        if let Some(time) = sums.time {
            row["gpu_hours"] = gpu_hours(time);
        }
        row
    };
    let rows = table.ranked(|sums| (sums.far_time(), sums.far_workers().max(sums.ran_far)));
    TableObject { rows, value }
}

fn causes(table: &Words) -> TableObject<'_> {
    let value = |sums: &Sums| {
        let known = sums.main_cause();
        json!({"steps": sums.steps, "tasks": sums.stay_far(), "workers": sums.far_workers(),
            "far_gpu_hours": sums.time.map(|time| hours(time.far)),
            "reason": known.map(FarCause::reason), "remedy": known.map(FarCause::remedy)})
    };
    let rows = table.ranked(|sums| (sums.far_time(), sums.far_workers().max(sums.stay_far())));
    TableObject { rows, value }
}

fn steps(table: &Words) -> TableObject<'_> {
    TableObject {
        rows: table.ranked(|sums| sums.steps),
        value: |sums| sums.steps.into(),
    }
}

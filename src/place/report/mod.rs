//! Text for people and logs, and the rows of the JSON.
#![forbid(unsafe_code)]

mod accounts;
mod advice;
mod cause;
mod ending;
mod log;
mod recap;
mod remedy;
mod table;
mod tasks;
mod usage;

pub use accounts::{StepAccounts, WorkerSample};
pub use advice::{Advice, FarProcess, MaskSource, Rivals, Stage, StepView};
pub use cause::FarCause;
pub use ending::{COUNTS_BYTES, StepEnd, WatcherProcess, WatcherState, WorkerCounts};
pub use log::{REASONS, StepLog, StepResult};
pub use remedy::{Change, Remedy, ShortRemedy};
pub use table::{short_list, table};
pub use tasks::{AloneRow, MemoryRow, TaskRow, task_table};
pub use usage::StepRun;

/// Puts the product's name before each line, and a newline after it.
pub fn with_prefix(message: &str) -> String {
    message
        .lines()
        .map(|line| format!("gpu-affinity: {}\n", crate::sys::printable(line)))
        .collect()
}

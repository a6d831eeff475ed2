//! Text for people and logs, and the rows of the JSON.
#![forbid(unsafe_code)]

mod log;
mod table;
mod tasks;

pub use log::{LogLine, Verdict};
pub use table::table;
pub use tasks::{MemoryRow, TaskRow, task_table};

/// Puts the product's name before each line, and a newline after it.
pub fn signed(message: &str) -> String {
    message
        .lines()
        .map(|line| format!("gpu-affinity: {line}\n"))
        .collect()
}

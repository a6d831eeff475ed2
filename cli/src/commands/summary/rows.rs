//! Where a line of the log counts.

use gpu_affinity_core::place::report::FarCause;

/// The row of each table that a line adds to.
#[derive(Debug, Clone, Copy)]
pub struct Rows {
    pub mode: u32,
    pub user: u32,
    pub partition: u32,
    pub node: u32,
    /// The row in the table of causes. Only a line with a far task or worker has one.
    pub cause: Option<u32>,
    /// The line's cause, if this version knows it.
    pub known_cause: Option<FarCause>,
}

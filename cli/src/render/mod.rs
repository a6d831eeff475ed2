//! Output that several commands share.

pub mod svg;
pub mod tasks;

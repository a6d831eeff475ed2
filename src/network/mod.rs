//! A node's network: which of its ports serve jobs, and the variables that name a task's.
#![forbid(unsafe_code)]

mod advice;
mod fabric;
mod facts;
mod functions;
mod left_out;
mod ports;
mod ucx;
mod variables;
mod verdict;

pub use advice::pattern_notes;
pub use facts::Network;
pub use functions::add_allowed_functions;
pub use left_out::{LeftOut, Reason};
pub use ports::Pairing;
pub use ucx::UcxSetup;
pub use variables::{PortInputs, variables};
pub use verdict::PortVerdicts;

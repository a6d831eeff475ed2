//! Gathers what [`health::judge`](gpu_affinity_core::health::judge) needs, and acts on its verdict.
//!
//! `gpu-affinity-prolog` is [`main`]. The command line shares the gathering.
#![forbid(unsafe_code)]

mod drain;
mod gather;
mod host;
mod logging;
pub mod nvlink;
mod supervisor;
mod worker;

pub use gather::{ask_nvml_if_needed, evidence, has_nvswitch};
pub use host::{Host, OpenHost};
pub use supervisor::main;

/// This program, even after an upgrade has replaced its file.
const SELF: &str = "/proc/self/exe";

/// Whether this process was started under a name, which is how a child learns its part.
fn started_as(name: &str) -> bool {
    std::env::args_os().next().is_some_and(|own| own == name)
}

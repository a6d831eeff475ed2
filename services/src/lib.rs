//! NVML and syslog, for the prolog, the watcher and the command.
//!
//! The plugin must use neither. NVML can hang for as long as its driver does, and the plugin logs through
//! Slurm. They are in a crate of their own, on which the plugin does not depend, so that the compiler
//! keeps them out of it.

pub mod logging;
pub mod nvml;

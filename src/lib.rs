//! Discovers a GPU node and plans where each task runs.
//!
//! Data flows one way. [`node`] reads the machine, `step` turns what Slurm says into a request,
//! `plan` decides, `env` turns the plan into variables, and `bind` or `report` applies or prints it.

pub mod config;
pub mod cpuset;
pub mod health;
pub mod limits;
pub mod node;
pub mod report;
pub mod slurm;
pub mod sys;

//! Discovers a GPU node and plans where each task runs.
//!
//! Data flows one way. [`node`] reads the machine, [`step`] turns what Slurm says into a request,
//! [`plan`] decides, [`env`](mod@env) turns the plan into variables, and [`bind`] or [`report`]
//! applies or prints it.

pub mod bind;
pub mod cgroup;
pub mod config;
pub mod cpuset;
pub mod env;
pub mod health;
pub mod limits;
pub mod node;
pub mod plan;
pub mod report;
pub mod slurm;
pub mod step;
pub mod sys;

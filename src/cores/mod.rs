//! Which of its job's cores a step gets.
//!
//! Slurm picks a step's cores without regard to NUMA nodes, and never learns that the step has
//! moved. So each job has, on each node, a one-to-one map from the CPUs that Slurm believes a step
//! has to those that it really has. The map is the sum of the live steps' [`CoreRecord`]s, and
//! [`assign_cores`] adds a new step to it. `docs/architecture.md` has the rules.
#![forbid(unsafe_code)]

mod aside;
mod assign;
mod map;
mod new_step;
mod record;
mod step;

pub use crate::plan::Moves;
pub use assign::{CoreAssignment, assign_cores};
pub use map::{CoreMap, Sibling};
pub use new_step::{GpuStep, NewStep};
pub use record::{CoreRecord, CoreRecordError};
pub use step::{alone, alone_from};

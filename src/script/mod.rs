//! What a step's command will do with its CPUs and GPUs, as far as its text tells.
//!
//! [`scan`] reads the command line and the scripts that it names, and gives a [`CommandSigns`]. To mistake a
//! plain step for one that binds itself costs little, since the watcher still helps. The opposite mistake
//! breaks the job, so a step in doubt is taken to bind itself.
#![forbid(unsafe_code)]

mod binders;
mod commands;
mod disk;
mod files;
mod finding;
mod job;
mod search;
mod signs;
mod statements;
mod variables;

pub use disk::{Disk, PATIENCE, scan_in_time};
pub use files::{Entry, ScriptFiles};
pub use finding::{CommandSigns, GpuAssignment, KindDecision, Sign, SignKind};
pub use job::{JobScript, SrunLine};
pub use search::{Command, LIMITS, Limits, scan, scan_words};
pub use signs::{OPENMP_VARIABLES, openmp_binds};

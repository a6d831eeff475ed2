//! Calls to the kernel, and the plain types that those calls take and return.

pub mod bind;
pub mod calls;
pub mod child;
pub mod cpuset;
pub mod deadline;
pub mod env;
pub mod files;
pub mod host;
pub mod limits;
pub mod memory;
pub mod process;
pub mod save;
mod text;

pub use cpuset::CpuSet;
pub use env::{Changes, Env};
pub use files::{Directory, FileError, Files};
pub use process::{Pid, Process};
pub use text::{counted, list, printable, quoted, some_of};

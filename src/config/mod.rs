//! What users and admins ask for: the SPEC, the plugstack.conf arguments and the site's TOML.
#![forbid(unsafe_code)]

mod arguments;
mod device;
mod load;
mod nic;
mod prolog;
mod site;
mod spec;

pub use arguments::{Arguments, Resolved};
pub use device::{CpuList, DeviceOverride};
pub use load::{ConfigError, DEFAULT_PATH, distrust};
pub use nic::{NicSettings, Placeholder, Template, VariableName};
pub use prolog::*;
pub use site::{Address, Format, Site, SlurmSettings};
pub use spec::{AmdMask, Mem, Mode, Policy, Spec, SpecError, Visible, Within};

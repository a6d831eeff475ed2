//! `import`: a cloud's NCCL topology file as `[devices]` overrides.

mod nccl;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpu_affinity_core::node::PciAddress;

use crate::outcome::{self, Failure};
use crate::{input, xml};

/// Print a cloud's NCCL topology file as TOML overrides
#[derive(Debug, clap::Args)]
pub struct Import {
    /// The file that NCCL_TOPO_FILE names, or /var/run/nvidia-topologyd/virtualTopology.xml
    #[arg(value_name = "FILE")]
    file: PathBuf,
}

impl Import {
    /// Prints the overrides.
    pub fn run(&self) -> Result<(), Failure> {
        let bad = |why: String| Failure::input(format!("{}: {why}", self.file.display()));
        let bytes = input::read(&self.file).map_err(|error| bad(error.to_string()))?;
        outcome::print(&toml(&nccl::read(&xml::decode(&bytes)).map_err(bad)?))
    }
}

/// Only parsed numbers and addresses are written, so no text of the file reaches the TOML.
fn toml(devices: &BTreeMap<PciAddress, nccl::Place>) -> String {
    let mut text =
        "# Device locality from an NCCL topology file. Append it to gpu-affinity.toml.\n"
            .to_owned();
    for (address, place) in devices {
        text += &format!("\n[devices.\"{address}\"]\n");
        text.extend(place.numa.map(|numa| format!("numa = {numa}\n")));
        text.extend(
            place
                .switch
                .map(|switch| format!("switch = \"{switch}\"\n")),
        );
    }
    text
}

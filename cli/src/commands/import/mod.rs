//! `import`: a cloud's NCCL topology file as `[devices]` overrides.

mod nccl;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpu_affinity_core::node::PciAddress;

use crate::input::capture::archive;
use crate::input::{file, lookalike, lstopo, xml};
use crate::outcome::{self, Failure};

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
        let bytes = file::read(&self.file).map_err(|error| bad(error.to_string()))?;
        let text = xml::decode(&bytes);
        if text.contains("<system") {
            outcome::print(&toml(&nccl::read(&text).map_err(bad)?))
        } else {
            Err(bad(another_kind(&bytes, &text)))
        }
    }
}

/// The error for a file that is not an NCCL topology file. It says what the file is, if that can be told.
fn another_kind(bytes: &[u8], text: &str) -> String {
    const WANTED: &str = "give the file that NCCL_TOPO_FILE names";
    let (what, remedy) = match lookalike::recognise(bytes) {
        _ if archive::is_archive(bytes) => ("an archive", "a capture is for --node"),
        _ if lstopo::is_export(text) => ("an lstopo export", "give it to --node"),
        Some(other) => (other.what, WANTED),
        None => return format!("not an NCCL topology file; {WANTED}"),
    };
    format!("not an NCCL topology file, but {what}; {remedy}")
}

/// Only parsed numbers and addresses are written, so no text of the file reaches the TOML.
fn toml(devices: &BTreeMap<PciAddress, nccl::DeviceLocation>) -> String {
    let mut text =
        "# Device locality from an NCCL topology file. Append it to gpu-affinity.toml.\n"
            .to_owned();
    for (address, location) in devices {
        text += &format!("\n[devices.\"{address}\"]\n");
        if let Some(numa) = location.numa {
            text += &format!("numa = {numa}\n");
        }
        if let Some(switch) = location.switch {
            text += &format!("switch = \"{switch}\"\n");
        }
    }
    text
}

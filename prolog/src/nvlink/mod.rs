//! NVLinks from NVML, asked in a child process: a sick driver can hang or crash whoever calls it.

mod child;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

pub use child::serve_if_child;
pub use gpu_affinity_core::health::{NvLinks, NvmlError};

use gpu_affinity_core::health::FarEnd;
use gpu_affinity_core::node::{Files, PciAddress};
use gpu_affinity_core::slurm;

use crate::{Host, gather};

/// Leaves the prolog time to drain the node afterwards.
const LIMIT: Duration = Duration::from_secs(3);

/// Asks this machine's NVML, and waits at most three seconds. The program's `main` must begin
/// with [`serve_if_child`].
pub fn query() -> Result<NvLinks, NvmlError> {
    query_on(&Host::live())
}

pub(crate) fn query_on(files: &dyn Files) -> Result<NvLinks, NvmlError> {
    let output = run().map_err(|error| NvmlError::Silent(error.to_string()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let mut links = NvLinks::default();
    for (word, rest) in lines {
        match word {
            child::UNAVAILABLE => return Err(NvmlError::Unavailable(rest.into())),
            child::DENIED => return Err(NvmlError::Silent(rest.into())),
            child::GPU => links.0.extend(parse_gpu(files, rest)),
            // The library may print too.
            _ => {}
        }
    }
    match output.status.success() {
        true => Ok(links),
        false => Err(NvmlError::Silent(format!(
            "it ended with {}",
            output.status
        ))),
    }
}

fn run() -> io::Result<Output> {
    let child = Command::new(crate::SELF)
        .arg0(child::NAME)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    slurm::wait(child, LIMIT)
}

/// A far end that is not on this machine's PCI bus is an NVSwitch out of sight, as in a guest.
fn parse_gpu(files: &dyn Files, line: &str) -> Option<(PciAddress, Vec<FarEnd>)> {
    let is_device = |&address: &PciAddress| {
        files.link(&address.sysfs()).is_ok() && !gather::is_nvswitch(files, address)
    };
    let far_end = |word: &str| {
        let device = word.parse().ok().filter(is_device);
        device.map_or(FarEnd::Switch, FarEnd::Device)
    };
    let mut words = line.split_whitespace();
    Some((words.next()?.parse().ok()?, words.map(far_end).collect()))
}

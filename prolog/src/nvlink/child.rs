//! The only code that loads NVML. It prints one line a GPU: its address, then each link's far end.

use std::io::{self, Write};
use std::process;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

pub(super) const NAME: &str = "gpu-affinity-nvml";
pub(super) const GPU: &str = "gpu";
pub(super) const UNAVAILABLE: &str = "unavailable";
pub(super) const DENIED: &str = "denied";

/// Twice Blackwell's count. NVML rejects the numbers that a GPU does not have.
const LINKS: u32 = 36;

/// If [`query`](super::query) started this process, answers it and exits.
pub fn serve_if_child() {
    if !crate::started_as(NAME) {
        return;
    }
    let answer = match Nvml::init().and_then(|nvml| gpus(&nvml)) {
        Ok(lines) => lines.join("\n"),
        Err(error @ (NvmlError::NoPermission | NvmlError::Timeout)) => format!("{DENIED} {error}"),
        Err(error) => format!("{UNAVAILABLE} {error}"),
    };
    process::exit(writeln!(io::stdout(), "\n{answer}").is_err().into());
}

/// A GPU that cannot be asked is left out, so that it does not hide the others.
fn gpus(nvml: &Nvml) -> Result<Vec<String>, NvmlError> {
    let indices = 0..nvml.device_count()?;
    Ok(indices.filter_map(|index| gpu(nvml, index).ok()).collect())
}

fn gpu(nvml: &Nvml, index: u32) -> Result<String, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let mut line = format!("{GPU} {}", device.pci_info()?.bus_id);
    for link in (0..LINKS).map(|number| device.link_wrapper_for(number)) {
        match link.is_active() {
            Ok(true) => {}
            Ok(false) | Err(NvmlError::NotSupported | NvmlError::InvalidArg) => continue,
            Err(error) => return Err(error),
        }
        let far_end = match link.remote_pci_info() {
            Ok(info) if !info.bus_id.is_empty() => info.bus_id,
            Ok(_) | Err(NvmlError::NotSupported) => "unseen".into(),
            Err(error) => return Err(error),
        };
        line += &format!(" {far_end}");
    }
    Ok(line)
}

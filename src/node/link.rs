//! The state of a function's PCIe link. The kernel reads it from config space each time.

use super::PciAddress;
use crate::sys::Files;

/// A sysfs file that gives one figure of a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum LinkFile {
    /// The lanes in use.
    #[strum(to_string = "current_link_width")]
    Width,
    /// The lanes that this end has.
    #[strum(to_string = "max_link_width")]
    MaxWidth,
    /// Each lane's rate, in whole GT/s.
    #[strum(to_string = "current_link_speed")]
    Speed,
}

impl LinkFile {
    /// The file's path for this PCI function.
    pub fn path(self, address: PciAddress) -> String {
        format!("{}/{self}", address.sysfs())
    }

    /// `None` for a function without a link, which has no file or says 0, 63, 255 or `Unknown`.
    pub fn read(self, files: &dyn Files, address: PciAddress) -> Option<u32> {
        let text = files.text(&self.path(address)).ok()?;
        let number = text.split(['.', ' ']).next()?.parse().ok()?;
        let most = if self == Self::Speed { 1024 } else { 32 };
        (1..=most).contains(&number).then_some(number)
    }
}

/// Whether this is the path of a [`LinkFile`].
pub(super) fn is_link_file(path: &str) -> bool {
    path.starts_with("sys/bus/pci/")
        && (path.ends_with("_link_width") || path.ends_with("_link_speed"))
}

//! What the measurement needs of a vendor's runtime.

use super::pages::Pages;

/// The runtime's own words for what went wrong.
pub type Result<T> = std::result::Result<T, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToGpu,
    FromGpu,
}

/// A runtime that has started.
pub trait Runtime {
    /// The PCI address of each device, by device number.
    fn devices(&self) -> Result<Vec<String>>;

    /// Selects a device, and allocates `bytes` on it.
    fn open(&self, device: usize, bytes: usize) -> Result<Box<dyn Device<'_> + '_>>;
}

/// One device with its buffer. Dropping it frees the buffer, and unpins the host's pages.
pub trait Device<'a> {
    /// Pins pages where they are. The runtimes' own allocators would choose a NUMA node themselves.
    fn pin(&mut self, pages: &'a Pages) -> Result<()>;

    /// The milliseconds that `count` whole copies take, by the GPU's own clock.
    fn time(&self, pages: &Pages, direction: Direction, count: usize) -> Result<f32>;
}

/// The text that a runtime wrote into a buffer.
pub fn text(buffer: &[u8]) -> String {
    let length = memchr::memchr(0, buffer).unwrap_or(buffer.len());
    String::from_utf8_lossy(&buffer[..length]).to_lowercase()
}

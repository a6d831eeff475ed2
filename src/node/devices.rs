//! Discovery for those who have no use for the CPUs, whose files are half of all that is read.

use super::{FileError, Files, Node, Pci, cpu, gpu, nic};

impl Node {
    /// Reads only the GPUs and NICs. There are no cores or NUMA nodes, and no device's is known.
    pub fn discover_devices(files: &dyn Files) -> Result<Self, FileError> {
        // Without this, an unmounted sysfs would look like a machine with no GPU.
        cpu::online(files)?;
        let adapters = nic::Adapters::find(files)?;
        Ok(Self {
            cores: Vec::new(),
            numa: Vec::new(),
            gpus: gpu::discover(files, &|address| Pci::in_tree(files, address))?,
            nics: adapters.ports(files, &[]),
        })
    }
}

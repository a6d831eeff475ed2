//! A site's correction to one device's locality.

use serde::Deserialize;

use crate::node::{Node, NumaId, Pci, PciAddress};
use crate::sys::CpuSet;
use crate::sys::cpuset::ListError;

/// One `[devices."ADDRESS"]` table, for a GPU or a NIC.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct DeviceOverride {
    /// The NUMA node that the device is next to.
    pub numa: Option<u32>,
    /// A GPU's slice. Without `numa`, the device is next to the NUMA nodes of these CPUs.
    pub cpus: Option<CpuList>,
    /// Any name. Devices with the same one count as sharing a PCIe switch.
    pub switch: Option<String>,
}

/// A CPU list in the TOML: `"0-23,48-71"`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct CpuList(pub CpuSet);

impl TryFrom<String> for CpuList {
    type Error = ListError;

    fn try_from(text: String) -> Result<Self, ListError> {
        text.parse().map(Self)
    }
}

impl DeviceOverride {
    /// Corrects the devices at `address`. A wrong NUMA node or CPU list is an error only if there is such a
    /// device.
    pub(super) fn apply(&self, address: PciAddress, node: &mut Node) -> Result<(), String> {
        let numa = self.numa_nodes(node);
        let correct = |pci: &mut Pci| -> Result<(), String> {
            if let Some(numa) = numa.clone()? {
                pci.numa = numa;
            }
            pci.named_switch.clone_from(&self.switch);
            Ok(())
        };
        for gpu in node
            .gpus
            .iter_mut()
            .filter(|gpu| gpu.pci.address == address)
        {
            gpu.slice = self.cpus.as_ref().map(|list| list.0.clone());
            correct(&mut gpu.pci)?;
        }
        for nic in node
            .nics
            .iter_mut()
            .filter(|nic| nic.pci.address == address)
        {
            if self.switch.is_some() {
                nic.dma = Default::default();
                nic.dma_is_a_guess = false;
            }
            correct(&mut nic.pci)?;
        }
        Ok(())
    }

    /// The NUMA nodes that this table puts the device next to. `None` if it has neither `numa` nor `cpus`.
    fn numa_nodes(&self, node: &Node) -> Result<Option<Vec<NumaId>>, String> {
        let cpus = self.cpus.as_ref().map(|list| &list.0);
        let holding = cpus.map(|cpus| node.numa_of(cpus));
        if let Some(cpus) = cpus
            && holding == Some(Vec::new())
        {
            return Err(format!("this machine has none of CPUs {cpus}"));
        }
        let Some(id) = self.numa.map(NumaId) else {
            return Ok(holding);
        };
        if node.cpus_of(&[id]).is_empty() {
            return Err(format!("this machine has no NUMA node {id} with CPUs"));
        }
        if let Some(cpus) = cpus
            && holding != Some(vec![id])
        {
            return Err(format!("CPUs {cpus} are not all in NUMA node {id}"));
        }
        Ok(Some(vec![id]))
    }
}

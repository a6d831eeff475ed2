//! What `bench` and its child say to each other, as JSON.

use std::fmt;

use gpu_affinity_core::node::Vendor;
use serde::{Deserialize, Serialize};

/// How often each GPU is measured from each NUMA node.
pub const ROUNDS: usize = 7;

/// A vendor's runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Cuda,
    Hip,
}

impl Api {
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Cuda => Vendor::Nvidia,
            Self::Hip => Vendor::Amd,
        }
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "CUDA",
            Self::Hip => "HIP",
        })
    }
}

/// The child's one argument.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub api: Api,
    /// The size of a copy.
    pub bytes: usize,
    /// The NUMA nodes to copy from, each with its list of CPUs.
    pub numa: Vec<(u32, String)>,
}

/// One round of one GPU from one NUMA node, in GB/s.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub numa: u32,
    pub to_gpu: f64,
    pub from_gpu: f64,
}

/// A line from the child.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The runtime is missing, does not start, or has no device.
    NoRuntime(String),
    /// The PCI address of each device, by device number.
    Devices(Vec<String>),
    /// Why a NUMA node is left out.
    Note(String),
    /// The work on this device begins.
    Begin(usize),
    Sample(Sample),
    /// The device has had all its rounds.
    End,
    /// Why a device, or all of them, could not be measured.
    Error(String),
    Done,
}

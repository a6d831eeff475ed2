//! Describes a machine as plain data, and writes it out as a `sys/` and `proc/` tree.
//!
//! This crate shares no code with the product, so a description is an independent right answer.
//!
//! ```
//! use gpu_affinity_testkit::{Cpus, Machine, nvidia, infiniband, switch};
//!
//! let machine = Machine::new(Cpus { sockets: 2, ..Cpus::default() })
//!     .host_bridge("0000:80", Some(1), [switch([nvidia(0), infiniband("mlx5_0")])]);
//! let tree = machine.tree();
//! assert!(tree.path().join("sys/class/infiniband/mlx5_0/device/numa_node").exists());
//! ```
#![forbid(unsafe_code)]

pub mod conda;
pub mod cpulist;
mod device;
pub mod docs;
pub mod edits;
mod machine;
pub mod machines;
pub mod rocm;
mod slot;
pub mod timing;
mod tree;

pub use device::{Address, Amd, Bridge, Device, Kind, Port, Role};
pub use machine::{Cpu, CpuVendor, Cpus, Machine, NumaNode};
pub use slot::{
    Slot, amd, bmc, efa, functions, infiniband, intel, nvidia, nvswitch, other, rdma, roce,
    slingshot, switch,
};

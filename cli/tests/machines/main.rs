//! The command line on every kind of machine, and on every way of naming one.

mod bad_input;
mod capture;
mod cloud;
mod faults;
mod fleet;
mod fuzz;
mod hardware;
mod hwloc;
mod nic;
mod parsers;
mod picture;
mod published;
mod real;
mod rocm_smi;
mod run;
mod topo;
mod workers;

//! Discovers a GPU node and plans where each task runs.
//!
//! [`node`] reads the machine, [`config`] reads the settings, and [`slurm`] reads a step. [`place`] is the one
//! pipeline that turns these into each task's CPUs, memory policy and variables.
//!
//! The modules are declared in layers, lowest first. A module uses only the layers that are declared before its
//! own.

pub mod sys;

pub mod node;

pub mod config;

pub mod network;
pub mod numbering;
pub mod plan;

pub mod health;
pub mod script;

pub mod slurm;

pub mod cores;
pub mod worker;

pub mod place;

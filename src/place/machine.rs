//! Reads the machine, applies the site's corrections, and counts the GPUs as a given process does.

use crate::config::Site;
use crate::network::add_allowed_functions;
use crate::node::Node;
use crate::numbering::counts_cards;
use crate::sys::{Env, FileError, Files};

/// Why the machine's description cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    /// One of the machine's files cannot be read.
    #[error("/{0}")]
    File(#[from] FileError),
    /// The TOML's `[devices]` do not match the machine's devices.
    #[error("{0}")]
    Devices(String),
}

/// Reads the machine for a process with these variables.
pub fn read_machine(files: &dyn Files, site: &Site, env: &Env) -> Result<Node, MachineError> {
    let mut node = Node::discover(files)?;
    add_allowed_functions(files, &mut node, &site.nic);
    correct_machine(node, site, env)
}

/// Applies the corrections of [`read_machine`] to a machine that was described in another way.
pub fn correct_machine(mut node: Node, site: &Site, env: &Env) -> Result<Node, MachineError> {
    site.correct(&mut node).map_err(MachineError::Devices)?;
    if counts_cards(env) {
        node.merge_intel_tiles();
    }
    Ok(node)
}

//! `gpu-affinity generate`: the man pages and shell completions, from the same definitions as `--help`.

use std::io;
use std::path::PathBuf;

use clap_complete::Shell;

use crate::outcome::Failure;

#[derive(Debug, clap::Args)]
pub struct Generate {
    /// An existing directory
    directory: PathBuf,
}

impl Generate {
    pub fn run(&self, mut command: clap::Command) -> Result<(), Failure> {
        let named =
            |error: io::Error| Failure::input(format!("{}: {error}", self.directory.display()));
        clap_mangen::generate_to(command.clone(), &self.directory).map_err(named)?;
        for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
            clap_complete::generate_to(shell, &mut command, "gpu-affinity", &self.directory)
                .map_err(named)?;
        }
        Ok(())
    }
}

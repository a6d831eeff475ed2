//! Opening the site's TOML. Root trusts it only if no ordinary user can have written it.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::config::{ConfigError, DEFAULT_PATH, Site, Spec, Tables};
use crate::env::Env;
use crate::limits;
use crate::os::sys;

impl Site {
    /// Reads the named file, or else the default one if it exists.
    pub fn load(named: Option<&Path>) -> Result<Self, ConfigError> {
        Self::load_tables(named, Tables::All)
    }

    /// The words for the partition of the job that has these variables.
    pub fn partition_of(&self, env: &Env) -> Option<&Spec> {
        self.partitions.get(env.get("SLURM_JOB_PARTITION")?)
    }

    /// As [`Site::load`], for a program that needs only some of its tables.
    pub fn load_tables(named: Option<&Path>, needed: Tables) -> Result<Self, ConfigError> {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH));
        let site = match read(path, sys::is_root()) {
            Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => {
                Ok(Self::default())
            }
            Err(error) => Err(error.to_string()),
            Ok(text) => Self::parse_tables(&text, needed),
        };
        site.map_err(|why| ConfigError {
            path: path.to_owned(),
            why,
        })
    }
}

fn read(path: &Path, as_root: bool) -> io::Result<String> {
    // Non-blocking, so that a pipe cannot hang a launch. The checks are on the open file, so that
    // it cannot be swapped after them.
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    if let Some(why) = as_root
        .then(|| distrust(metadata.uid(), metadata.mode()))
        .flatten()
    {
        return Err(io::Error::other(why));
    }
    if metadata.len() > limits::FILE_BYTES as u64 {
        return Err(io::Error::other(format!(
            "over {} bytes",
            limits::FILE_BYTES
        )));
    }
    let mut bytes = Vec::new();
    file.take(limits::FILE_BYTES as u64)
        .read_to_end(&mut bytes)?;
    String::from_utf8(bytes).map_err(|_| io::Error::other("not UTF-8 text, which TOML must be"))
}

/// Why root must not use a file with this owner and mode, if it must not.
pub fn distrust(owner: u32, mode: u32) -> Option<String> {
    if mode & 0o022 != 0 {
        return Some(format!(
            "others can write it (mode {:03o}); run chmod go-w on it",
            mode & 0o777
        ));
    }
    (owner != 0 && Some(owner) != super::user_id())
        .then(|| format!("its owner, uid {owner}, is neither root nor SlurmUser"))
}

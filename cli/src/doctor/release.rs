//! Which Slurm release is installed, and which a plugin was built for.

use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use elf::{ElfBytes, endian::AnyEndian};
use gpu_affinity_core::config::SlurmSettings;
use gpu_affinity_core::slurm;

/// A year and a month. Slurm loads a plugin only if both equal its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

impl Release {
    /// Asks scontrol, which prints `slurm 24.11.5`, or `slurm-wlm 24.11.5` on Debian.
    pub fn installed(settings: &SlurmSettings) -> Result<Self, String> {
        let output = slurm::run(
            settings,
            "scontrol",
            &["--version"],
            Duration::from_secs(10),
        )
        .map_err(|error| error.to_string())?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut numbers = text.split_whitespace().nth(1).unwrap_or("").split('.');
        let mut next = || numbers.next()?.parse().ok();
        let release = next().zip(next()).map(|(year, month)| Self(year, month));
        release.ok_or_else(|| format!("scontrol --version printed {:?}", text.trim()))
    }

    /// Reads the `plugin_version` symbol from the file, without running any of its code.
    pub fn of_plugin(path: &Path) -> Result<Self, String> {
        let bytes = fs::read(path).map_err(|error| error.to_string())?;
        let version = plugin_version(&bytes).ok_or("not a Slurm plugin")?;
        Ok(Self(version >> 16 & 0xff, version >> 8 & 0xff))
    }
}

fn plugin_version(bytes: &[u8]) -> Option<u32> {
    let file = ElfBytes::<AnyEndian>::minimal_parse(bytes).ok()?;
    let (symbols, names) = file.dynamic_symbol_table().ok()??;
    let symbol = (symbols.iter()).find(|symbol| {
        names
            .get(symbol.st_name as usize)
            .is_ok_and(|it| it == "plugin_version")
    })?;
    let section = file.section_headers()?.get(symbol.st_shndx.into()).ok()?;
    let offset = usize::try_from(symbol.st_value.checked_sub(section.sh_addr)?).ok()?;
    let value = file
        .section_data(&section)
        .ok()?
        .0
        .get(offset..)?
        .first_chunk()?;
    Some(u32::from_ne_bytes(*value))
}

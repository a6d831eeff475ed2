//! The site's TOML: what differs from one cluster to the next.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::{DeviceOverride, NamedSpecs, NicSettings, PrologSettings};
use crate::node::{Node, PciAddress};
use crate::sys::{printable, quoted};

/// Where the TOML is unless `config=` or `--config` says otherwise. It may be absent.
pub const DEFAULT_PATH: &str = "/etc/slurm/gpu-affinity.toml";

/// A TOML that cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}: {why}", path.display())]
pub struct ConfigError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub why: String,
}

/// The contents of `gpu-affinity.toml`. An absent file is the default.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Site {
    /// The file's format. There is one so far.
    pub format: Format,
    /// A SPEC for each partition, which overrides plugstack.conf's `default=`.
    pub partitions: NamedSpecs,
    /// A SPEC for each QOS, which overrides the partition's.
    pub qos: NamedSpecs,
    /// A SPEC for each account, which overrides those of the partition and the QOS.
    pub accounts: NamedSpecs,
    /// A SPEC for each user, which overrides all the other tables.
    pub users: NamedSpecs,
    /// Which ports serve jobs, and the variables that name them.
    pub nic: NicSettings,
    /// Locality that the firmware does not give, by PCI address.
    pub devices: BTreeMap<PciAddress, DeviceOverride>,
    /// Where Slurm is.
    pub slurm: SlurmSettings,
    /// The prolog's settings.
    pub prolog: PrologSettings,
}

/// The value of `format`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "i64")]
pub struct Format;

impl TryFrom<i64> for Format {
    type Error = String;

    fn try_from(format: i64) -> Result<Self, String> {
        if format == 1 {
            Ok(Self)
        } else {
            Err(format!(
                "format {format} is not known; this release reads format 1"
            ))
        }
    }
}

/// The `[slurm]` table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SlurmSettings {
    /// The directory of `scontrol` and `scancel`, if it is not a usual one.
    pub bin_dir: Option<PathBuf>,
}

impl Site {
    /// Parses the file's text. The error is one line, and starts with the line's number.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        toml::from_str(text).map_err(|error| {
            let before = error
                .span()
                .and_then(|span| text.get(..span.start))
                .unwrap_or("");
            let message: Vec<&str> = error.message().lines().collect();
            let number = before.matches('\n').count();
            // Quoting shows what the eye misses, such as a no-break space.
            let line = text
                .lines()
                .nth(number)
                .map(|line| format!(", in {}", quoted(line)));
            format!(
                "line {}: {}{}",
                number + 1,
                printable(&message.join("; ")),
                line.unwrap_or_default()
            )
        })
    }

    /// Applies `[devices]` to a discovered machine. One file may serve several kinds of node, so an address
    /// that this node lacks is ignored.
    pub fn correct(&self, node: &mut Node) -> Result<(), String> {
        for (address, device) in &self.devices {
            device
                .apply(*address, node)
                .map_err(|why| format!("[devices.\"{address}\"]: {why}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_line() {
        for (text, expected) in [
            ("[nic]\n\nalow = []\n", "line 3: unknown field `alow`"),
            (
                "\n[devices.\"07:00\"]\nnuma = 1\n",
                "line 2: \"07:00\" is not a PCI address",
            ),
            (
                "[nic.env]\nA = \"{prots}\"\n",
                "line 2: unknown placeholder \"prots\"",
            ),
            ("format = 2\n", "line 1: format 2 is not known"),
        ] {
            let error = Site::parse(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_byte_order_mark_and_crlf_read_like_a_clean_file() {
        let clean = "format = 1\n[nic]\ndeny = [\"mlx5_8\"]\n";
        let site = Site::parse(&format!("\u{feff}{}", clean.replace('\n', "\r\n"))).unwrap();
        assert_eq!(site.nic.deny, ["mlx5_8"]);
        assert_eq!(site, Site::parse(clean).unwrap());
    }
}

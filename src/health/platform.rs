//! What the kernel runs on, which distribution it serves, and what its command line asks.

use std::fmt;

/// What the kernel runs on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Platform {
    /// Bare-metal x86 with AMD's IOMMU.
    Amd,
    /// Bare-metal x86 with Intel's IOMMU.
    Intel,
    /// A virtual machine, which needs its host's IOMMU and cannot see it.
    Guest,
    /// Arm or POWER. On Grace, pass-through breaks CUDA before Linux 6.11.
    NotX86,
    /// `/proc/cpuinfo` says nothing.
    #[default]
    Unknown,
}

impl Platform {
    /// Reads the start of `/proc/cpuinfo`.
    pub fn parse(cpuinfo: &str) -> Self {
        let field = |name: &str| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            let found = fields.find(|(key, _)| key.trim() == name);
            found.map(|(_, value)| value.trim())
        };
        // Not DMI: a cloud's bare-metal hosts carry the same vendor as its guests.
        let is_guest = |flags: &str| flags.split_whitespace().any(|flag| flag == "hypervisor");
        match field("vendor_id") {
            _ if field("flags").is_some_and(is_guest) => Self::Guest,
            // Hygon licenses AMD's design, and Zhaoxin implements Intel's.
            Some("AuthenticAMD" | "HygonGenuine") => Self::Amd,
            Some(_) => Self::Intel,
            None if field("processor").is_some() => Self::NotX86,
            None => Self::Unknown,
        }
    }

    /// Whether the vendors' warnings about IOMMUs and ACS are known to apply.
    pub fn is_bare_x86(self) -> bool {
        matches!(self, Self::Amd | Self::Intel)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Amd => "bare metal, AMD CPU",
            Self::Intel => "bare metal, Intel CPU",
            Self::Guest => "virtual machine: the host's IOMMU cannot be seen, and is not judged",
            Self::NotX86 => "not x86: the IOMMU is not judged",
            Self::Unknown => "unknown: /proc/cpuinfo cannot be read",
        })
    }
}

/// A family of distributions that set kernel arguments in the same way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distribution {
    /// Debian and Ubuntu.
    Debian,
    /// RHEL, its rebuilds and Fedora.
    Rhel,
    /// SLES and openSUSE.
    Suse,
}

impl Distribution {
    /// Reads `os-release`.
    pub fn parse(os_release: &str) -> Option<Self> {
        let lines = os_release.lines().filter_map(|line| line.split_once('='));
        lines
            .filter(|(key, _)| matches!(*key, "ID" | "ID_LIKE"))
            .flat_map(|(_, names)| names.split(['"', '\'', ' ']))
            .find_map(|name| match name {
                "debian" | "ubuntu" => Some(Self::Debian),
                "rhel" | "centos" | "fedora" => Some(Self::Rhel),
                "suse" | "sles" | "opensuse" => Some(Self::Suse),
                _ => None,
            })
    }
}

/// Whether a kernel command line asks for pass-through. The last argument about it wins, and the words
/// after `--` are init's.
pub fn asks_passthrough(command_line: &str) -> bool {
    let mut asked = false;
    for word in command_line.split_whitespace().take_while(|&it| it != "--") {
        if let Some(options) = word.strip_prefix("iommu=") {
            let mut options = options.rsplit(',');
            let last = options.find(|option| matches!(*option, "pt" | "nopt"));
            asked = last.map_or(asked, |option| option == "pt");
        } else if let Some(value) = word.strip_prefix("iommu.passthrough=") {
            // As the kernel's kstrtobool reads it.
            asked = match value.to_ascii_lowercase().as_bytes() {
                [b'1' | b'y' | b't', ..] | [b'o', b'n', ..] => true,
                [b'0' | b'n' | b'f', ..] | [b'o', b'f', ..] => false,
                _ => asked,
            };
        }
    }
    asked
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After the kernel's Documentation/admin-guide/kernel-parameters.txt.
    #[test]
    fn the_last_word_on_passthrough_wins() {
        for (line, asked) in [
            ("ro quiet", false),
            ("amd_iommu=on intel_iommu=pt", false),
            ("iommu=pt", true),
            ("iommu=force,pt iommu=soft", true),
            ("iommu=pt iommu=nopt", false),
            ("iommu=pt iommu.passthrough=off", false),
            ("iommu=nopt iommu.passthrough=1", true),
            ("ro -- iommu=pt", false),
        ] {
            assert_eq!(asks_passthrough(line), asked, "{line}");
        }
    }

    #[test]
    fn a_derivative_is_known_by_id_like() {
        use Distribution::{Debian, Rhel, Suse};
        for (text, expected) in [
            ("ID=ubuntu\nID_LIKE=debian\n", Some(Debian)),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"\n", Some(Rhel)),
            ("ID=\"sle_hpc\"\nID_LIKE=\"suse\"\n", Some(Suse)),
            ("NAME=debian\nID=arch\n", None),
        ] {
            assert_eq!(Distribution::parse(text), expected, "{text}");
        }
    }
}

//! Takes out what identifies one machine. Among the devices' numbers, those that were equal stay equal
//! and 0 stays 0, since discovery compares them. The kernel's log and command line and PCI config
//! space need nothing here: [`Reader`](gpu_affinity_core::node::Reader) hands out only their harmless parts.

use gpu_affinity_core::node::Vpd;

use super::snapshot::{Entry, Snapshot};

/// The lines of NVIDIA's `information` that identify no card.
const HARMLESS: [&str; 5] = [
    "Model",
    "Bus Location",
    "Device Minor",
    "GPU Excluded",
    "Blacklisted",
];

/// Rewrites the files that hold serial numbers, UUIDs or host names.
pub fn identifiers(snapshot: &mut Snapshot) {
    let mut aliases = Aliases::default();
    for (path, entry) in &mut snapshot.0 {
        let Entry::File(bytes) = entry else { continue };
        if path.ends_with("/vpd") {
            let mut vpd = Vpd::parse(bytes);
            vpd.card = vpd.card.map(|id| aliases.of(&id).to_string());
            *bytes = vpd.to_text().into_bytes();
        }
        let rewrite = match path.rsplit('/').next() {
            Some("information") => nvidia,
            Some("properties") => kfd,
            Some("sys_image_guid") => guid,
            Some("cpuinfo") => cpuinfo,
            Some("os-release") => os_release,
            _ => continue,
        };
        let text = String::from_utf8_lossy(bytes);
        let lines = text.lines().filter_map(|line| rewrite(line, &mut aliases));
        *bytes = lines
            .map(|line| line + "\n")
            .collect::<String>()
            .into_bytes();
    }
}

fn nvidia(line: &str, aliases: &mut Aliases) -> Option<String> {
    let (key, value) = line.split_once(':')?;
    match key.trim() {
        "GPU UUID" if !value.contains('?') => Some(format!(
            "GPU UUID: \t GPU-{:08x}-0000-0000-0000-000000000000",
            aliases.of(value)
        )),
        key => HARMLESS.contains(&key).then(|| line.to_owned()),
    }
}

/// `unique_id` is the chip's serial number, and `hive_id` is derived from one.
fn kfd(line: &str, aliases: &mut Aliases) -> Option<String> {
    Some(match line.split_once(' ') {
        Some((key @ ("unique_id" | "hive_id"), value)) if value.trim() != "0" => {
            format!("{key} {}", aliases.of(value))
        }
        _ => line.to_owned(),
    })
}

fn guid(line: &str, aliases: &mut Aliases) -> Option<String> {
    let is_set = line.contains(|c| !matches!(c, '0' | ':'));
    is_set.then(|| format!("0000:0000:0000:{:04x}", aliases.of(line)))
}

/// Arm boards print a serial number here.
fn cpuinfo(line: &str, _: &mut Aliases) -> Option<String> {
    (!line.starts_with("Serial")).then(|| line.to_owned())
}

/// A site's image may add any key, and systemd defines one for the host's name.
fn os_release(line: &str, _: &mut Aliases) -> Option<String> {
    let (key, _) = line.split_once('=')?;
    ["ID", "ID_LIKE", "VERSION_ID"]
        .contains(&key.trim())
        .then(|| line.to_owned())
}

/// Numbers values from 1, in the order that they are met.
#[derive(Default)]
struct Aliases(Vec<String>);

impl Aliases {
    fn of(&mut self, value: &str) -> usize {
        let value = value.trim();
        if let Some(position) = self.0.iter().position(|known| known == value) {
            return position + 1;
        }
        self.0.push(value.to_owned());
        self.0.len()
    }
}

//! Which Slurm release is installed, where each rule begins, and which releases load a plugin file.

use std::fs;
use std::path::Path;
use std::time::Duration;

use elf::{ElfBytes, endian::AnyEndian};
use gpu_affinity_core::config::SlurmSettings;
use gpu_affinity_core::slurm;
pub use gpu_affinity_core::slurm::releases::Release;
use gpu_affinity_core::slurm::releases::SECTION;

// The first release with each behaviour, from the source of every checked release.

/// Without `SelectType=`, Slurm gives out cores and not whole nodes.
pub const CONS_TRES_BY_DEFAULT: Release = Release(23, 11);
/// `SelectTypeParameters=` takes `ENFORCE_BINDING_GRES`.
pub const ENFORCE_BINDING_SETTING: Release = Release(23, 11);
/// A core is a real core even where `ThreadsPerCore=` is too low.
pub const REAL_THREADS: Release = Release(23, 11);
/// A job with `--gpus` and `--cpus-per-gpu` finds cores beyond its GPUs' sockets once its nodes are
/// counted. This one was measured.
pub const FAR_CPUS_PER_GPU: Release = Release(23, 11);
/// A node takes `RestrictedCoresPerGPU=`.
pub const RESTRICTED_CORES: Release = Release(24, 5);
/// Every `Prolog=` and `Epilog=` line counts, and not only the last.
pub const SEVERAL_PROLOGS: Release = Release(24, 5);
/// `Cores=` must be whole sockets that exist.
pub const WHOLE_SOCKETS: Release = Release(24, 11);
/// `AutoDetect=nvidia`.
pub const DETECTS_NVIDIA: Release = Release(24, 11);
/// slurmctld invalidates a node for a GPU's fault even if the node has `RestrictedCoresPerGPU=`.
pub const RESTRICTION_HIDES_NOTHING: Release = Release(25, 5);
/// `Cores=` must be one socket, or the whole node.
pub const ONE_SOCKET: Release = Release(25, 11);
/// A node takes `Parameters=`, and slurmd no longer overrules `Sockets=` by the hardware.
pub const NODE_PARAMETERS: Release = Release(25, 11);
/// `RestrictedCoresPerGPU=` no longer gives jobs the wrong number of GPUs or CPUs. This one was
/// measured: with one core kept for each of four GPUs, 24.11.5 refuses `-n1 -c4 --gpus=1`, gives
/// `-n1 -c6 --gpus=3` four CPUs, and gives `-n1 -c4 --gres=gpu:1` every GPU.
pub const COUNTS_KEPT_CORES: Release = Release(25, 11);
/// `Flags=env_uuid`, and a `Flags=` that names no vendor no longer has to match the other lines'.
pub const UUID_FLAG: Release = Release(26, 5);
/// `AutoDetect=full`.
pub const DETECTS_FULL: Release = Release(26, 5);

/// Asks scontrol, which prints `slurm 24.11.5`, or `slurm-wlm 24.11.5` on Debian.
pub fn installed(settings: &SlurmSettings) -> Result<Release, String> {
    let limit = Duration::from_secs(10);
    let text = slurm::run(settings, "scontrol", &["--version"], limit)
        .map_err(|error| error.to_string())?;
    let release = text.split_whitespace().nth(1).and_then(Release::parse);
    release.ok_or_else(|| format!("scontrol --version printed {:?}", text.trim()))
}

/// The releases that will load this file, read from it without running any of its code.
pub fn of_plugin(path: &Path) -> Result<Vec<Release>, String> {
    let bytes = fs::read(path).map_err(|error| error.to_string())?;
    let file = ElfBytes::<AnyEndian>::minimal_parse(&bytes).ok();
    let releases = file.and_then(|file| listed(&file).or_else(|| Some(vec![pinned(&file)?])));
    releases.ok_or("not a Slurm plugin".into())
}

/// The releases that the plugin lists in its own ELF section.
fn listed(file: &ElfBytes<AnyEndian>) -> Option<Vec<Release>> {
    let section = file.section_header_by_name(SECTION).ok()??;
    Release::in_section(file.section_data(&section).ok()?.0)
}

/// A plugin without the list names its one release in the `plugin_version` symbol.
fn pinned(file: &ElfBytes<AnyEndian>) -> Option<Release> {
    let (symbols, names) = file.dynamic_symbol_table().ok()??;
    let symbol = symbols.iter().find(|symbol| {
        let name = names.get(symbol.st_name as usize);
        name.is_ok_and(|it| it == "plugin_version")
    })?;
    let section = file.section_headers()?.get(symbol.st_shndx.into()).ok()?;
    let offset = usize::try_from(symbol.st_value.checked_sub(section.sh_addr)?).ok()?;
    let (data, _) = file.section_data(&section).ok()?;
    let version = u32::from_ne_bytes(*data.get(offset..)?.first_chunk()?);
    Some(Release::of_number(version))
}

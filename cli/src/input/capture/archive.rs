//! The capture file: a gzipped tar of the tree, and `capture.json`. It is never unpacked to disk.

use std::collections::BTreeMap;
use std::io::{self, Read};

use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};
use gpu_affinity_core::health::Rules;
use gpu_affinity_core::node::PeersAnswer;
use gpu_affinity_core::sys::quoted;
use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use super::Capture;
use super::snapshot::{self, Entry, Snapshot};

/// The version of this layout. A release reads every earlier one.
const FORMAT: u64 = 1;
const MANIFEST: &str = "capture.json";
/// The most that a capture may unpack to, headers included. A DGX A100 takes under 1 MiB.
pub const UNPACKED_BYTES: usize = 64 << 20;
/// The longest path or link. In sysfs they stay under 300 bytes.
const PATH_BYTES: usize = 1024;

/// The contents of `capture.json`: the facts that a tar cannot hold. Unknown keys are ignored, so a later release
/// may add some.
#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u64,
    #[serde(default)]
    written_by: String,
    /// Error numbers, by path.
    #[serde(default)]
    unreadable: BTreeMap<String, i32>,
    /// Two PCI addresses and the NVLinks between them.
    #[serde(default)]
    nvlinks: Vec<(String, String, u32)>,
    #[serde(default)]
    nvidia_peers: Option<PeersAnswer>,
    #[serde(default)]
    rules: Rules,
}

/// Whether a file is gzipped, or is the bare tar that some browsers leave after a download.
pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0x1f, 0x8b]) || is_tar(bytes)
}

fn is_tar(bytes: &[u8]) -> bool {
    bytes.get(257..262) == Some(b"ustar")
}

/// The file's bytes. They hold no owner or time, so one machine always gives the same file.
pub fn write(capture: &Capture) -> io::Result<Vec<u8>> {
    let unreadable = capture
        .files
        .0
        .iter()
        .filter_map(|(path, entry)| match entry {
            Entry::Unreadable(number) => Some((path.clone(), *number)),
            _ => None,
        });
    let manifest = Manifest {
        format: FORMAT,
        written_by: concat!("gpu-affinity ", env!("CARGO_PKG_VERSION")).into(),
        unreadable: unreadable.collect(),
        nvlinks: capture
            .nvlinks
            .iter()
            .map(|(a, b, count)| (a.to_string(), b.to_string(), *count))
            .collect(),
        nvidia_peers: capture.nvidia_peers.clone(),
        rules: capture.rules,
    };
    let manifest_path = MANIFEST.to_owned();
    let manifest = Entry::File(serde_json::to_vec(&manifest)?);
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, entry) in [(&manifest_path, &manifest)]
        .into_iter()
        .chain(&capture.files.0)
    {
        match entry {
            Entry::Directory => {
                tar.append_data(&mut header(EntryType::Directory, 0), path, io::empty())?
            }
            Entry::File(bytes) => tar.append_data(
                &mut header(EntryType::Regular, bytes.len()),
                path,
                &bytes[..],
            )?,
            Entry::Link(target) => {
                tar.append_link(&mut header(EntryType::Symlink, 0), path, target)?
            }
            Entry::Unreadable(_) => {}
        }
    }
    tar.into_inner()?.finish()
}

fn header(kind: EntryType, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(if kind.is_file() { 0o644 } else { 0o755 });
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// Opens a capture.
pub fn read(packed: &[u8]) -> Result<Capture, String> {
    let mut files = if is_tar(packed) {
        entries(packed)?
    } else {
        entries(&gunzip(packed)?)?
    };
    let Some(Entry::File(manifest)) = files.0.remove(MANIFEST) else {
        return Err(format!(
            "not a capture: it holds no {MANIFEST}; if it is a copy of sys/ and proc/, unpack it and name the directory"
        ));
    };
    let manifest = parse_manifest(&manifest).map_err(|why| format!("{MANIFEST}: {why}"))?;
    for (name, number) in manifest.unreadable {
        files.0.insert(inside(&name)?, Entry::Unreadable(number));
    }
    let pair = |(a, b, count): &(String, String, u32)| Ok((a.parse()?, b.parse()?, *count));
    let nvlinks = Result::<_, String>::from_iter(manifest.nvlinks.iter().map(pair))?;
    Ok(Capture {
        files,
        nvlinks,
        nvidia_peers: manifest.nvidia_peers,
        rules: manifest.rules,
    })
}

fn gunzip(packed: &[u8]) -> Result<Vec<u8>, String> {
    let mut tar = Vec::new();
    // Reading to the end also checks gzip's checksum.
    MultiGzDecoder::new(packed)
        .take(UNPACKED_BYTES as u64 + 1)
        .read_to_end(&mut tar)
        .map_err(damaged)?;
    if tar.len() > UNPACKED_BYTES {
        return Err(format!(
            "the capture unpacks past the limit of {} MiB",
            UNPACKED_BYTES >> 20
        ));
    }
    if is_tar(&tar) {
        Ok(tar)
    } else {
        Err("not a capture, but some other gzipped file; unpack it first".into())
    }
}

fn parse_manifest(bytes: &[u8]) -> Result<Manifest, String> {
    // The version comes first: another format may give the other keys another shape.
    let json: serde_json::Value =
        serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    match json["format"].as_u64() {
        Some(FORMAT) => serde_json::from_value(json).map_err(|error| error.to_string()),
        Some(other) => Err(format!(
            "format {other} is not known; this release reads format {FORMAT}"
        )),
        None => Err("it names no format".into()),
    }
}

fn entries(tar: &[u8]) -> Result<Snapshot, String> {
    let mut files = Snapshot::default();
    let mut end = 0;
    for member in tar::Archive::new(tar).entries().map_err(damaged)? {
        let mut member = member.map_err(damaged)?;
        end = member.raw_file_position().saturating_add(member.size());
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let target =
            String::from_utf8_lossy(&member.link_name_bytes().unwrap_or_default()).into_owned();
        let refuse = |why: &str| Err(refusal(&name, why));
        if target.len() > PATH_BYTES {
            return refuse(&format!("is a link of over {PATH_BYTES} bytes"));
        }
        let path = inside(&name)?;
        let entry = match member.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => Entry::Directory,
            EntryType::Symlink if snapshot::stays_inside(&path, &target) => Entry::Link(target),
            EntryType::Symlink => return refuse("is a link that leads outside it"),
            EntryType::Regular => {
                let mut bytes = Vec::new();
                member.read_to_end(&mut bytes).map_err(damaged)?;
                Entry::File(bytes)
            }
            _ => return refuse("is not a file, a directory or a symbolic link"),
        };
        files.0.insert(path, entry);
    }
    // A tar that is cut between two entries differs from a whole one only by its last, empty block.
    if (tar.len() as u64).saturating_sub(end) >= 512 {
        Ok(files)
    } else {
        Err(damaged(io::ErrorKind::UnexpectedEof.into()))
    }
}

/// An entry's name as a plain path from the capture's root. A name that could lead outside the capture is refused.
fn inside(name: &str) -> Result<String, String> {
    let parts: Vec<&str> = name
        .split('/')
        .filter(|part| !["", "."].contains(part))
        .collect();
    if name.starts_with('/') || parts.contains(&"..") {
        return Err(refusal(name, "lies outside it"));
    }
    if name.len() > PATH_BYTES {
        return Err(refusal(
            name,
            &format!("has a name of over {PATH_BYTES} bytes"),
        ));
    }
    Ok(parts.join("/"))
}

fn refusal(name: &str, why: &str) -> String {
    format!("the capture's entry {} {why}", quoted(name))
}

fn damaged(error: io::Error) -> String {
    format!(
        "the capture is cut short or damaged: {}",
        quoted(&error.to_string())
    )
}

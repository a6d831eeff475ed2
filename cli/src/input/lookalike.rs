//! Files that people mistake for a description of a machine. They are recognised for the error message, and never
//! parsed.

use super::xml;

const CAPTURE: &str = "run `gpu-affinity capture FILE.tar.gz` on that machine, or `lstopo --whole-io --whole-system FILE.xml`, and name that file";
const UNPACK: &str = "unpack it, and name the capture, the lstopo export or the directory with sys/ and proc/ that it holds";

/// A kind of file that `--node` does not take.
#[derive(Debug, Clone, Copy)]
pub struct Lookalike {
    /// What it is.
    pub what: &'static str,
    /// What to do instead of giving it to `--node`.
    pub remedy: &'static str,
}

/// Binary files, recognised by their first bytes. Each row also has the name of the kind, and the remedy.
const BINARY: [(&[&[u8]], &str, &str); 2] = [
    (
        &[b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"],
        "a compressed archive",
        UNPACK,
    ),
    (
        &[b"\x89PNG", b"%PDF", b"\xff\xd8\xff"],
        "a picture",
        CAPTURE,
    ),
];

/// Text files, recognised by any one of their phrases, since people often paste only a part. The first match
/// counts.
#[rustfmt::skip]
const TEXT: [(&[&str], &str, &str); 13] = [
    (&["<html"], "a web page", "download the raw file that it shows"),
    (&["<svg"], "a picture", CAPTURE),
    (&["<system"], "an NCCL topology file", "it only corrects a machine, so turn it into TOML with `gpu-affinity import FILE`, and give that to --config"),
    (&["CPU Affinity", "\tGPU0", "NV# "], "the text of `nvidia-smi topo -m`", CAPTURE),
    (&["NVIDIA-SMI", "NVSMI LOG", "<nvidia_smi_log", "(UUID: GPU-"], "the output of `nvidia-smi`", CAPTURE),
    (&["ROCm System Management", "ROCm SMI", "between two GPUs", "(Topology) Numa"], "the text of `rocm-smi`", CAPTURE),
    (&["AMD-SMI", "ACCESS TABLE", "LINK TYPE TABLE"], "the text of `amd-smi`", CAPTURE),
    (&[" L#0", "Machine ("], "the text of `lstopo`, not its XML", CAPTURE),
    (&["node distances:", "node 0 cpus:"], "the text of `numactl --hardware`", CAPTURE),
    (&["Thread(s) per core"], "the text of `lscpu`", CAPTURE),
    (&["Host bridge", "3D controller", "-[0000:"], "the text of `lspci`", CAPTURE),
    (&["\"gpus\":"], "a command's JSON output", CAPTURE),
    (&["[devices", "[nic", "[prolog"], "a site's TOML", "give it to --config"),
];

/// What a file is, if it is of a known kind. Call this only for a file that could not be read as a machine.
pub fn recognise(bytes: &[u8]) -> Option<Lookalike> {
    let binary = BINARY
        .iter()
        .find(|(starts, ..)| starts.iter().any(|start| bytes.starts_with(start)));
    if let Some(&(_, what, remedy)) = binary {
        return Some(Lookalike { what, remedy });
    }
    let text = xml::decode(bytes);
    let &(_, what, remedy) = TEXT
        .iter()
        .find(|(marks, ..)| marks.iter().any(|mark| text.contains(mark)))?;
    Some(Lookalike { what, remedy })
}

/// Why a file that is neither a capture nor an export is of no use to `--node`.
pub fn refusal(bytes: &[u8]) -> String {
    match recognise(bytes) {
        Some(Lookalike { what, remedy }) => {
            format!("not a capture or an lstopo export, but {what}; {remedy}")
        }
        None => format!("not a capture or an lstopo export; {CAPTURE}"),
    }
}

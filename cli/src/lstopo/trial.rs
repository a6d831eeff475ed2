//! A trial run of hwloc in a child process. On XML that is well formed but inconsistent, hwloc
//! aborts or faults where it should return an error.

use std::io::{self, Write};
use std::process::{Command, Stdio};

use crate::outcome::Failure;

/// The hidden subcommand that runs [`serve`].
pub const COMMAND: &str = "try-lstopo-xml";

/// Fails if hwloc does not survive the XML, or refuses it.
pub(super) fn run(xml: &str) -> Result<(), String> {
    let attempt = || {
        let mut child = Command::new(std::env::current_exe()?)
            .arg(COMMAND)
            .env("HWLOC_XML_VERBOSE", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        // The child reads all its input before it writes, so neither waits for the other.
        child
            .stdin
            .take()
            .map(|mut input| input.write_all(xml.as_bytes()))
            .transpose()?;
        child.wait_with_output()
    };
    let output =
        attempt().map_err(|error: io::Error| format!("cannot start hwloc on it: {error}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    // The last line is this program's. If hwloc wrote before it, its first line has the reason.
    let mut lines = said
        .lines()
        .map(|line| line.trim_start_matches("gpu-affinity: "));
    let said: Vec<String> = [lines.next_back(), lines.next()]
        .into_iter()
        .flatten()
        .map(|line| format!("{:.200}", line.replace(char::is_control, " ")))
        .collect();
    match output.status.code() {
        Some(0) => Ok(()),
        Some(2) => Err(said.join(": ")),
        _ => Err(
            "hwloc crashes on it, so its objects are inconsistent; export it again with lstopo"
                .into(),
        ),
    }
}

/// The child's side: loads the XML on stdin.
pub fn serve() -> Result<(), Failure> {
    let xml = io::read_to_string(io::stdin()).map_err(Failure::input)?;
    super::load(&xml).map(drop).map_err(Failure::input)
}

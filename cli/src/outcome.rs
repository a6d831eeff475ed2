//! How a command ends: its output and its exit code.

use std::fmt::Display;
use std::io::{self, Write};

/// Why a command does not exit 0.
#[derive(Debug)]
pub struct Failure {
    /// The exit code.
    pub code: u8,
    /// For stderr. Empty if the command's output has said it all.
    pub message: String,
}

impl Failure {
    /// Exit 1: refused, or not local.
    pub fn refused(message: impl Display) -> Self {
        Self {
            code: 1,
            message: message.to_string(),
        }
    }

    /// Exit 2: bad input.
    pub fn input(message: impl Display) -> Self {
        Self {
            code: 2,
            message: message.to_string(),
        }
    }
}

/// Writes to stdout in one piece, so that the lines of several tasks do not mix.
pub fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        // The reader, such as `head`, has what it wanted.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::input(format!("stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes to stderr, each line under the program's name.
pub fn tell(message: &str) {
    let text = gpu_affinity_core::report::signed(message);
    // With stderr closed there is nobody to tell.
    let _ = io::stderr().write_all(text.as_bytes());
}

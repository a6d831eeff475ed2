//! How a command ends: its output and its exit code.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use gpu_affinity_core::sys::printable;

/// Why a command does not exit 0.
#[derive(Debug)]
pub struct Failure {
    /// The exit code.
    pub code: u8,
    /// The message for stderr. It is empty if the command's output has already given the reason.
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
    print_styled(&escape_controls(text))
}

/// Like [`print`], for text with colours. The caller has made each of its parts [`printable`].
pub fn print_styled(text: &str) -> Result<(), Failure> {
    ignore_broken_pipe(io::stdout().lock().write_all(text.as_bytes()))
}

/// Like [`print`], for output that is too large to hold. Each write must be of whole characters.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    // The buffer never splits one of its writes.
    let mut stdout = BufWriter::with_capacity(1 << 16, Escaping(io::stdout().lock()));
    ignore_broken_pipe(write(&mut stdout).and_then(|()| stdout.flush()))
}

fn ignore_broken_pipe(written: io::Result<()>) -> Result<(), Failure> {
    match written {
        // The reader, such as `head`, has what it wanted.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::input(format!("stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// A writer that passes all text through [`escape_controls`].
struct Escaping<W>(W);

impl<W: Write> Write for Escaping<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        self.0.write_all(escape_controls(&text).as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Writes to stderr, each line under the program's name.
pub fn print_stderr(message: &str) {
    let text = gpu_affinity_core::place::report::with_prefix(&escape_controls(message));
    // With stderr closed there is nobody to tell.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Escapes each character that could control a terminal, except newlines and tabs. The escapes are JSON's, so a
/// JSON document keeps its values.
fn escape_controls(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| matches!(c, ' '..='~' | '\n' | '\t');
    if text.bytes().all(|byte| is_plain(byte.into())) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_plain(c) || printable(c.encode_utf8(&mut [0; 4])).starts_with(c) {
            escaped.push(c);
        } else {
            escaped += &format!("\\u{:04x}", u32::from(c));
        }
    }
    escaped.into()
}

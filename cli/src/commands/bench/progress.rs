//! A progress bar on stderr, if that is a terminal.
//!
//! A crate for this would link the maths library, which every command would then wait to load.

use std::io::{self, IsTerminal, Write};

/// Its line is cleared when it is dropped.
#[derive(Debug, Default)]
pub struct Progress {
    pub done: u64,
    pub all: u64,
}

impl Progress {
    pub fn show(&self, doing: &str) {
        let percent = (100 * self.done).checked_div(self.all).unwrap_or(0);
        let bar = "#".repeat(percent.min(100) as usize / 5);
        replace_line(&format!("[{bar:20}] {percent:3}% {doing}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        replace_line("");
    }
}

fn replace_line(text: &str) {
    let mut stderr = io::stderr();
    if stderr.is_terminal() {
        // With stderr closed there is nobody to tell.
        let _ = write!(stderr, "\r{:60}\r{text:.60}", "");
    }
}

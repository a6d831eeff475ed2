//! What the harness and the guest's agent say to each other, one JSON value a line.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The most bytes kept of each output stream.
pub const OUTPUT_CAP: u64 = 1 << 20;
/// The status of a script that ran past its limit, as `timeout` has it.
pub const TIMED_OUT: i32 = 124;

/// An account in the guest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum User {
    /// The admin, and SlurmUser.
    Root,
    /// The ordinary user.
    Alice,
    /// A second ordinary user.
    Bob,
}

/// One order to the agent. Each is answered with an [`Output`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Run a bash script in the user's home directory.
    Run {
        /// As whom.
        user: User,
        /// The script.
        script: String,
        /// Its time limit.
        seconds: u64,
    },
    /// Copy a file.
    Put {
        /// A path in the shared directory.
        from: String,
        /// Where it goes.
        to: String,
        /// Its permission bits.
        mode: u32,
    },
}

/// How a script ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Output {
    /// Its exit status, or 128 plus its signal, or [`TIMED_OUT`].
    pub status: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// How long it ran, by the guest's clock.
    pub elapsed: Duration,
}

impl Output {
    /// Panics, showing the output, unless the status is 0.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.status == 0, "{self}");
        self
    }

    /// Standard output, less the probe's lines.
    pub fn text(&self) -> String {
        let lines = self
            .stdout
            .lines()
            .filter(|line| !line.contains(crate::task::MARK));
        lines.map(|line| format!("{line}\n")).collect()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "exit status {} after {:.1?}", self.status, self.elapsed)?;
        write!(
            f,
            "--- stdout\n{:.4000}--- stderr\n{:.4000}",
            self.text(),
            self.stderr
        )?;
        self.tasks()
            .iter()
            .try_for_each(|task| writeln!(f, "--- {task}"))
    }
}

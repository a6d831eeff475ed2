//! Lists the processes that may belong to the step.

use std::fs;
use std::path::PathBuf;

use gpu_affinity_core::sys::{Directory, Pid, process};

/// Where the list comes from.
pub enum Members {
    /// The step's cgroup, which also holds the processes that have left their parents.
    Cgroup(PathBuf),
    /// All of `/proc`, where Slurm makes no cgroup. Only the tasks' descendants belong to the step.
    Proc {
        /// The kernel's newest process number, at the last two rounds.
        newest: [Option<String>; 2],
    },
}

impl Members {
    /// The step's cgroup, if it has one and the tasks are there.
    pub fn find(directory: Option<PathBuf>, tasks: &[Pid]) -> Self {
        let holds_a_task = |directory: &PathBuf| {
            let listed = process::by_cgroup(directory).concat();
            tasks.iter().any(|task| listed.contains(task))
        };
        match directory {
            Some(directory) if holds_a_task(&directory) => Self::Cgroup(directory),
            _ => Self::Proc {
                newest: [None, None],
            },
        }
    }

    /// Whether every process listed belongs to the step.
    pub fn is_exact(&self) -> bool {
        matches!(self, Self::Cgroup(_))
    }

    /// The processes, by cgroup. On cgroup v2 each task has its own. `None` if none can be new.
    pub fn list(&mut self) -> Option<Vec<Vec<Pid>>> {
        let newest = match self {
            Self::Cgroup(directory) => return Some(process::by_cgroup(directory)),
            Self::Proc { newest } => newest,
        };
        // A process gets its number a moment before it shows in `/proc`. So the newest number has to be
        // unchanged for two rounds.
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let now = load.split_whitespace().last().map(str::to_owned);
        if now.is_some() && newest.iter().all(|earlier| *earlier == now) {
            return None;
        }
        *newest = [newest[1].take(), now];
        Some(vec![process::all(&Directory::live())])
    }
}

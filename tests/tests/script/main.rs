//! The search of a step's command: the kinds of scripts as people write them, and its limits.

mod fuzz;
mod kinds;
mod searching;
#[path = "../planner/seeded.rs"]
mod seeded;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use gpu_affinity_core::script::{self, Command, CommandSigns, Entry, ScriptFiles};
use gpu_affinity_core::sys::Env;

/// Executable files in memory, with a count of what is asked of them.
#[derive(Default)]
struct Tree {
    files: BTreeMap<PathBuf, Vec<u8>>,
    lookups: Cell<usize>,
    bytes_read: Cell<usize>,
}

impl Tree {
    /// A relative name is in `/job`. Beside these, the `PATH` has a few binaries.
    fn new<T: AsRef<[u8]>>(files: &[(&str, T)]) -> Self {
        let binaries = "app bash sh env python python3 perl numactl taskset gmx mpirun nsys apptainer torchrun gpu-affinity timeout time stdbuf";
        let binary = |name| {
            (
                Path::new("/bin").join(name),
                b"\x7fELF\0 sched_setaffinity".to_vec(),
            )
        };
        let file =
            |(name, text): &(&str, T)| (Path::new("/job").join(name), text.as_ref().to_vec());
        Self {
            files: binaries
                .split(' ')
                .map(binary)
                .chain(files.iter().map(file))
                .collect(),
            ..Self::default()
        }
    }

    fn get(&self, path: &Path) -> Option<&Vec<u8>> {
        let mut plain = PathBuf::new();
        path.components().for_each(|part| match part {
            Component::ParentDir => drop(plain.pop()),
            other => plain.push(other),
        });
        self.files.get(&plain)
    }

    fn scan(&self, words: &[String]) -> CommandSigns {
        let pairs = [
            ("PATH", "/none:/bin"),
            ("HOME", "/home"),
            ("SLURM_SUBMIT_DIR", "/job"),
            // As bash exports functions.
            ("BASH_FUNC_bind%%", "() {  taskset -c 0-3 \"$@\"\n}"),
            (
                "BASH_FUNC_calls_bind%%",
                "() {  calls_bind;\n bind \"$@\"\n}",
            ),
        ];
        let env: Env = pairs
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let directory = Path::new("/job");
        script::scan(
            Command {
                words,
                directory,
                env: &env,
            },
            self,
        )
    }
}

impl ScriptFiles for Tree {
    fn entry(&self, path: &Path) -> Option<Entry> {
        self.lookups.set(self.lookups.get() + 1);
        let bytes = self.get(path)?.len() as u64;
        Some(Entry::File {
            bytes,
            is_executable: true,
        })
    }

    fn read(&self, path: &Path, bytes: usize) -> Option<Vec<u8>> {
        let text = self.get(path)?;
        let text = &text[..text.len().min(bytes)];
        self.bytes_read.set(self.bytes_read.get() + text.len());
        Some(text.to_vec())
    }
}

/// A command's words, of which the last may be in single quotes.
fn words(command: &str) -> Vec<String> {
    let (plain, quoted) = command.split_once(" '").unzip();
    let plain = plain.unwrap_or(command).split(' ');
    plain
        .chain(quoted.and_then(|it| it.strip_suffix('\'')))
        .map(Into::into)
        .collect()
}

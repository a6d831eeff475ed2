//! `gpu-affinity summary`: totals of the plugin's lines in slurmd's logs.

mod best_change;
mod filter;
mod gpu_time;
mod json;
mod line;
mod read;
mod rows;
mod scripts;
mod sums;
mod table;
mod text;
mod totals;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpu_affinity_core::sys::{counted, printable};

use crate::outcome::{Failure, print, print_stderr, stream};
use filter::Filter;
use read::End;
use totals::Totals;

const STDIN: &str = "-";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// slurmd logs, plain or gzipped [default: standard input, which is also `-`]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,

    #[command(flatten)]
    filter: Filter,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Reads every log, and prints the totals.
pub fn run(args: &Args) -> Result<(), Failure> {
    if args.logs.is_empty() && io::stdin().is_terminal() {
        return Err(Failure::input(
            "name the slurmd logs, or pipe them in: gpu-affinity summary /var/log/slurm/slurmd.log*",
        ));
    }
    let stdin = [PathBuf::from(STDIN)];
    let logs = if args.logs.is_empty() {
        &stdin[..]
    } else {
        &args.logs
    };
    let mut totals = Totals::new(args.filter.clone());
    let mut seen = HashSet::new();
    for path in logs {
        let name = match path.to_string_lossy() {
            name if name == STDIN => "standard input".to_owned(),
            name => printable(&name),
        };
        match add(path, &mut seen, &mut totals) {
            Ok(End::Whole) => {}
            Ok(End::Damaged(why)) => print_stderr(&format!(
                "{name}: the gzip data is damaged or cut short ({why}); the lines before that are counted"
            )),
            Err(error) => return Err(Failure::input(format!("{name}: {error}"))),
        }
    }
    totals.finish();
    if totals.undated_lines > 0 {
        print_stderr(&format!(
            "--since left out {} without a date such as 2026-01-05T10:00:00; for the journal, use `journalctl -o short-iso`",
            counted(totals.undated_lines, "line")
        ));
    }
    if args.json {
        stream(|output| json::write(&totals, output))
    } else {
        print(&text::report(&totals))
    }
}

fn add(path: &Path, seen: &mut HashSet<(u64, u64)>, totals: &mut Totals) -> io::Result<End> {
    if path == Path::new(STDIN) {
        return read::log(io::stdin().lock(), totals);
    }
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(io::Error::other("it is a directory; name the logs in it"));
    }
    // Two shell patterns, or a link, may name the same file. It is counted once.
    if metadata.is_file() && !seen.insert((metadata.dev(), metadata.ino())) {
        return Ok(End::Whole);
    }
    read::log(file, totals)
}

//! `probe [LABEL [SECONDS]]`: run as a task, prints what the kernel says of it, then sleeps.
//!
//! srun interleaves lines of over 1,024 bytes, so the record is cut into shorter lines that each
//! begin `@probe PID`. Fields are `key=value`, separated by tabs.

use std::io::Write;
use std::time::Duration;
use std::{env, fs, process, thread};

use rustix::fs::{Access, access};

const LINE: usize = 900;

fn main() -> std::io::Result<()> {
    let status = fs::read_to_string("/proc/self/status")?;
    let cpus = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let maps = fs::read_to_string("/proc/self/numa_maps")?;
    let stack = maps
        .lines()
        .find_map(|line| line.split_once(" stack")?.0.split_once(' '));
    let mut fields = vec![
        format!("label={}", env::args().nth(1).unwrap_or_default()),
        format!(
            "host={}",
            fs::read_to_string("/proc/sys/kernel/hostname")?.trim()
        ),
        format!("cpus={}", cpus.unwrap_or_default().trim()),
        format!("memory={}", stack.unwrap_or_default().1),
        format!("pages={}", page_nodes(&maps).join(",")),
        format!("devices={}", openable_devices().join(",")),
    ];
    fields.extend(env::vars_os().map(|(name, value)| {
        let field = format!("env.{}={}", name.display(), value.display());
        field
            .replace(['\t', '\n'], " ")
            .chars()
            .take(LINE)
            .collect()
    }));

    let mut lines: Vec<String> = Vec::new();
    for field in fields {
        match lines.last_mut() {
            Some(line) if line.len() + field.len() < LINE => *line += &format!("\t{field}"),
            _ => lines.push(format!("@probe {}\t{field}", process::id())),
        }
    }
    for line in lines {
        std::io::stdout().write_all((line + "\n").as_bytes())?;
    }
    let seconds = env::args().nth(2).and_then(|text| text.parse().ok());
    thread::sleep(Duration::from_secs_f64(seconds.unwrap_or(0.0)));
    Ok(())
}

/// The NUMA nodes of its heap's pages, which it has touched itself.
fn page_nodes(maps: &str) -> Vec<&str> {
    let heap = maps.lines().filter(|line| line.contains(" heap "));
    let counts = heap.flat_map(|line| line.split(' '));
    counts
        .filter_map(|count| Some(count.strip_prefix('N')?.split_once('=')?.0))
        .collect()
}

fn openable_devices() -> Vec<String> {
    let entries = ["/dev", "/dev/dri"]
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    entries
        .map(|entry| entry.path().display().to_string())
        .filter(|path| path.starts_with("/dev/nvidia") || path.starts_with("/dev/dri/renderD"))
        .filter(|path| access(path, Access::READ_OK | Access::WRITE_OK).is_ok())
        .collect()
}

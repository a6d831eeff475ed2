//! What `/proc` says of one process.
#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use crate::sys::cpuset::CpuSet;
use crate::sys::env::Env;
use crate::sys::files::Files;

/// A process's or a thread's number.
pub type Pid = i32;

/// Linux gives a new program at most 6 MiB of arguments and variables together.
const STRINGS_BYTES: usize = 6 << 20;
/// Enough for half a million mappings.
const MAPS_BYTES: usize = 64 << 20;

/// A process at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Process {
    /// Its number.
    pub pid: Pid,
    /// Its parent's number.
    pub parent: Pid,
    /// The first 15 bytes of its program's name, which is the user's text.
    pub name: String,
    /// Whether it has ended, and only waits to be reaped.
    pub has_ended: bool,
    /// When it started, in clock ticks since boot. It tells apart two processes that had the same number.
    pub started: u64,
    /// The size of its address space.
    pub mapped_bytes: u64,
    /// Where its code, arguments and variables lie, which changes when it calls `exec`.
    pub image: [u64; 4],
}

impl Process {
    /// `None` if the process is gone.
    pub fn read(files: &dyn Files, pid: Pid) -> Option<Self> {
        // The process's own `stat` adds up all its threads, which is slow where there are many.
        let stat = files
            .read(&format!("proc/{pid}/task/{pid}/stat"), 2048)
            .ok()?;
        Self::parse(pid, &String::from_utf8_lossy(&stat))
    }

    fn parse(pid: Pid, stat: &str) -> Option<Self> {
        let stat = Stat::parse(stat)?;
        let field = |number| stat.field(number);
        Some(Self {
            pid,
            parent: field(4)?.try_into().ok()?,
            name: stat.name.to_owned(),
            has_ended: matches!(stat.state(), "Z" | "X") && field(20)? <= 1,
            started: field(22)?,
            mapped_bytes: field(23)?,
            image: [field(26)?, field(48)?, field(50)?, field(51)?],
        })
    }
}

/// A thread at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Thread {
    /// Whether it is on a CPU, or waits for one.
    pub is_runnable: bool,
    /// Whether a real-time or deadline policy schedules it.
    pub is_real_time: bool,
    /// The CPU on which it last ran.
    pub cpu: u32,
    /// The clock ticks for which it has run.
    pub ticks: u64,
    /// When it started, in clock ticks since boot.
    pub started: u64,
}

impl Thread {
    /// `None` if it is gone.
    pub fn read(files: &dyn Files, pid: Pid, thread: Pid) -> Option<Self> {
        let text = files.text(&format!("proc/{pid}/task/{thread}/stat")).ok()?;
        let stat = Stat::parse(&text)?;
        let policy = i32::try_from(stat.field(41)?).ok()?;
        Some(Self {
            is_runnable: stat.state() == "R",
            is_real_time: [libc::SCHED_FIFO, libc::SCHED_RR, libc::SCHED_DEADLINE]
                .contains(&policy),
            cpu: stat.field(39)?.try_into().ok()?,
            ticks: stat.ticks()?,
            started: stat.field(22)?,
        })
    }
}

/// The text of a `stat` file.
struct Stat<'a> {
    name: &'a str,
    /// The fields after the name, which may itself hold spaces and brackets.
    rest: Vec<&'a str>,
}

impl<'a> Stat<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let rest = rest.split_ascii_whitespace().collect();
        Some(Self { name, rest })
    }

    fn state(&self) -> &str {
        self.rest.first().unwrap_or(&"")
    }

    /// A field by its number in proc_pid_stat(5).
    fn field(&self, number: usize) -> Option<u64> {
        self.rest.get(number - 3)?.parse().ok()
    }

    /// The clock ticks spent in the program and in the kernel.
    fn ticks(&self) -> Option<u64> {
        Some(self.field(14)? + self.field(15)?)
    }
}

/// The seconds that all a process's threads have run, with those that have ended.
pub fn cpu_seconds(files: &dyn Files, pid: Pid) -> Option<f64> {
    let text = files.text(&format!("proc/{pid}/stat")).ok()?;
    let ticks = Stat::parse(&text)?.ticks()?;
    Some(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// The NUMA nodes that a process's memory policy names. Empty if it has none, or if that is unknown.
pub fn policy_nodes(files: &dyn Files, pid: Pid) -> CpuSet {
    // The first mapping is the program's, which has the process's policy. Other mappings may have their own,
    // as one that CUDA makes does. A short read also spares the kernel a walk of all the page tables.
    let start = files.read(&format!("proc/{pid}/numa_maps"), 64);
    let text = String::from_utf8_lossy(&start.unwrap_or_default()).into_owned();
    let policy = text.split(['\n', '/']).next().unwrap_or("");
    let nodes = policy
        .split_once(':')
        .and_then(|(_, rest)| rest.split(' ').next());
    nodes.and_then(|list| list.parse().ok()).unwrap_or_default()
}

/// Every process that `/proc` shows.
pub fn all(files: &dyn Files) -> Vec<Pid> {
    let names = files.list("proc").unwrap_or_default();
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

/// Whether a process has loaded a library whose file's name begins so.
pub fn has_mapped(files: &dyn Files, pid: Pid, library: &str) -> bool {
    let maps = files
        .read(&format!("proc/{pid}/maps"), MAPS_BYTES)
        .unwrap_or_default();
    String::from_utf8_lossy(&maps).contains(&format!("/{library}"))
}

/// The addresses of each of a process's mappings.
pub fn address_ranges(files: &dyn Files, pid: Pid) -> io::Result<Vec<Range<usize>>> {
    let maps = files.read(&format!("proc/{pid}/maps"), MAPS_BYTES)?;
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    Ok(String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(range)
        .collect())
}

/// The variables that a process's program started with, of those whose names are `wanted`. They
/// cannot be read before a task's `exec`, nor in another user's or a setuid program.
pub fn variables(files: &dyn Files, pid: Pid, wanted: impl Fn(&str) -> bool) -> io::Result<Env> {
    let bytes = files.read(&format!("proc/{pid}/environ"), STRINGS_BYTES)?;
    let pair = |entry: &[u8]| {
        let equals = entry.iter().position(|&byte| byte == b'=')?;
        let name = str::from_utf8(&entry[..equals])
            .ok()
            .filter(|name| wanted(name))?;
        let value = String::from_utf8_lossy(&entry[equals + 1..]);
        Some((name.to_owned(), value.into_owned()))
    };
    let mut env = Env::new();
    let mut rest = &bytes[..];
    while let Ok(entry) = CStr::from_bytes_until_nul(rest) {
        rest = &rest[entry.count_bytes() + 1..];
        // Of two entries with one name, libc takes the first.
        if let Some((name, value)) = pair(entry.to_bytes()) {
            env.entry(name).or_insert(value);
        }
    }
    Ok(env)
}

/// A process's command line, as far as its first 64 KiB. Empty if it cannot be read.
pub fn arguments(files: &dyn Files, pid: Pid) -> Vec<String> {
    let bytes = files.read(&format!("proc/{pid}/cmdline"), 1 << 16);
    let bytes = bytes.unwrap_or_default();
    let words = String::from_utf8_lossy(&bytes);
    words.split_terminator('\0').map(str::to_owned).collect()
}

/// A process's threads. Empty if it is gone.
pub fn threads(files: &dyn Files, pid: Pid) -> Vec<Pid> {
    let names = files.list(&format!("proc/{pid}/task")).unwrap_or_default();
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

/// The path of a process's program. An upgrade may have replaced the file since.
pub fn program(files: &dyn Files, pid: Pid) -> Option<String> {
    let link = files.link(&format!("proc/{pid}/exe")).ok()?;
    Some(link.trim_end_matches(" (deleted)").into())
}

/// The first word of a line of a thread's `status`, such as `Uid`, `VmRSS` or `Cpus_allowed_list`.
pub fn status<T: std::str::FromStr>(
    files: &dyn Files,
    pid: Pid,
    thread: Pid,
    name: &str,
) -> Option<T> {
    let text = files
        .text(&format!("proc/{pid}/task/{thread}/status"))
        .ok()?;
    let value = (text.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

/// A descriptor that stands for a process whatever becomes of its number. It needs Linux 5.3.
pub fn open(pid: Pid) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

/// Sleeps until a process ends, or for `limit`. Before Linux 5.3 it always sleeps for `limit`.
pub fn sleep_while_alive(pid: Pid, limit: Duration) {
    match (open(pid), limit.try_into()) {
        (Ok(process), Ok(limit)) => {
            let _ = poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&limit));
        }
        (Err(error), _) if error.raw_os_error() == Some(libc::ESRCH) => {}
        _ => thread::sleep(limit),
    }
}

/// Whether the process that [`open`] gave has ended.
pub fn has_ended(process: &OwnedFd) -> bool {
    let mut events = [PollFd::new(process, PollFlags::IN)];
    poll(&mut events, Some(&Default::default())).is_ok_and(|ready| ready > 0)
}

/// One line of `numa_maps`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mapping {
    /// Its first address.
    pub start: usize,
    /// Its memory policy: `default`, `prefer:0-1`, `bind:2`.
    pub policy: String,
    /// How many of its pages are anonymous.
    pub anonymous: u64,
    /// Whether it is shared memory with no file, as CUDA's pinned buffers are.
    pub is_shared: bool,
    /// Whether its pages belong to hugetlbfs.
    pub is_huge: bool,
    /// The size of one page.
    pub page_kib: u64,
    /// Each NUMA node's number, and how many of the pages are there.
    pub pages: Vec<(u32, u64)>,
}

impl Mapping {
    /// A process's mappings that have anonymous pages. The kernel walks its page tables for this,
    /// and holds its memory lock for reading.
    pub fn read_all(files: &dyn Files, pid: Pid) -> Option<Vec<Self>> {
        let maps = files
            .read(&format!("proc/{pid}/numa_maps"), MAPS_BYTES)
            .ok()?;
        let text = String::from_utf8_lossy(&maps);
        (maps.len() < MAPS_BYTES).then(|| text.lines().filter_map(Self::parse).collect())
    }

    /// `None` if the line has no anonymous page, private or shared.
    pub fn parse(line: &str) -> Option<Self> {
        let line = line.replacen("prefer (many)", "prefer", 1);
        let words: Vec<&str> = line.split(' ').collect();
        let number = |key| (words.iter()).find_map(|word| word.strip_prefix(key)?.parse().ok());
        let on_numa = |word: &&str| {
            let (numa, pages) = word.strip_prefix('N')?.split_once('=')?;
            numa.parse().ok().zip(pages.parse().ok())
        };
        let is_shared = words.contains(&r"file=/dev/zero\040(deleted)");
        let anonymous = match number("anon=") {
            Some(count) => count,
            None if is_shared => 0,
            None => return None,
        };
        Some(Self {
            anonymous,
            is_shared,
            start: usize::from_str_radix(words[0], 16).ok()?,
            policy: words.get(1)?.to_string(),
            is_huge: words.contains(&"huge"),
            page_kib: number("kernelpagesize_kB=").unwrap_or(4),
            pages: words.iter().filter_map(on_numa).collect(),
        })
    }
}

/// Names a process's mount namespace. A container has one of its own.
pub fn mounts(files: &dyn Files, pid: Pid) -> Option<String> {
    files.link(&format!("proc/{pid}/ns/mnt")).ok()
}

/// Whether this process is in another PID namespace than the host's, as in a pod.
pub fn in_pid_namespace(files: &dyn Files) -> bool {
    // The kernel gives the first namespace this fixed number.
    let own = files.link("proc/self/ns/pid");
    own.is_ok_and(|name| name != "pid:[4026531836]")
}

/// The processes of a cgroup, and of each cgroup below it.
pub fn by_cgroup(directory: &Path) -> Vec<Vec<Pid>> {
    let text = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
    let mut found = vec![text.lines().filter_map(|pid| pid.parse().ok()).collect()];
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.extend(by_cgroup(&entry.path()));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::files::Directory;
    use crate::worker::fixture::Tree;

    #[test]
    fn this_process_reads_as_the_kernel_knows_it() {
        let pid = std::process::id() as Pid;
        let process = Process::read(&Directory::live(), pid).unwrap();
        assert_eq!(process.parent as u32, std::os::unix::process::parent_id());
        assert!(!process.has_ended && process.image.is_sorted() && process.image[0] > 0);
        assert!(threads(&Directory::live(), pid).contains(&pid));
        let own: Vec<String> = std::env::args().collect();
        assert_eq!(arguments(&Directory::live(), pid), own);
    }

    #[test]
    fn a_name_cannot_forge_the_fields() {
        let numbers: Vec<String> = (4..=52).map(|number| number.to_string()).collect();
        let process = Process::parse(7, &format!("7 (a) Z 1 (b) S {}\n", numbers.join(" ")));
        let process = process.unwrap();
        assert_eq!((process.name.as_str(), process.parent), ("a) Z 1 (b", 4));
        assert_eq!((process.started, process.image), (22, [26, 48, 50, 51]));
        assert_eq!(Process::parse(7, "7 (a)"), None);
    }

    #[test]
    fn a_memory_policy_is_read_from_the_first_mapping() {
        let tree = Tree::new();
        for (first_line, expected) in [
            ("00400000 default file=/a:1 mapped=32", ""),
            ("00400000 local\n7f00 bind:1 anon=1", ""),
            (
                "55d0c0400000 prefer (many):1,3 file=/usr/bin/python3",
                "1,3",
            ),
            ("55d0c0400000 bind=static:2 file=/usr/bin/python3", "2"),
            ("55d0c0400000 weighted interleave:0-3", "0-3"),
        ] {
            tree.file("proc/7/numa_maps", first_line);
            assert_eq!(policy_nodes(&tree.files(), 7).to_string(), expected);
        }
    }

    #[test]
    fn a_variable_is_found_behind_megabytes_of_others() {
        let tree = Tree::new();
        let filler = format!("X={}\0", "x".repeat(100_000)).repeat(40);
        let environ = [filler.as_bytes(), b"\xff=1\0A=first\0A=second\0B\0"].concat();
        tree.file("proc/7/environ", environ);
        let found = variables(&tree.files(), 7, |name| name != "X").unwrap();
        assert_eq!(found, Env::from([("A".into(), "first".into())]));
    }
}

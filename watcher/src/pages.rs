//! Moves a worker's pages after it, in a thread of its own.
//!
//! Pages go a few at a time, so that neither the worker nor the step's end waits for a long call.
//! The kernel leaves those that are pinned for a device or shared with another process.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::thread;

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::worker::process::Pid;

use crate::sys;

const PAGES_A_CALL: usize = 1024;
/// A mapping with fewer far pages than one in this many is not worth searching.
const SPARSEST: usize = 4096;

/// One process's move.
#[derive(Debug)]
pub struct Order {
    pub pid: Pid,
    /// The NUMA nodes to take pages from. None is a GPU's own memory.
    pub from: CpuSet,
    /// The NUMA node to put them on.
    pub to: u32,
    /// The NUMA nodes that the plugin made the task prefer, if it did. Any other policy was chosen.
    pub preferred: Option<CpuSet>,
}

/// Takes orders, and starts its thread with the first.
#[derive(Default)]
pub struct Mover(Option<Sender<Order>>);

impl Mover {
    pub fn order(&mut self, order: Order) {
        let sender = self.0.get_or_insert_with(|| {
            let (sender, orders) = mpsc::channel::<Order>();
            // An error means that the process has ended, or that the NUMA node is full.
            let work = move || orders.iter().for_each(|order| drop(carry_out(&order)));
            // At the job's limit of threads, pages stay where they are.
            drop(thread::Builder::new().spawn(work));
            sender
        });
        drop(sender.send(order));
    }
}

fn carry_out(order: &Order) -> io::Result<()> {
    let lines = |name| {
        let file = File::open(format!("/proc/{}/{name}", order.pid))?;
        let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        io::Result::Ok(lines.map(|line| String::from_utf8_lossy(&line).into_owned()))
    };
    let far: Vec<(usize, usize)> = lines("numa_maps")?
        .filter_map(|line| far_pages(&line, order))
        .collect();
    let with_far_pages = |line: String| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = address(start)?..address(end)?;
        let position = far
            .binary_search_by_key(&range.start, |(start, _)| *start)
            .ok()?;
        Some((range, far[position].1))
    };
    let mappings: Vec<_> = lines("maps")?.filter_map(with_far_pages).collect();
    mappings
        .into_iter()
        .try_for_each(|(range, count)| move_mapping(order, range, count))
}

fn move_mapping(order: &Order, range: Range<usize>, mut left: usize) -> io::Result<()> {
    let mut addresses = range.step_by(sys::page_bytes());
    if addresses.len() / SPARSEST > left {
        return Ok(());
    }
    while left > 0 && addresses.len() > 0 {
        let some: Vec<usize> = addresses.by_ref().take(PAGES_A_CALL).collect();
        let found = sys::move_pages(order.pid, &some, None)?;
        let is_far = |numa: i32| u32::try_from(numa).is_ok_and(|numa| order.from.contains(numa));
        let far = some.iter().zip(found).filter(|&(_, numa)| is_far(numa));
        let far: Vec<usize> = far.map(|(&address, _)| address).collect();
        if !far.is_empty() {
            sys::move_pages(order.pid, &far, Some(order.to))?;
        }
        left = left.saturating_sub(far.len());
    }
    Ok(())
}

fn address(text: &str) -> Option<usize> {
    usize::from_str_radix(text, 16).ok()
}

/// From a line of `numa_maps`: where a mapping starts, and how many of its pages are to move.
fn far_pages(line: &str, order: &Order) -> Option<(usize, usize)> {
    let line = line.replacen("prefer (many)", "prefer", 1);
    let words: Vec<&str> = line.split(' ').collect();
    let is_unchosen = match words.get(1)?.split_once(':') {
        None => matches!(words[1], "default" | "local"),
        Some((kind, numa)) => kind == "prefer" && numa.parse().ok() == order.preferred,
    };
    let is_private = words.iter().any(|word| word.starts_with("anon=")) && !words.contains(&"huge");
    let far = words.iter().filter_map(|word| {
        let (numa, pages) = word.strip_prefix('N')?.split_once('=')?;
        order
            .from
            .contains(numa.parse().ok()?)
            .then(|| pages.parse::<usize>().ok())?
    });
    Some((address(words[0])?, far.sum())).filter(|&(_, far)| is_unchosen && is_private && far > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_far_pages_under_nobodys_policy_move() {
        let order = Order {
            pid: 7,
            from: "0-2".parse().unwrap(),
            to: 3,
            preferred: "0-1".parse().ok(),
        };
        for (line, expected) in [
            (
                "1000 default heap anon=9 dirty=9 N0=2 N1=3 N3=4 kernelpagesize_kB=4",
                Some(5),
            ),
            ("1000 local anon=9 N2=1 N10=8", Some(1)),
            ("1000 prefer (many):0-1 anon=9 N0=9", Some(9)),
            ("1000 prefer:0 anon=9 N0=9", None),
            ("1000 bind:0 anon=9 N0=9", None),
            ("1000 interleave:0-3 anon=9 N0=9", None),
            ("1000 default file=/lib/libc.so mapped=9 N0=9", None),
            ("1000 default file=/anon_hugepage huge anon=1 N0=1", None),
            ("1000 default anon=9 N3=9", None),
            ("1000", None),
        ] {
            let expected = expected.map(|pages| (0x1000, pages));
            assert_eq!(far_pages(line, &order), expected, "{line}");
        }
    }
}

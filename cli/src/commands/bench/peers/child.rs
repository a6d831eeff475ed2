//! The children that ask which pairs have peer access, and that copy between one pair.

use gpu_affinity_core::sys::Changes;
use gpu_affinity_core::sys::child::answer;
use serde::{Deserialize, Serialize};

use crate::commands::bench::runtime::{Api, Device, Result, Runtime, rate};

/// How often each direction is timed. The first copy also wakes the link, so the median is taken.
const ROUNDS: usize = 5;

/// The result of the copies in one direction.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Copied {
    pub gb_per_s: f64,
    /// The bytes that did not arrive as they were sent, over all rounds.
    pub wrong_bytes: usize,
}

/// Which of two GPUs makes a copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Access {
    /// The sender writes to the receiver's memory.
    Write,
    /// The receiver reads from the sender's memory.
    Read,
}

impl Access {
    pub const BOTH: [Self; 2] = [Self::Write, Self::Read];
}

/// A message from the child to its parent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// One more copy has ended.
    Progress,
    /// The number is the sender's position in the pair.
    Copied(Access, usize, Copied),
    /// The last event, with the error if there was one.
    Done(Option<String>),
}

/// One pair to copy between.
pub struct Request {
    pub api: Api,
    /// The changes to the environment that hide all but this pair from the runtime.
    pub changes: Changes,
    /// The addresses that the runtime gave for the two GPUs when it listed all devices.
    pub addresses: [String; 2],
    /// Whether each may reach the other's memory.
    pub offered: [bool; 2],
    pub bytes: usize,
}

/// For each pair of device numbers, whether each may reach the other's memory.
pub fn offers(api: Api, changes: &Changes, pairs: &[[usize; 2]]) -> Result<Vec<[bool; 2]>> {
    let runtime = Runtime::start(api, changes)?;
    let offer = |from, to| runtime.offers_peer_access(from, to);
    let both_ways = |&[a, b]: &[usize; 2]| Ok([offer(a, b)?, offer(b, a)?]);
    pairs.iter().map(both_ways).collect()
}

pub fn run(request: &Request) -> Result<()> {
    let runtime = Runtime::start(request.api, &request.changes)?;
    let listed = runtime.devices()?;
    if listed != request.addresses {
        let listed = listed.join(" ");
        return Err(format!(
            "under a mask of only this pair, the runtime lists {listed}"
        ));
    }
    let devices = [
        runtime.open(0, request.bytes)?,
        runtime.open(1, request.bytes)?,
    ];
    let copiers = Vec::from_iter((0..2).filter(|&it| request.offered[it]));
    for &own in &copiers {
        devices[own].enable_access_to(&devices[1 - own])?;
    }
    let pattern = Pattern::new(request.bytes);
    for access in Access::BOTH {
        for &own in &copiers {
            let sender = match access {
                Access::Write => own,
                Access::Read => 1 - own,
            };
            let copied = copy(
                &devices[own],
                &devices[sender],
                &devices[1 - sender],
                &pattern,
            )?;
            answer(&Event::Copied(access, sender, copied));
        }
    }
    Ok(())
}

/// The test data.
struct Pattern {
    /// Each 8-byte word differs from every other, so that misplaced data is detected.
    sent: Vec<u8>,
    /// What the receiver holds before each copy, so that lost data is detected too.
    opposite: Vec<u8>,
}

impl Pattern {
    fn new(bytes: usize) -> Self {
        let word = |index: u64| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
        let sent = Vec::from_iter((1..=bytes as u64 / 8).flat_map(word));
        let opposite = Vec::from_iter(sent.iter().map(|byte| !byte));
        Self { sent, opposite }
    }
}

fn copy(copier: &Device, from: &Device, to: &Device, pattern: &Pattern) -> Result<Copied> {
    let Pattern { sent, opposite } = pattern;
    from.write(sent)?;
    let mut rates = Vec::new();
    let mut wrong_bytes = 0;
    for _ in 0..ROUNDS {
        to.write(opposite)?;
        rates.push(rate(sent.len(), copier.time_peer_copy(from, to)?)?);
        let arrived = to.read()?;
        if arrived != *sent {
            wrong_bytes += arrived.iter().zip(sent).filter(|(a, b)| a != b).count();
        }
        answer(&Event::Progress);
    }
    rates.sort_by(f64::total_cmp);
    Ok(Copied {
        gb_per_s: (rates[ROUNDS / 2] * 10.0).round() / 10.0,
        wrong_bytes,
    })
}

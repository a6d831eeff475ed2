//! NVML's answer about peers, saved from one run of the prolog for the next.
//!
//! Without persistence mode NVML can take half a minute to start the GPUs, and the prolog has five
//! seconds. So the child that asks outlives the prolog, and saves the answer itself. It holds a lock
//! for as long as it lives, and no second child is started meanwhile.
//!
//! Only an answer that covers every GPU is saved. It holds until the next boot, until the driver binds
//! a GPU anew, as it does when it is reloaded, or until a GPU enters or leaves MIG.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use gpu_affinity_core::node::{DriverState, NvidiaPeers, PciAddress, PeersAnswer};
use gpu_affinity_core::sys::calls::exit_now;
use gpu_affinity_core::sys::child::{self, Child};
use gpu_affinity_core::sys::{Directory, Files, save};
use rustix::fs::{FlockOperation, flock};
use rustix::process::{set_parent_process_death_signal, setsid};
use serde::{Deserialize, Serialize};

use super::peers::{self, ask_in_this_process, failed, wait_for_answer};

const ANSWER_FILE: &str = "run/gpu-affinity/nvidia-peers";
const LOCK_FILE: &str = "run/gpu-affinity/nvidia-peers.lock";
/// A child that has had no answer for this long ends, so that a later run can try again, and so that
/// it does not keep the driver from being unloaded.
const CHILD_LIMIT: Duration = Duration::from_secs(600);
const STILL_WAITING: &str = "it is still starting, as it does without persistence mode, and a later run will have its answer";

#[derive(Serialize, Deserialize)]
struct Saved {
    driver: DriverState,
    peers: NvidiaPeers,
}

/// The saved answer, if there is one that still holds.
pub fn load(root: &Directory) -> Option<NvidiaPeers> {
    let saved: Saved = serde_json::from_str(&root.text(ANSWER_FILE).ok()?).ok()?;
    (saved.driver == DriverState::read(root)).then_some(saved.peers)
}

/// Whether an earlier run's child is still waiting for NVML.
pub fn is_being_asked(root: &Directory) -> bool {
    let lock = root.open(LOCK_FILE);
    lock.is_ok_and(|lock| flock(lock, FlockOperation::NonBlockingLockShared).is_err())
}

/// The saved answer about `gpus`, or else a new one if it comes by the deadline.
pub fn load_or_ask(root: &Directory, gpus: &[PciAddress], deadline: Instant) -> PeersAnswer {
    loop {
        // The lock is tried first, since a child saves its answer before it lets the lock go.
        let lock = try_lock(root);
        if let Some(peers) = load(root) {
            return Ok(peers);
        }
        let left = deadline.saturating_duration_since(Instant::now());
        match lock {
            Ok(Some(lock)) => return ask_and_save(root, gpus, lock, deadline),
            Ok(None) if left.is_zero() => return Err(failed(STILL_WAITING)),
            Ok(None) => thread::sleep(left.min(Duration::from_millis(20))),
            // Whoever cannot make the lock cannot save an answer either, and so leaves no child.
            Err(_) => return peers::ask(root, left),
        }
    }
}

/// `None` while another process has the lock. No other user can open the file, so none can hold the lock.
fn try_lock(root: &Directory) -> io::Result<Option<File>> {
    let path = root.0.join(LOCK_FILE);
    save::create_parent(&path)?;
    let mut options = File::options();
    let lock = options.append(true).create(true).mode(0o600).open(path)?;
    match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(Some(lock)),
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn ask_and_save(
    root: &Directory,
    gpus: &[PciAddress],
    lock: File,
    deadline: Instant,
) -> PeersAnswer {
    let work = || {
        outlive_parent();
        let driver = DriverState::read(root);
        let answer = ask_in_this_process(root);
        if let Ok(peers) = answer.clone()
            && peers.covers(gpus)
            && let Ok(text) = serde_json::to_string(&Saved { driver, peers })
        {
            // If this fails, the next run asks again.
            let _ = save::replace_file(&root.0.join(ANSWER_FILE), &text);
        }
        child::answer(&answer);
    };
    let mut child = Child::fork(&[lock.as_raw_fd()], work).map_err(failed)?;
    wait_for_answer(&mut child, deadline).unwrap_or_else(|| {
        // Dropping the handle would kill the child.
        mem::forget(child);
        Err(failed(STILL_WAITING))
    })
}

/// Slurm kills a prolog's process group when the prolog ends, so the child leaves the group too.
/// If a call here fails, the child only dies sooner.
fn outlive_parent() {
    let timer = thread::Builder::new().spawn(|| {
        thread::sleep(CHILD_LIMIT);
        exit_now(1);
    });
    if timer.is_ok() {
        let _ = set_parent_process_death_signal(None);
        let _ = setsid();
    }
}

//! Counts a batch script's time without that of the steps inside it.
//!
//! A script's line comes after its steps' lines, but rotated logs are often read newest first. So a
//! script is held back until many other jobs have been seen, or the logs end.

use std::hash::BuildHasher;
use std::mem;

use foldhash::HashMap;
use foldhash::fast::RandomState;

use super::line::{Job, Workers};
use super::rows::Rows;

/// A job is remembered until at least this many others have been seen after its last line.
pub const JOBS: usize = 50_000;

/// A batch script, or salloc's shell.
#[derive(Debug, Clone, Copy)]
pub struct Script {
    pub gpu_seconds: u64,
    pub workers: Workers,
    pub rows: Rows,
}

/// A job on one node: its id, and a hash of the node's name.
type JobOnNode = (u32, u64);

/// The GPU time of one job's steps on one node, and the script whose time includes theirs.
#[derive(Debug, Default)]
struct JobTime {
    gpu_seconds_of_steps: u64,
    script: Option<Script>,
}

/// The jobs seen lately, in two generations, so that memory stays bounded.
#[derive(Debug, Default)]
pub struct Scripts {
    newer: HashMap<JobOnNode, JobTime>,
    older: HashMap<JobOnNode, JobTime>,
    node_hasher: RandomState,
}

impl Scripts {
    pub fn note_step(&mut self, job: &Job, node: Option<&str>, gpu_seconds: u64) {
        let sum = &mut self.job_time(job, node).gpu_seconds_of_steps;
        *sum = sum.saturating_add(gpu_seconds);
    }

    pub fn hold(&mut self, job: &Job, node: Option<&str>, script: Script) {
        match &mut self.job_time(job, node).script {
            // The job was restarted.
            Some(held) => held.gpu_seconds = held.gpu_seconds.saturating_add(script.gpu_seconds),
            empty => *empty = Some(script),
        }
    }

    /// Forgets the older jobs if room is needed. Returns their scripts, each without the time of its steps.
    pub fn make_room(&mut self) -> Vec<Script> {
        if self.newer.len() < JOBS {
            return Vec::new();
        }
        mem::swap(&mut self.newer, &mut self.older);
        self.newer.drain().filter_map(without_steps).collect()
    }

    /// Forgets every job. Returns their scripts, each without the time of its steps.
    pub fn take_all(&mut self) -> Vec<Script> {
        let all = self.older.drain().chain(self.newer.drain());
        all.filter_map(without_steps).collect()
    }

    fn job_time(&mut self, job: &Job, node: Option<&str>) -> &mut JobTime {
        let key = (job.id, self.node_hasher.hash_one(node));
        let earlier = || self.older.remove(&key).unwrap_or_default();
        self.newer.entry(key).or_insert_with(earlier)
    }
}

fn without_steps((_, job): (JobOnNode, JobTime)) -> Option<Script> {
    let mut script = job.script?;
    script.gpu_seconds = script.gpu_seconds.saturating_sub(job.gpu_seconds_of_steps);
    Some(script)
}

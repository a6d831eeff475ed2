//! A small GPU process. Like a worker, it leaves a context on device 0 and works on the last device.

use std::time::{Duration, Instant};

use gpu_affinity_core::sys::child::answer;
use gpu_affinity_core::sys::{Changes, CpuSet, Directory, bind};
use serde::{Deserialize, Serialize};

use crate::commands::bench::runtime::{Api, Result, Runtime};
use crate::commands::jobs::residence::Memory;

/// The process copies for this long, and then sleeps for as long.
const TURN: Duration = Duration::from_millis(10);
const WORK_BYTES: usize = 256 << 20;
pub const PINNED_KIB: u64 = 64 << 10;

/// A message from the GPU process to the self-test.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The process has opened its GPUs.
    Ready(Started),
    /// The process has used its GPU once more, from this CPU.
    Worked(u32),
    Failed(String),
}

/// What the process found out while it started.
#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    pub driver_version: Option<i32>,
    /// By how many KiB the process's memory, as `jobs` counts it, grew when it allocated a pinned buffer.
    pub pinned_kib: Result<u64>,
}

/// Works until it is killed. The runtime starts on `cpus`.
pub fn run(api: Api, changes: &Changes, cpus: &CpuSet) -> Result<()> {
    bind::set_cpus(0, cpus).map_err(|why| why.to_string())?;
    let runtime = Runtime::start(api, changes)?;
    let last = runtime.devices()?.len() - 1;
    let _stray = if last > 0 {
        Some(runtime.open(0, 1)?)
    } else {
        None
    };
    let device = runtime.open(last, WORK_BYTES)?;
    let held = || {
        let memory = Memory::read(&Directory::live(), std::process::id() as i32);
        memory
            .map(|it| it.kib())
            .ok_or("the kernel has no numa_maps")
    };
    let pin = || {
        let before = held()?;
        device.allocate_pinned((PINNED_KIB << 10) as usize)?;
        Ok(held()?.saturating_sub(before))
    };
    // A runtime starts some of its threads at the first copy.
    let data = vec![1; 1 << 20];
    device.write(&data)?;
    answer(&Event::Ready(Started {
        driver_version: runtime.version().ok(),
        pinned_kib: pin(),
    }));
    loop {
        // This wakes the self-test, which can steer this process only while it is running.
        answer(&Event::Worked(rustix::thread::sched_getcpu() as u32));
        let start = Instant::now();
        while start.elapsed() < TURN {
            device.write(&data)?;
        }
        std::thread::sleep(TURN);
    }
}

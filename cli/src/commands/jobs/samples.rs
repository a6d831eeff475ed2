//! Where the jobs' threads run and how long they wait for CPUs, from a few looks over half a second.

use std::thread;
use std::time::{Duration, Instant};

use gpu_affinity_core::config::Within;
use gpu_affinity_core::node::Node;
use gpu_affinity_core::plan::NumaIndex;
use gpu_affinity_core::sys::process::{policy_nodes, status};
use gpu_affinity_core::sys::{Directory, Files, Pid};
use gpu_affinity_core::worker::driving::{RanLocal, ThreadSampler};
use gpu_affinity_core::worker::load::{CpuMeter, Meter};
use gpu_affinity_core::worker::steer::{GpuProcess, NearCpus, has_far_memory};

use super::rows::Row;
use super::scan::read_each;

const PAUSE: Duration = Duration::from_millis(100);
const LOOKS: u32 = 5;

/// One row, while it is measured.
struct Measurement<'a> {
    row: &'a mut Row,
    /// A meter for the row's process and for each of its descendants. They run from the first look to the last.
    meters: Vec<(Pid, Meter)>,
    /// A second meter for the row's own process. It is read after the first pause, to find the busiest threads
    /// early.
    early: Option<Meter>,
    threads: ThreadSampler,
    process: GpuProcess,
    ran: RanLocal,
}

impl Measurement<'_> {
    fn look(&mut self, files: &dyn Files) {
        let pid = self.row.pid;
        let busiest = self.early.as_ref().map_or(&[][..], Meter::busiest);
        let mask_of = |thread| status(files, pid, thread, "Cpus_allowed_list");
        self.process.threads = self.threads.look(files, pid, busiest, mask_of);
        for thread in &self.process.threads {
            // A thread that has been bound while it slept will run somewhere in its CPU mask.
            if thread.mask.contains(thread.state.cpu) {
                self.row.ran_on.insert(thread.state.cpu);
            } else {
                self.row.ran_on |= &thread.mask;
            }
        }
        self.ran += RanLocal::of(&self.process.threads, &self.process.near.all);
    }
}

/// Gives each row its load, where its driving threads ran, and what keeps them from being steered.
pub fn measure(files: &Directory, node: &Node, within: Within, rows: Vec<&mut Row>) {
    let pids = rows.iter().map(|row| row.pid).collect();
    let policies = read_each(files, pids, |files, pid| Some(policy_nodes(files, pid)));
    let machine = NumaIndex::new(node);
    let clock = Instant::now();
    let mut cpus = CpuMeter::default();
    cpus.advance(files);
    let mut measurements = Vec::new();
    for row in rows {
        let start = |pid| Meter::start(files, pid, clock.elapsed());
        let meters = Vec::from_iter(
            row.family
                .iter()
                .filter_map(|&pid| Some((pid, start(pid)?))),
        );
        let near = NearCpus::of(node, &machine, &row.gpus, within);
        let named = policies.get(&row.pid);
        let mut measurement = Measurement {
            early: meters
                .iter()
                .find(|it| it.0 == row.pid)
                .map(|it| it.1.clone()),
            meters,
            threads: ThreadSampler::default(),
            process: GpuProcess {
                pid: row.pid,
                has_far_memory: named.is_some_and(|named| has_far_memory(node, &near, named)),
                near,
                ..GpuProcess::default()
            },
            ran: RanLocal::default(),
            row,
        };
        measurement.look(files);
        measurements.push(measurement);
    }
    if measurements.iter().any(|it| !it.meters.is_empty()) {
        for look in 0..LOOKS {
            thread::sleep(PAUSE);
            for measurement in &mut measurements {
                if look == 0
                    && let Some(meter) = &mut measurement.early
                {
                    meter.advance(files, measurement.row.pid, clock.elapsed());
                }
                measurement.look(files);
            }
        }
    }
    let busy = cpus.advance(files);
    let idle_cores = (!busy.0.is_empty()).then(|| busy.idle_cores(node));
    for Measurement {
        row,
        meters,
        mut process,
        ran,
        ..
    } in measurements
    {
        for (pid, mut meter) in meters {
            let Some(load) = meter.advance(files, pid, clock.elapsed()) else {
                continue;
            };
            *row.load.get_or_insert_default() += load;
            if pid == row.pid {
                process.busy_cpus = Some(load.running);
            }
        }
        row.obstacle = process.obstacle(idle_cores.as_deref());
        row.main_mask = process.threads.first().map(|main| main.mask.clone());
        if !process.near.all.is_empty() {
            row.ran_local = ran.share().map(|share| (100.0 * share).round() / 100.0);
        }
    }
}

//! GPU time: a step's number of GPUs, multiplied by how long it held them.

use super::line::Workers;

const MILLISECONDS_AN_HOUR: f64 = 3_600_000.0;

/// GPU time, in GPU-milliseconds. Time in which no worker was seen is neither local nor far.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct GpuTime {
    pub total: u64,
    pub local: u64,
    pub far: u64,
    pub short_of_cpus: u64,
}

impl GpuTime {
    /// A step's time, of which each worker has an equal part.
    pub fn of_step(gpu_seconds: u64, workers: Workers) -> Self {
        let total = gpu_seconds.saturating_mul(1000);
        let part =
            |count: u64| (total.saturating_mul(count).checked_div(workers.count)).unwrap_or(0);
        Self {
            total,
            local: part(workers.local),
            far: part(workers.count - workers.local),
            short_of_cpus: part(workers.short_of_cpus),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.total = self.total.saturating_add(other.total);
        self.local = self.local.saturating_add(other.local);
        self.far = self.far.saturating_add(other.far);
        self.short_of_cpus = self.short_of_cpus.saturating_add(other.short_of_cpus);
    }
}

/// Converts to hours, with six decimals. That is enough to tell one second from the next.
pub fn hours(milliseconds: u64) -> f64 {
    (milliseconds as f64 / MILLISECONDS_AN_HOUR * 1e6).round() / 1e6
}

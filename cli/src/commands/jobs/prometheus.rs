//! The jobs, in Prometheus's text format. A job's label is `job_id`, since `job` is Prometheus's own.

use gpu_affinity_core::node::Node;
use gpu_affinity_core::sys::printable;
use itertools::Itertools;

use super::JobsReport;
use super::verdict::Counts;

/// Each value of the label `state`, with its number of processes.
fn by_state(counts: Counts) -> [(&'static str, usize); 3] {
    [
        ("local", counts.local),
        ("far", counts.far),
        ("unknown", counts.unknown),
    ]
}

/// One metric with all its samples.
struct Gauge {
    name: &'static str,
    text: String,
}

impl Gauge {
    fn new(name: &'static str, help: &str) -> Self {
        let text = format!("# HELP {name} {help}\n# TYPE {name} gauge\n");
        Self { name, text }
    }

    fn set(&mut self, labels: &[(&str, &str)], value: f64) {
        let label = |(name, value): &(&str, &str)| {
            let value = printable(value).replace('\\', r"\\").replace('"', r#"\""#);
            format!("{name}=\"{value}\"")
        };
        let labels: Vec<String> = labels.iter().map(label).collect();
        self.text += &format!("{}{{{}}} {value}\n", self.name, labels.join(","));
    }
}

/// All the metrics. They name a user or a program only if `with_names` is set, since anybody may be able to read
/// them.
pub fn metrics(node: &Node, report: &JobsReport, settings_load: bool, with_names: bool) -> String {
    let mut settings = Gauge::new(
        "gpu_affinity_settings_ok",
        "1 if the plugin's arguments and the TOML's placement settings all load, and 0 if not.",
    );
    settings.set(&[], settings_load.into());
    let mut watchers_gone = Gauge::new(
        "gpu_affinity_job_watchers_gone",
        "A job's steps on the node that have GPU processes and have lost their watcher.",
    );
    let mut of_node = Gauge::new(
        "gpu_affinity_processes",
        "The node's GPU processes, by whether they run next to their GPUs.",
    );
    let mut of_job = Gauge::new(
        "gpu_affinity_job_processes",
        "A job's GPU processes on the node, by whether they run next to their GPUs.",
    );
    let mut far = Gauge::new(
        "gpu_affinity_job_far",
        "1 for a job with a far process, with the main cause.",
    );
    let mut short = Gauge::new(
        "gpu_affinity_job_short_of_cpus",
        "1 if some of a job's GPU processes wait for CPUs, and 0 if not. Absent if unknown.",
    );
    let mut local = Gauge::new(
        "gpu_affinity_process_local",
        "1 if a process runs next to its GPUs, and 0 if not. Absent if unknown.",
    );
    let mut memory = Gauge::new(
        "gpu_affinity_process_local_memory_ratio",
        "The share of a process's anonymous memory on its GPUs' NUMA nodes. Absent if unknown.",
    );
    let mut total = Counts::default();
    for job in &report.jobs {
        let counts = job.counts();
        total.local += counts.local;
        total.far += counts.far;
        total.unknown += counts.unknown;
    }
    for (state, count) in by_state(total) {
        of_node.set(&[("state", state)], count as f64);
    }
    for job in &report.jobs {
        let id = job.id.to_string();
        let id = ("job_id", id.as_str());
        let user = ("user", job.user.as_str());
        let of_this_job = if with_names { &[id, user][..] } else { &[id] };
        let with = |label| [of_this_job, &[label]].concat();
        for (state, count) in by_state(job.counts()) {
            of_job.set(&with(("state", state)), count as f64);
        }
        if let Some(cause) = job.cause() {
            far.set(&with(("cause", cause.word())), 1.0);
        }
        let unwatched = job.rows.iter().filter(|row| row.lacks_watcher);
        watchers_gone.set(
            of_this_job,
            unwatched.unique_by(|row| &row.step).count() as f64,
        );
        if let Some(count) = job.short_of_cpus() {
            short.set(of_this_job, (count > 0).into());
        }
        if !with_names {
            continue;
        }
        for (row, (_, is_local)) in job.rows.iter().zip(&job.localities) {
            let pid = row.pid.to_string();
            let gpus = node.gpu_names(&row.gpus).join(",");
            let labels = [
                id,
                user,
                ("step", &row.step),
                ("pid", &pid),
                ("command", &row.command),
                ("gpus", &gpus),
                ("evidence", &row.evidence.to_string()),
            ];
            if let Some(is_local) = *is_local {
                local.set(&labels, is_local.into());
            }
            if let Some(share) = row.local_memory {
                memory.set(&labels, share);
            }
        }
    }
    let mut gauges = vec![settings, of_node, of_job, far, short, watchers_gone];
    if with_names {
        gauges.extend([local, memory]);
    }
    gauges.into_iter().map(|gauge| gauge.text).collect()
}

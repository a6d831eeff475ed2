//! The jobs, for a script.

use gpu_affinity_core::node::Node;
use gpu_affinity_core::place::report::FarCause;
use serde_json::{Value, json};

use super::JobsReport;
use super::verdict::{Counts, Job};

pub fn document(node: &Node, report: &JobsReport) -> String {
    let processes: Vec<Value> = report
        .jobs
        .iter()
        .flat_map(|job| processes(node, job))
        .collect();
    let jobs: Vec<Value> = report.jobs.iter().map(job).collect();
    let document = json!({"format": 1, "processes": processes, "jobs": jobs,
        "node": report.host, "notes": report.notes});
    format!("{document}\n")
}

fn processes(node: &Node, job: &Job) -> impl Iterator<Item = Value> {
    job.rows.iter().zip(&job.localities).map(|(row, (locality, _))| {
        json!({"job": job.id, "step": row.step, "user": job.user, "pid": row.pid, "command": row.command,
            "gpus": node.gpu_names(&row.gpus), "evidence": row.evidence.to_string(), "cpus": row.cpus.to_string(),
            "locality": locality.to_string(), "local_memory": row.local_memory,
            "ran_local": row.ran_local, "cpu_wait": row.cpu_wait(), "nics": row.nics})
    })
}

fn job(job: &Job) -> Value {
    let Counts {
        local,
        far,
        unknown,
    } = job.counts();
    json!({"job": job.id, "user": job.user, "verdict": job.verdict(),
        "local": local, "far": far, "unknown": unknown, "cause": job.cause().map(FarCause::word),
        "reason": job.reason(), "remedy": job.advice.map(|it| it.remedy.to_string()),
        "locality": job.locality().map(|it| it.to_string()),
        "short_of_cpus": job.short_of_cpus().map(|count| count > 0), "warnings": job.warnings})
}

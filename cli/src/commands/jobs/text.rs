//! The jobs, for a person.

use gpu_affinity_core::node::Node;
use gpu_affinity_core::place::report::{short_list, table};
use gpu_affinity_core::plan::Locality;

use super::JobsReport;
use super::verdict::{Counts, Job};

const HEADINGS: &str =
    "JOB STEP USER PID COMMAND GPU EVIDENCE CPUS LOCALITY LOCAL-MEMORY CPU-WAIT NIC RAN-LOCAL";

pub fn report(node: &Node, report: &JobsReport, only_own: bool) -> String {
    let host = &report.host;
    if report.jobs.is_empty() {
        let whose = if only_own { " of yours" } else { "" };
        return format!("No job{whose} has a GPU on {host}.\n");
    }
    let mut text = String::new();
    if report.jobs.iter().any(|job| !job.rows.is_empty()) {
        text = table(
            HEADINGS,
            report.jobs.iter().flat_map(|job| cells(node, job)),
        ) + "\n";
    }
    text.extend(report.jobs.iter().map(|job| verdict(job, host)));
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    text
}

fn cells(node: &Node, job: &Job) -> impl Iterator<Item = [String; 13]> {
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let rows = job.rows.iter().zip(&job.localities);
    rows.map(move |(row, (locality, _))| {
        let gpus = if row.gpus.is_empty() {
            "unknown".into()
        } else {
            short_list(&node.gpu_names(&row.gpus))
        };
        [
            job.id.to_string(),
            row.step.clone(),
            job.user.clone(),
            row.pid.to_string(),
            row.command.clone(),
            gpus,
            row.evidence.to_string(),
            row.cpus.to_string(),
            locality.to_string(),
            row.local_memory.map(percent).unwrap_or_default(),
            row.cpu_wait().map(percent).unwrap_or_default(),
            short_list(&row.nics),
            row.ran_local.map(percent).unwrap_or_default(),
        ]
    })
}

fn verdict(job: &Job, host: &str) -> String {
    let Counts { local, unknown, .. } = job.counts();
    let mut text = format!("Job {} on {host}: {}", job.id, job.verdict());
    text += match job.far_at {
        Some(Locality::Socket) => ", on the GPU's socket",
        Some(Locality::Remote) => ", on another socket",
        _ => "",
    };
    text += &match job.rows.len() {
        0 => ". No process is using its GPUs.\n".into(),
        all if unknown > 0 => format!(". {local} of {all} local, {unknown} unknown.\n"),
        all => format!(". {local} of {all} local.\n"),
    };
    if let Some((advice, reason)) = job.advice.zip(job.reason()) {
        text += &format!("  Why: {reason}.\n  Remedy: {}.\n", advice.remedy);
    } else if job.rows.iter().any(|row| row.gpus.is_empty()) {
        text +=
            "  Why: no driver names the GPU, and from outside a task its variables do not tell.\n";
    } else if unknown > 0 {
        text += "  Why: the firmware does not say which CPUs are next to the GPU; see `gpu-affinity doctor`.\n";
    }
    if let Some((short, (wanted, remedy))) = job.short_of_cpus().zip(job.short) {
        let all = job.rows.len();
        text += &format!(
            "  It is short of CPUs: {short} of {all} wait for one, and a task wants {wanted}.\n  Remedy: {remedy}.\n"
        );
    }
    text.extend(job.warnings.iter().map(|it| format!("  Warning: {it}.\n")));
    text
}

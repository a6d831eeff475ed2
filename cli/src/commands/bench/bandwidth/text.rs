//! The result, for a person.

use gpu_affinity_core::place::report::table;
use gpu_affinity_core::sys::list;

use super::child::ROUNDS;
use super::judge::{Findings, GpuResult, Rate};
use crate::commands::bench::devices::{NumaAgreement, Order};

pub fn report(findings: &Findings, mib: u16) -> String {
    let mut text = String::new();
    if !findings.gpus.is_empty() {
        text += &format!(
            "GB/s of pinned {mib} MiB copies: the median of {ROUNDS} rounds, and (their middle half)\n{}\n{}\n",
            bandwidths(&findings.gpus),
            verdicts(&findings.gpus)
        );
    }
    text.extend(findings.gpus.iter().filter_map(advice));
    text.extend(findings.orders.iter().map(order));
    text.extend(findings.notes.iter().map(|note| format!("note: {note}\n")));
    text
}

fn bandwidths(gpus: &[GpuResult]) -> String {
    let rate = |it: Rate| format!("{:.1} ({:.1}-{:.1})", it.median, it.low, it.high);
    let rows = gpus.iter().flat_map(|gpu| {
        gpu.bandwidth.iter().map(|from| {
            let mark = if gpu.local_numa.contains(&from.numa) {
                " local"
            } else {
                ""
            };
            let numa = format!("{}{mark}", from.numa);
            [
                gpu.gpu.clone(),
                numa,
                rate(from.to_gpu),
                rate(from.from_gpu),
            ]
        })
    });
    table("GPU NUMA TO-GPU FROM-GPU", rows)
}

fn verdicts(gpus: &[GpuResult]) -> String {
    let row = |gpu: &GpuResult| {
        [
            gpu.gpu.clone(),
            gpu.device.to_string(),
            list(&gpu.local_numa),
            list(gpu.fastest_numa),
            list(gpu.near_to_far.map(|it| format!("{:.2}", it.to_gpu))),
            list(gpu.near_to_far.map(|it| format!("{:.2}", it.from_gpu))),
            format!("{:?}", gpu.verdict).to_lowercase(),
        ]
    };
    let headings = "GPU DEVICE LOCAL FASTEST NEAR/FAR-TO NEAR/FAR-FROM VERDICT";
    table(headings, gpus.iter().map(row))
}

fn advice(gpu: &GpuResult) -> Option<String> {
    let name = &gpu.gpu;
    let fastest = gpu.fastest_numa?;
    let trouble = match gpu.verdict {
        NumaAgreement::Disagrees => {
            format!("but we call NUMA node {} local", list(&gpu.local_numa))
        }
        NumaAgreement::Unknown if gpu.local_numa.is_empty() => "and the firmware names none".into(),
        _ => return None,
    };
    let address = name.split('/').next()?;
    Some(format!(
        "{name} is fastest from NUMA node {fastest}, {trouble}.\n  \
        If that holds on an idle node, set numa = {fastest} under [devices.\"{address}\"] in the TOML.\n"
    ))
}

fn order(order: &Order) -> String {
    let runtime = order.runtime;
    let listed = order.listed.join(" ");
    match (&order.expected, order.verdict) {
        (_, NumaAgreement::Agrees) => {
            format!("{runtime} lists the GPUs in the order that we expect.\n")
        }
        (None, _) => {
            format!("{runtime}'s device order cannot be foretold here. It lists: {listed}\n")
        }
        (Some(expected), _) => format!(
            "{runtime} does not list the GPUs as we expect, so tasks may be placed next to the wrong GPU.\n  \
            It lists:  {listed}\n  We expect: {}\n",
            if expected.is_empty() {
                "none".into()
            } else {
                expected.join(" ")
            }
        ),
    }
}

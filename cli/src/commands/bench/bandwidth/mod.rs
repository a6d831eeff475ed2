//! Measures each GPU's bandwidth from each NUMA node, which checks our map of the machine.

mod child;
mod judge;
mod supervise;
mod text;

use gpu_affinity_core::sys::printable;
use serde_json::json;

use super::devices::{Bench, NO_RUNTIME, NumaAgreement, Order, identify};
use super::runtime::Api;
use crate::outcome::{Failure, print};
use child::{Event, Request};
use judge::{Findings, GpuResult};

/// The largest size of a copy that `--mib` accepts.
pub const MOST_MIB: u16 = 4096;

/// Measures, and prints the result.
pub fn run(bench: &Bench, mib: Option<u16>, order_only: bool, json: bool) -> Result<(), Failure> {
    let mib = mib.unwrap_or_else(|| default_mib(bench));
    let mut findings = Findings::default();
    let mut missing = Vec::new();
    for &api in &bench.apis {
        missing.extend(measure(bench, api, mib, order_only, &mut findings)?);
    }
    if findings.orders.is_empty() {
        if findings.errors.is_empty() {
            missing.insert(0, NO_RUNTIME.into());
        }
        return Err(Failure::input(
            [missing, findings.errors].concat().join("\n"),
        ));
    }
    findings.notes.extend(missing);

    let orders = findings.orders.iter().map(|order| order.verdict);
    let mut verdicts = orders.chain(findings.gpus.iter().map(|gpu| gpu.verdict));
    let disagrees = verdicts.any(|verdict| verdict == NumaAgreement::Disagrees);
    if json {
        let document = json!({"format": 1, "copy_mib": mib, "orders": findings.orders,
            "gpus": findings.gpus, "notes": findings.notes, "errors": findings.errors});
        print(&format!("{document}\n"))?;
    } else {
        print(&text::report(&findings, mib))?;
    }
    let errors = findings.errors.join("\n");
    if disagrees {
        Err(Failure::refused(errors))
    } else if !errors.is_empty() {
        Err(Failure::input(errors))
    } else {
        Ok(())
    }
}

/// The default size of a copy: four times the CPU's largest cache, so that the copies come from memory.
fn default_mib(bench: &Bench) -> u16 {
    let cpu = bench.node.cores.first().map_or(0, |core| core.threads[0]);
    let kib = |index| {
        let path = format!("sys/devices/system/cpu/cpu{cpu}/cache/index{index}/size");
        let text = bench.source.files().ok()?.text(&path).ok()?;
        text.strip_suffix('K')?.parse::<u32>().ok()
    };
    let largest = (0..5).filter_map(kib).max().unwrap_or(0);
    let four_times_in_mib = largest / 256;
    four_times_in_mib.clamp(64, MOST_MIB.into()) as u16
}

/// Measures one runtime's GPUs, and adds to the findings. Returns the reason if the runtime cannot be used.
fn measure(
    bench: &Bench,
    api: Api,
    mib: u16,
    order_only: bool,
    findings: &mut Findings,
) -> Result<Option<String>, Failure> {
    let node = &bench.node;
    let changes = bench.usual_changes(api);
    let measurable = node
        .numa
        .iter()
        .filter(|numa| !order_only && numa.has_memory && !numa.cpus.is_empty());
    let request = Request {
        api,
        bytes: usize::from(mib) << 20,
        changes: &changes,
        numa: measurable.collect(),
        has_one_numa_node: node.numa.len() == 1,
    };
    let expected = bench.expected(api, &changes);
    let mut devices = Vec::new();
    let events = supervise::ask(&request, bench.limit);
    for event in events.map_err(|why| Failure::input(format!("cannot start a child: {why}")))? {
        match event {
            Event::NoRuntime(why) => return Ok(Some(format!("{api}: {}", printable(&why)))),
            Event::Devices(listed) => {
                devices = listed.iter().map(|it| printable(it)).collect();
                findings
                    .orders
                    .push(Order::judge(node, api, &devices, expected.as_deref()));
            }
            Event::Measured(device, samples) => {
                let gpu = identify(node, &devices, expected.as_deref(), device);
                findings.gpus.push(GpuResult::judge(
                    gpu,
                    &devices[device],
                    api,
                    device,
                    &samples,
                ));
            }
            Event::Note(note) => findings.notes.push(note),
            Event::Error(why) => findings.errors.push(format!("{api}: {}", printable(&why))),
            Event::Progress(..) | Event::Done => {}
        }
    }
    Ok(None)
}

//! Whether a runtime lists its devices as we expect under each kind of GPU mask.
//!
//! Each mask names only GPUs that this process has now, so a job never touches another job's GPUs.

use gpu_affinity_core::node::{Gpu, GpuIndex, Node};
use gpu_affinity_core::numbering::{CUDA, CUDA_ORDER, HIP, ROCR, runtime_order};
use gpu_affinity_core::sys::{Changes, list};

use super::line::{Line, Trial};
use crate::commands::bench::devices::{Bench, NumaAgreement, Order};
use crate::commands::bench::runtime::Api;

const MIG: &str = "the devices are MIG instances, whose order we cannot foretell";

pub fn lines(bench: &Bench, api: Api) -> Vec<Line> {
    let node = &bench.node;
    let usual = bench.usual_changes(api);
    let own = bench.expected(api, &usual).unwrap_or_default();
    let all = bench.openable.as_ref();
    let all = all
        .and_then(|all| runtime_order(node, all, api.vendor()))
        .unwrap_or_default();
    let number = |gpu: &GpuIndex| all.iter().position(|it| it == gpu);
    let several = |mask: String| {
        if own.len() > 1 {
            Ok(mask)
        } else {
            Err("it takes two GPUs".to_owned())
        }
    };
    let forwards = several(list(own.iter().filter_map(number)));
    let backwards = several(list(own.iter().rev().filter_map(number)));
    let upper = several(list((0..own.len()).rev()));
    let cut_short = forwards.clone().map(|mask| mask.replacen(',', ",-1,", 1));
    let uuids = uuid_mask(&bench.node, &own);

    let under = |masks: &[(&str, &Result<String, String>)]| {
        if bench.lists_mig_instances(api) {
            return Err(MIG.into());
        }
        let mut changes = usual.clone();
        changes.extend([CUDA, HIP, ROCR].map(|name| (name.into(), None)));
        for &(name, value) in masks {
            changes.insert(name.into(), Some(value.clone()?));
        }
        trial(bench, api, &changes)
    };
    let mut lines = vec![Line::new(
        "device order, with this command's variables",
        trial(bench, api, &usual),
    )];
    // The variable that the lowest layer of the runtime reads.
    let lowest = api.choose(CUDA, ROCR);
    let by_bus = Ok("PCI_BUS_ID".into());
    lines.extend([
        Line::new(
            "device order, with a mask of numbers",
            under(&[(lowest, &backwards)]),
        ),
        Line::new(
            "device order, with a mask of UUIDs",
            under(&[(lowest, &uuids)]),
        ),
        Line::new("a bad entry ends a mask", under(&[(lowest, &cut_short)])),
    ]);
    lines.extend(match api {
        Api::Cuda => vec![Line::new(
            "device order, with CUDA_DEVICE_ORDER=PCI_BUS_ID",
            under(&[(CUDA, &forwards), (CUDA_ORDER, &by_bus)]),
        )],
        Api::Hip => vec![
            Line::new(
                "HIP's mask counts within ROCR's",
                under(&[(ROCR, &backwards), (HIP, &upper)]),
            ),
            Line::new(
                "HIP reads CUDA's mask as its own",
                under(&[(ROCR, &backwards), (CUDA, &upper)]),
            ),
        ],
    });
    lines
}

/// A GPU mask of these GPUs' UUIDs, in reverse order.
fn uuid_mask(node: &Node, own: &[GpuIndex]) -> Result<String, String> {
    let uuids: Option<Vec<String>> = own.iter().rev().map(|&gpu| node.gpu(gpu).uuid()).collect();
    let uuids = uuids.filter(|it| !it.is_empty());
    let uuids = uuids.ok_or("the driver's files give no UUIDs")?;
    let all = Vec::from_iter(node.gpus.iter().filter_map(Gpu::uuid));
    let is_shared = |uuid| all.iter().filter(|&it| it == uuid).count() > 1;
    if uuids.iter().any(is_shared) {
        return Err("the partitions of a GPU share one UUID".into());
    }
    Ok(list(uuids))
}

fn trial(bench: &Bench, api: Api, changes: &Changes) -> Trial {
    if bench.lists_mig_instances(api) {
        return Err(MIG.into());
    }
    let expected = bench.expected(api, changes);
    let expected = expected.ok_or("we cannot foretell the order here")?;
    let names = bench.node.gpu_names(&expected).join(" ");
    // The runtime has started without the mask, so a failure under the mask contradicts the assumption.
    Ok(match bench.list(api, changes) {
        Ok(listed) => match Order::judge(&bench.node, api, &listed, Some(&expected)).verdict {
            NumaAgreement::Agrees => (true, String::new()),
            _ => (
                false,
                format!("it lists {}, and we expect {names}", listed.join(" ")),
            ),
        },
        Err(why) => (false, format!("{why}; we expect {names}")),
    })
}

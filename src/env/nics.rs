//! The variables that name a task's network ports.

use std::collections::BTreeMap;

use super::{Changes, Context, list};
use crate::config::Placeholder;
use crate::node::{Fabric, Nic};
use crate::plan::NicIndex;

pub(super) fn variables(context: Context, rank: usize) -> Changes {
    let own = &context.plan.tasks[rank].nics;
    if own.is_empty() {
        return Changes::new();
    }
    let verbs =
        ports(context, own).filter(|nic| matches!(nic.fabric, Fabric::InfiniBand | Fabric::Roce));
    let mut values = BTreeMap::from([("UCX_NET_DEVICES".to_owned(), list(verbs))]);
    for (name, template) in &context.nic.env {
        values.insert(
            name.0.clone(),
            template.fill(|placeholder| value(context, own, placeholder)),
        );
    }
    // The user's own value stands, and an empty template turns a variable off.
    values.retain(|name, value| !value.is_empty() && !context.env.contains_key(name));
    values.insert("GPU_AFFINITY_NICS".into(), list(ports(context, own)));
    values
        .into_iter()
        .map(|(name, value)| (name, Some(value)))
        .collect()
}

fn ports<'a>(context: Context<'a>, indices: &'a [NicIndex]) -> impl Iterator<Item = &'a Nic> {
    indices.iter().map(move |index| &context.node.nics[index.0])
}

fn value(context: Context, own: &[NicIndex], placeholder: Placeholder) -> String {
    let devices = |indices| {
        let mut names: Vec<&str> = ports(context, indices)
            .map(|nic| nic.device.as_str())
            .collect();
        names.dedup();
        names
    };
    match placeholder {
        Placeholder::Ports => list(ports(context, own)),
        Placeholder::Devices => list(devices(own)),
        Placeholder::Numbers => list(devices(own).into_iter().filter_map(number)),
        Placeholder::NodePorts => list(ports(context, &context.plan.ports)),
        Placeholder::NodeDevices => list(devices(&context.plan.ports)),
        Placeholder::RankMap => {
            let mut ranks: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
            for (rank, task) in context.plan.tasks.iter().enumerate() {
                if let Some(number) = ports(context, &task.nics)
                    .next()
                    .and_then(|nic| number(&nic.device))
                {
                    ranks.entry(number).or_default().push(rank);
                }
            }
            let entries: Vec<String> = ranks
                .iter()
                .map(|(number, ranks)| format!("{number}:{}", list(ranks)))
                .collect();
            entries.join(";")
        }
    }
}

/// The number that a device's name ends in.
fn number(device: &str) -> Option<u32> {
    device
        .rsplit(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

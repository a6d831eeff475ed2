//! The variables that name a task's network ports.

use std::collections::BTreeMap;

use super::ucx::{MOST_DEVICES, NET_DEVICES, UcxSetup};
use crate::config::{NicSettings, Placeholder, VariableName};
use crate::node::NicIndex;
use crate::node::{Fabric, Nic, Node};
use crate::sys::{Changes, Env, list};

/// Everything that a task's network variables depend on.
#[derive(Clone, Copy)]
pub struct PortInputs<'a> {
    /// The machine.
    pub node: &'a Node,
    /// The machine's ports that serve jobs. Empty if no variable is to name a port.
    pub usable: &'a [NicIndex],
    /// The site's templates.
    pub nic: &'a NicSettings,
    /// Gives the ports of the task with a local rank, or `None` if there is no such task.
    pub of_tasks: &'a dyn Fn(usize) -> Option<&'a [NicIndex]>,
    /// The ports of each GPU that the task sees, by device number. Empty if those are uncertain.
    pub of_gpus: &'a [Vec<NicIndex>],
    /// The task's variables now.
    pub env: &'a Env,
    /// Whether the mode or `nic=on` asks for `UCX_NET_DEVICES`. A site's template needs neither.
    pub sets_ucx: bool,
    /// Reads the `ucx.conf` files. It is called only if there is something to put in `UCX_NET_DEVICES`.
    pub ucx: &'a dyn Fn() -> UcxSetup,
}

/// The changes for the task of this local rank.
pub fn variables(context: PortInputs, rank: usize) -> Changes {
    let own = (context.of_tasks)(rank).unwrap_or_default();
    if context.usable.is_empty() {
        return Changes::new();
    }
    let mut values = BTreeMap::new();
    let applies =
        |(name, _): &(&VariableName, _)| !own.is_empty() || context.nic.is_node_wide(name);
    for (name, template) in context.nic.env.iter().filter(applies) {
        let items = |placeholder, gpu| items(context, own, placeholder, gpu);
        let value = template.fill(context.of_gpus.len(), &items);
        values.extend(value.map(|value| (name.0.clone(), value)));
    }
    if !context.env.contains_key(NET_DEVICES) {
        let site_value = values.remove(NET_DEVICES);
        values
            .extend(ucx_devices(context, own, site_value).map(|value| (NET_DEVICES.into(), value)));
    }
    // A variable that the user has set is left as it is, and an empty template turns a variable off.
    values.retain(|name, value| !value.is_empty() && !context.env.contains_key(name));
    if !own.is_empty() {
        values.insert("GPU_AFFINITY_NICS".into(), list(ports(context.node, own)));
    }
    values
        .into_iter()
        .map(|(name, value)| (name, Some(value)))
        .collect()
}

/// The value for `UCX_NET_DEVICES`. That variable hides from UCX every device that it does not name, so this is
/// `None` wherever setting it could stop a program. `site_value` is the value of the site's own template for
/// it.
fn ucx_devices(
    context: PortInputs,
    own: &[NicIndex],
    site_value: Option<String>,
) -> Option<String> {
    let PortInputs {
        node,
        env,
        sets_ucx,
        ..
    } = context;
    let devices: Vec<String> = match &site_value {
        Some(value) => value.split_terminator(',').map(Into::into).collect(),
        None if !sets_ucx => Vec::new(),
        None => own
            .iter()
            .map(|port| &node.nics[port.0])
            // UCX rejects iWARP.
            .filter(|nic| {
                !matches!(
                    nic.fabric,
                    Fabric::Slingshot | Fabric::Other | Fabric::Iwarp
                )
            })
            .map(Nic::to_string)
            .collect(),
    };
    if !(1..=MOST_DEVICES).contains(&devices.len()) {
        return None;
    }
    let ucx = (context.ucx)();
    let is_port =
        |name: &String| name.contains(':') || node.nics.iter().any(|nic| nic.device == *name);
    let overrides_a_choice = ucx.names_devices && !sets_ucx;
    let leaves_no_transport = !ucx.may_use_rdma(env) && devices.iter().all(is_port);
    if overrides_a_choice || leaves_no_transport {
        return None;
    }
    Some(list(devices))
}

fn ports<'a>(node: &'a Node, indices: &'a [NicIndex]) -> impl Iterator<Item = &'a Nic> {
    indices.iter().map(move |index| &node.nics[index.0])
}

/// What a placeholder stands for: for a task with the ports `own`, or for one of its GPUs.
fn items(
    context: PortInputs,
    own: &[NicIndex],
    placeholder: Placeholder,
    gpu: Option<usize>,
) -> Vec<String> {
    let own = gpu.map_or(own, |gpu| &context.of_gpus[gpu]);
    let devices = |indices| {
        let mut names = Vec::from_iter(ports(context.node, indices).map(|nic| nic.device.clone()));
        names.dedup();
        names
    };
    match placeholder {
        Placeholder::Ports => context.node.nic_names(own),
        Placeholder::Devices => devices(own),
        Placeholder::Numbers => (devices(own).iter())
            .filter_map(|device| Some(number(device)?.to_string()))
            .collect(),
        Placeholder::OtherDevices => {
            let mut others = devices(context.usable);
            let own = devices(own);
            others.retain(|device| !own.contains(device));
            others
        }
        Placeholder::NodePorts => context.node.nic_names(context.usable),
        Placeholder::NodeDevices => devices(context.usable),
        Placeholder::Gpu => gpu.iter().map(usize::to_string).collect(),
        Placeholder::RankMap => {
            let mut ranks: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
            for (rank, task) in (0..).map_while(context.of_tasks).enumerate() {
                if let Some(number) = ports(context.node, task)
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
            vec![entries.join(";")]
        }
    }
}

/// The number that a device's name ends in.
fn number(device: &str) -> Option<u32> {
    let digits = device.rsplit(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Site;
    use crate::node::{Driver, Gpu, NumaId, NumaNode, Pci};

    /// One CPU, one GPU and one port.
    fn node() -> Node {
        let numa = NumaId(0);
        let pci = Pci {
            numa: vec![numa],
            ..Pci::default()
        };
        Node {
            cores: Vec::new(),
            numa: vec![NumaNode {
                id: numa,
                cpus: "0".parse().unwrap(),
                has_memory: true,
                distances: vec![10],
            }],
            gpus: vec![Gpu {
                pci: pci.clone(),
                partition: None,
                driver: Driver::Amd(None),
                slice: None,
            }],
            nics: vec![Nic::new(
                "mlx5_0".into(),
                Some(1),
                Fabric::InfiniBand,
                true,
                pci,
            )],
        }
    }

    /// Stands in for a process's surroundings, which variables of its own describe.
    fn described(env: &Env) -> UcxSetup {
        assert!(!env.contains_key("NO_SEARCH"), "ucx.conf was looked for");
        UcxSetup {
            names_devices: env.contains_key("CONF_DEVICES"),
            shuns_rdma: env.contains_key("CONF_TCP"),
        }
    }

    fn devices(sets_ucx: bool, template: Option<&str>, env: &str) -> Option<String> {
        let toml = template.map(|value| format!("[nic.env]\nUCX_NET_DEVICES = '{value}'"));
        let (node, nic) = (node(), Site::parse(&toml.unwrap_or_default()).unwrap().nic);
        let pairs = env.split(' ').filter_map(|pair| pair.split_once('='));
        let env: Env = pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let inputs = PortInputs {
            node: &node,
            usable: &[NicIndex(0)],
            nic: &nic,
            of_tasks: &|rank| (rank == 0).then_some(&[NicIndex(0)]),
            of_gpus: &[],
            env: &env,
            sets_ucx,
            ucx: &|| described(&env),
        };
        variables(inputs, 0).remove(NET_DEVICES).flatten()
    }

    #[test]
    fn auto_sets_no_variable_and_looks_for_no_file() {
        assert_eq!(devices(false, None, "NO_SEARCH=1"), None);
    }

    #[test]
    fn a_task_gets_its_port_on_request_if_it_can_use_one() {
        for env in [
            "",
            "CONF_DEVICES=1",
            "UCX_TLS=rc,sm",
            "UCX_TLS=rc CONF_TCP=1",
        ] {
            assert_eq!(devices(true, None, env).unwrap(), "mlx5_0:1", "{env}");
        }
        for env in ["UCX_NET_DEVICES=all", "UCX_TLS=tcp", "CONF_TCP=1"] {
            assert_eq!(devices(true, None, env), None, "{env}");
        }
    }

    #[test]
    fn the_sites_template_stands_unless_it_would_stop_the_job() {
        for sets_ucx in [false, true] {
            assert_eq!(devices(sets_ucx, Some("{devices}"), "").unwrap(), "mlx5_0");
            assert_eq!(devices(sets_ucx, Some("{devices}"), "UCX_TLS=tcp"), None);
            assert_eq!(
                devices(sets_ucx, Some("{ports},ib0"), "UCX_TLS=tcp").unwrap(),
                "mlx5_0:1,ib0"
            );
            assert_eq!(devices(sets_ucx, Some(""), ""), None);
        }
        assert_eq!(devices(false, Some("{ports}"), "CONF_DEVICES=1"), None);
    }
}

//! `sys/devices/system` and `proc/cpuinfo`.

use std::collections::{BTreeSet, HashMap};

use super::Tree;
use crate::cpulist::{format, mask};
use crate::{Cpu, CpuVendor, Machine, NumaNode};

const CPU: &str = "sys/devices/system/cpu";
const NODE: &str = "sys/devices/system/node";

/// The mask and the list of each group of online CPUs.
fn groups(machine: &Machine, key: fn(&Cpu) -> u32) -> HashMap<u32, (String, String)> {
    let mut sets: HashMap<u32, BTreeSet<u32>> = HashMap::new();
    for cpu in machine.cpus.iter().filter(|cpu| cpu.online) {
        sets.entry(key(cpu)).or_default().insert(cpu.id);
    }
    let bits = machine.cpus.len() as u32;
    sets.into_iter()
        .map(|(key, set)| (key, (mask(&set, bits), format(&set))))
        .collect()
}

pub fn write(machine: &Machine, tree: &Tree) {
    let all: BTreeSet<u32> = machine.cpus.iter().map(|cpu| cpu.id).collect();
    let online = machine.cpus_where(|_| true);
    tree.text(CPU, "possible", format(&all));
    tree.text(CPU, "present", format(&all));
    tree.text(CPU, "online", format(&online));
    tree.text(CPU, "offline", format(&(&all - &online)));

    let cores = groups(machine, |cpu| cpu.core);
    let l3s = groups(machine, |cpu| cpu.l3);
    let sockets = groups(machine, |cpu| cpu.socket);
    let mut cpuinfo = String::new();
    for cpu in &machine.cpus {
        let dir = format!("{CPU}/cpu{}", cpu.id);
        tree.text(&dir, "online", u8::from(cpu.online));
        if cpu.online {
            let core = &cores[&cpu.core];
            topology(tree, &dir, cpu, core, &sockets[&cpu.socket]);
            caches(tree, &dir, cpu, core, &l3s[&cpu.l3]);
            let node = format!("{NODE}/node{}", cpu.numa);
            tree.link(&dir, &format!("node{}", cpu.numa), &node);
            tree.link(&node, &format!("cpu{}", cpu.id), &dir);
            cpuinfo += &format!("processor\t: {}\n{}\n\n", cpu.id, identity(machine));
        }
    }
    tree.bytes("proc", "cpuinfo", cpuinfo.as_bytes());
    nodes(machine, tree);
}

fn topology(tree: &Tree, dir: &str, cpu: &Cpu, core: &(String, String), socket: &(String, String)) {
    let dir = format!("{dir}/topology");
    tree.text(&dir, "physical_package_id", cpu.socket);
    tree.text(&dir, "core_id", cpu.core);
    for (name, (mask, list)) in [
        ("thread_siblings", core),
        ("core_cpus", core),
        ("core_siblings", socket),
        ("package_cpus", socket),
    ] {
        tree.text(&dir, name, mask);
        tree.text(&dir, &format!("{name}_list"), list);
    }
}

fn caches(tree: &Tree, dir: &str, cpu: &Cpu, core: &(String, String), l3: &(String, String)) {
    let caches = [
        (1, "Data", 32, cpu.core, core),
        (1, "Instruction", 32, cpu.core, core),
        (2, "Unified", 512, cpu.core, core),
        (3, "Unified", 16384, cpu.l3, l3),
    ];
    for (index, (level, kind, kib, id, (mask, list))) in caches.into_iter().enumerate() {
        let dir = format!("{dir}/cache/index{index}");
        tree.text(&dir, "level", level);
        tree.text(&dir, "type", kind);
        tree.text(&dir, "id", id);
        tree.text(&dir, "size", format_args!("{kib}K"));
        tree.text(&dir, "coherency_line_size", 64);
        tree.text(&dir, "number_of_sets", kib * 2);
        tree.text(&dir, "physical_line_partition", 1);
        tree.text(&dir, "shared_cpu_map", mask);
        tree.text(&dir, "shared_cpu_list", list);
    }
}

fn identity(machine: &Machine) -> String {
    let hypervisor = if machine.hypervisor {
        " hypervisor"
    } else {
        ""
    };
    let x86 = |vendor, family, model, name| {
        format!(
            "vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: {model}\n\
             model name\t: {name}\nflags\t\t: fpu tsc msr apic sse2 ht lm avx{hypervisor} avx2"
        )
    };
    match machine.vendor {
        CpuVendor::Amd => x86("AuthenticAMD", 23, 49, "AMD EPYC"),
        CpuVendor::Intel => x86("GenuineIntel", 6, 143, "Intel(R) Xeon(R)"),
        CpuVendor::Arm => "Features\t: fp asimd sve2\nCPU implementer\t: 0x41\n\
                           CPU architecture: 8\nCPU part\t: 0xd4f"
            .to_owned(),
        CpuVendor::Power => "cpu\t\t: POWER9, altivec supported".to_owned(),
    }
}

fn nodes(machine: &Machine, tree: &Tree) {
    let cpus_of = |node: &NumaNode| machine.cpus_where(|cpu| cpu.numa == node.id);
    let list = |test: &dyn Fn(&NumaNode) -> bool| {
        format(
            &machine
                .numa
                .iter()
                .filter(|node| test(node))
                .map(|node| node.id)
                .collect(),
        )
    };
    tree.text(NODE, "possible", list(&|_| true));
    tree.text(NODE, "online", list(&|_| true));
    tree.text(NODE, "has_memory", list(&|node| node.memory));
    tree.text(NODE, "has_cpu", list(&|node| !cpus_of(node).is_empty()));
    for node in &machine.numa {
        let dir = format!("{NODE}/node{}", node.id);
        let cpus = cpus_of(node);
        tree.text(&dir, "cpulist", format(&cpus));
        tree.text(&dir, "cpumap", mask(&cpus, machine.cpus.len() as u32));
        let row = machine
            .numa
            .iter()
            .map(|other| machine.distance(node, other).to_string());
        tree.text(&dir, "distance", row.collect::<Vec<_>>().join(" "));
        let kib = if node.memory { 128 << 20 } else { 0 };
        tree.text(
            &dir,
            "meminfo",
            format_args!("Node {} MemTotal:       {kib} kB", node.id),
        );
    }
}

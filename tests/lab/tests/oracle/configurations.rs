//! Generated `NodeName=` and gres.conf lines for the lab's machine. Each is a node of one cluster,
//! whose slurmd runs just long enough to register.
//!
//! A node that Slurm refuses must be a fault, and one that it accepts must have no false fault.
//! After the offered lines Slurm must accept it, and `doctor` must be silent.

use gpu_affinity_lab::host::say;
use gpu_affinity_lab::{Guest, Release};
use serde_json::Value;

use crate::admin;

/// The machine has 2 sockets, 4 NUMA nodes, 8 cores and 16 threads.
const GEOMETRIES: [&str; 11] = [
    "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2",
    "Sockets=4 CoresPerSocket=2 ThreadsPerCore=2",
    "CPUs=16",
    "Boards=1 SocketsPerBoard=2 CoresPerSocket=4 ThreadsPerCore=2 CPUs=8",
    "Sockets=2 CoresPerSocket=4",
    "CPUs=16 CoresPerSocket=2 ThreadsPerCore=2",
    "CPUs=16 Sockets=2 CoresPerSocket=4",
    "Sockets=2 CoresPerSocket=8 ThreadsPerCore=2",
    "Sockets=1 CoresPerSocket=8 ThreadsPerCore=2",
    "Sockets=8 CoresPerSocket=1 ThreadsPerCore=2",
    "Sockets=2 CoresPerSocket=3 ThreadsPerCore=2",
];

/// The rest of the node's line, and its lines of gres.conf with `;` between them. `A` and `B` stand
/// for the two pairs of GPUs, which are near cores 6-7 and 2-3.
const GPUS: [(&str, &str); 26] = [
    ("Gres=gpu:4", "A Cores=6-7; B Cores=2-3"),
    ("Gres=gpu:4", "B Cores=0-3; A Cores=4-7"),
    ("Gres=gpu:4", "AutoDetect=nvidia"),
    ("Gres=gpu:4", "Name=gpu File=/dev/nvidia[0-3]"),
    ("Gres=gpu:x:2,gpu:y:2", "B Type=x; A Type=y"),
    ("Gres=gpu:4", "AutoDetect=amdgpu"),
    ("Gres=gpu:4", "A Cores=12-15; B Cores=4-7"),
    ("Gres=gpu:4", "A Cores=0-7; B Cores=0-7"),
    ("Gres=gpu:4", "A Cores=4-7"),
    ("Gres=gpu:2", "A Cores=4-7; B Cores=0-3"),
    ("Gres=gpu:a100:4", "A Cores=4-7; B Cores=0-3"),
    (
        "Gres=gpu:a100:4",
        "A Type=A100 Cores=4-7; B Type=A100 Cores=0-3",
    ),
    ("Gres=gpu:4", "A Type=a100; B"),
    ("Gres=gpu:4", "A Count=4; B"),
    (
        "Gres=gpu:4",
        "A Flags=nvidia_gpu_env Cores=4-7; B Cores=0-3",
    ),
    ("Gres=gpu:4", "A; B Flags=nvidia_gpu_env"),
    ("Gres=gpu:4", "AutoDetect=nvml"),
    ("Gres=gpu:4", "AutoDetect=nvml; A Cores=4-7; B Cores=0-3"),
    (
        "Gres=gpu:a100:4",
        "AutoDetect=nvidia; A Type=a100 Cores=4-7; B Type=a100 Cores=0-3",
    ),
    ("Gres=gpu:h100:4", "AutoDetect=nvidia"),
    ("Gres=gpu:5", "A; B"),
    ("Gres=gpu:4", "A; B; Name=gpu File=/dev/nvidia0"),
    (
        "Gres=gpu:2",
        "Name=gpu File=/dev/nvidia0 Cores=0-3 Links=-1,2,0; Name=gpu File=/dev/nvidia2 Cores=4-7 Links=2,-1,0",
    ),
    ("Gres=gpu:4", "A Cores=0-3; B Cores=4-7"),
    ("Gres=gpu:4 RestrictedCoresPerGPU=1", "A; B"),
    (
        "Gres=gpu:4 RestrictedCoresPerGPU=3",
        "A Cores=4-7; B Cores=0-3",
    ),
];

const SLURMD_PARAMETERS: [&str; 4] = [
    "",
    "numa_node_as_socket",
    "l3cache_as_socket",
    "config_overrides",
];

/// Prints, for each node, what slurmctld makes of its registration.
const REGISTER: &str = r#"
lab-slurm restart || exit
for node in $NODES; do
    unit=/sys/fs/cgroup/system.slice/$node.service
    mkdir -p /run/slurm/$node $unit
    (echo $BASHPID >$unit/cgroup.procs; exec slurmd -D -N $node &>/tmp/slurmd.out) &
    while sleep 0.5; state=$(sinfo -hN -n $node -o '%v %T %E'); [[ $state != [0-9]* ]]; do
        kill -0 $! 2>/dev/null || { state="- stopped $(tail -n1 /tmp/slurmd.out)"; break; }
    done
    echo "${state#* }"
    { kill -KILL $!; wait $!; } 2>/dev/null
done
true"#;

struct Configuration {
    name: String,
    node: String,
    gres: String,
}

impl Configuration {
    fn new(number: usize, geometry: &str, (rest, gres): (&str, &str)) -> Self {
        let name = format!("c{number}");
        let line = |text: &str| {
            let text = match text.split_at(1) {
                ("A", rest) if !text.starts_with("Auto") => {
                    format!("Name=gpu File=/dev/nvidia[2-3]{rest}")
                }
                ("B", rest) => format!("Name=gpu File=/dev/nvidia[0-1]{rest}"),
                _ => text.into(),
            };
            format!("NodeName={name} {text}\n")
        };
        let port = 7100 + number;
        Self {
            node: format!("NodeName={name} NodeAddr=n1 Port={port} {geometry} {rest}\n"),
            gres: gres.split("; ").map(line).collect(),
            name,
        }
    }

    /// Slurm does not know where a GPU is, so it accepts these although their cores are far. In a
    /// node that counts threads as cores, the same numbers mean other cores.
    fn may_have_far_cores(&self) -> bool {
        self.gres.contains("[2-3] Cores=0-3")
            || self.gres.contains("Cores=12-15")
            || !self.node.contains("ThreadsPerCore=2")
    }

    /// Only the admin can tell whether a GPU has failed, or which model was meant.
    fn may_have_no_cure(&self) -> bool {
        self.node.contains("gpu:5") || self.node.contains("h100")
    }
}

fn register(guest: &Guest, all: &[&Configuration]) -> Vec<String> {
    let mut states = Vec::new();
    for some in all.chunks(7) {
        let names: Vec<&str> = some.iter().map(|it| &*it.name).collect();
        let output = guest
            .root(&format!("NODES='{}'\n{REGISTER}", names.join(" ")))
            .ok();
        states.extend(output.stdout.lines().map(String::from));
    }
    assert_eq!(states.len(), all.len(), "{states:?}");
    states
}

fn diagnose(guest: &Guest, configuration: &Configuration) -> Value {
    let output = guest.root(&format!(
        "gpu-affinity doctor --json --node-name {}",
        configuration.name
    ));
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"))
}

/// Returns how many Slurm refused, and a complaint for each disagreement.
fn compare(guest: &Guest, parameters: &str, all: &[Configuration]) -> (usize, String) {
    let mut slurm = guest.site().slurm_conf.join("\n") + "\n";
    if !parameters.is_empty() {
        slurm += &format!("SlurmdParameters={parameters}\n");
    }
    slurm += "SlurmdTimeout=3600\n";
    slurm.extend(all.iter().map(|it| &*it.node));
    admin::write(guest, "slurm.conf", &slurm);
    admin::write(
        guest,
        "gres.conf",
        &String::from_iter(all.iter().map(|it| &*it.gres)),
    );

    let (mut refused, mut wrong, mut offers, mut cured) =
        (0, String::new(), String::new(), Vec::new());
    let describe = |it: &Configuration| format!("\n{parameters}\n{}{}", it.node, it.gres);
    for (configuration, state) in all.iter().zip(register(guest, &Vec::from_iter(all))) {
        let report = diagnose(guest, configuration);
        let findings = report["findings"].as_array().unwrap().iter();
        let faults = findings.filter(|it| it["level"] == "fault");
        let faults: Vec<&str> = faults.map(|it| it["message"].as_str().unwrap()).collect();
        let foretold = |words: &str| faults.iter().any(|fault| fault.contains(words));
        let is_right = match state.split(' ').next() {
            Some("idle") => (faults.iter()).all(|fault| {
                fault.contains("it is near") && configuration.may_have_far_cores()
                    || fault.contains("logs as an error")
            }),
            Some("stopped") => foretold("stops slurmd"),
            _ => foretold("invalidates the node"),
        };
        refused += usize::from(!state.starts_with("idle"));
        let has_no_cure = report["lines"].is_null() && !faults.is_empty();
        if !is_right || (has_no_cure && !configuration.may_have_no_cure()) {
            wrong += &format!(
                "{}Slurm: {state}\ndoctor: {}\n",
                describe(configuration),
                report["findings"]
            );
        }
        if !has_no_cure {
            offers += report["lines"].as_str().unwrap_or("");
            cured.push(configuration);
        }
    }

    admin::apply(guest, &offers);
    for (configuration, state) in cured.iter().zip(register(guest, &cured)) {
        let findings = &diagnose(guest, configuration)["findings"];
        if !state.starts_with("idle") || findings != &Value::Array(vec![]) {
            let lines = guest.root(&format!(
                "grep -h '={} ' /etc/slurm/*.conf",
                configuration.name
            ));
            let (old, new) = (describe(configuration), lines.stdout);
            wrong += &format!("{old}became\n{new}Slurm: {state}\ndoctor: {findings}\n");
        }
    }
    guest.restart_slurm();
    (refused, wrong)
}

pub fn a_few_are_judged_as_slurm_does(guest: &Guest) {
    let chosen = [(1, 0), (2, 3), (0, 2), (7, 4)];
    let all =
        chosen.map(|(geometry, gpus)| Configuration::new(gpus, GEOMETRIES[geometry], GPUS[gpus]));
    let (refused, wrong) = compare(guest, "", &all);
    assert!(wrong.is_empty(), "{wrong}");
    assert!((1..all.len()).contains(&refused), "{refused} were refused");
}

/// Every way of listing the GPUs comes twice. Each second geometry is one of the two usual ones, so
/// that a wrong geometry does not hide most of the other mistakes.
pub fn all_are_judged_as_slurm_does(guest: &Guest) {
    let (mut count, mut refused, mut wrong) = (0, 0, String::new());
    for (group, parameters) in SLURMD_PARAMETERS.into_iter().enumerate() {
        let configuration = |number: usize| {
            let is_usual = (number + group / 2).is_multiple_of(2);
            let geometry = if is_usual {
                group % 2
            } else {
                (number / 2 + group * 3) % GEOMETRIES.len()
            };
            Configuration::new(
                number,
                GEOMETRIES[geometry],
                GPUS[(number + group % 2 * 13) % GPUS.len()],
            )
        };
        let mut all: Vec<Configuration> = (0..13).map(configuration).collect();
        all.retain(|it| guest.release >= Release(24, 5) || !it.node.contains("Restricted"));
        let (some, complaints) = compare(guest, parameters, &all);
        (count, refused, wrong) = (count + all.len(), refused + some, wrong + &complaints);
    }
    say(format!(
        "[{}] Slurm refused {refused} of {count} configurations",
        guest.release
    ));
    assert!(wrong.is_empty(), "{wrong}");
    assert!(count >= 40 && (10..count - 10).contains(&refused));
}

//! Tells the binding that Open MPI gives a rank by default from one that somebody chose.
//!
//! In doubt the binding stands.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpu_affinity_core::cpuset::CpuSet;
use gpu_affinity_core::env::Env;
use gpu_affinity_core::node::{Files, Node};
use gpu_affinity_core::worker::process::{self, Process};

use crate::wrappers::{file_name, names_a_binder};

/// Every rank of Open MPI's has this variable.
pub const RANK: &str = "OMPI_COMM_WORLD_LOCAL_RANK";

/// Parts of the names of options and parameters that choose CPUs, or a file that may.
#[rustfmt::skip]
const BINDING_OPTIONS: [&str; 12] = [
    "bind-to", "binding-policy", "rankfile", "rank-file", "cpu-set", "cpu-list", "cpus-per-",
    "-bycore", "-bysocket", "-npersocket", "rmaps-dist", "-tune",
];
/// A wrapper is a short script, named early in the command.
const SCRIPT_BYTES: u64 = 256 << 10;
const SCRIPT_WORDS: usize = 64;

/// Whether `cpus`, which a rank was found with, are mpirun's default. `allowed` is the cpuset.
pub fn bound_by_default(
    files: &dyn Files,
    node: &Node,
    rank: &Process,
    cpus: &CpuSet,
    allowed: &CpuSet,
) -> bool {
    let wanted =
        |name: &str| name == "PATH" || name.starts_with("OMPI_") || name.starts_with("PRTE_MCA_");
    let env = process::variables(files, rank.pid, wanted).unwrap_or_default();
    let launcher = process::arguments(files, rank.parent);
    // Open MPI 4 passes its options on in variables. Version 5 shows them only on its first node.
    let shows_options = launcher
        .first()
        .is_some_and(|program| file_name(program) != "prted");
    shows_options
        && is_one_part(node, cpus, allowed)
        && !names_a_binding(&launcher, &env)
        && !wrapper_may_bind(files, rank, &launcher, &env)
}

/// By default a rank gets a core, a NUMA node or a socket.
fn is_one_part(node: &Node, cpus: &CpuSet, allowed: &CpuSet) -> bool {
    let Some(first) = node
        .cores
        .iter()
        .find(|core| core.threads.iter().any(|&cpu| cpus.contains(cpu)))
    else {
        return false;
    };
    let on_socket = node.cores.iter().filter(|core| core.socket == first.socket);
    let parts: [CpuSet; 3] = [
        first.threads.iter().copied().collect(),
        node.cpus_of(&[first.numa]),
        on_socket.flat_map(|core| &core.threads).copied().collect(),
    ];
    parts.iter().any(|part| part & allowed == *cpus)
}

fn names_a_binding(launcher: &[String], env: &Env) -> bool {
    let parameters = env.iter().filter(|(name, _)| name.contains("_MCA_"));
    let words: Vec<String> = launcher
        .iter()
        .chain(parameters.flat_map(|(name, value)| [name, value]))
        .map(|word| word.to_ascii_lowercase().replace('_', "-"))
        .collect();
    words.iter().enumerate().any(|(position, word)| {
        let next = words.get(position + 1).map_or("", String::as_str);
        let (name, value) = word.split_once('=').unwrap_or((word, next));
        let maps = name.ends_with("map-by") || name.ends_with("mapping-policy");
        BINDING_OPTIONS.iter().any(|option| name.contains(option))
            || ["-rf", "--rf", "-app", "--app", "-am"].contains(&name)
            || (maps && !maps_to_hosts_only(value))
    })
}

/// `--map-by ppr:4:node` says how many ranks a host gets, and nothing of their CPUs.
fn maps_to_hosts_only(policy: &str) -> bool {
    policy.split(':').all(|part| {
        [
            "",
            "node",
            "slot",
            "ppr",
            "oversubscribe",
            "nooversubscribe",
        ]
        .contains(&part)
            || part.parse::<u32>().is_ok()
    })
}

/// A wrapper may have bound the rank and replaced itself before the watcher's first look.
fn wrapper_may_bind(files: &dyn Files, rank: &Process, launcher: &[String], env: &Env) -> bool {
    let variable = |name: &str| env.get(name).map_or("", String::as_str);
    let command = file_name(variable("OMPI_COMMAND"));
    let words = launcher.iter().skip(1).map(String::as_str);
    let words = words
        .chain([command])
        .chain(variable("OMPI_ARGV").split(' '));
    let words: Vec<&str> = words.collect();
    if words.iter().any(|word| names_a_binder(word)) {
        return true;
    }
    let directory = PathBuf::from(format!("/proc/{}/cwd", rank.pid));
    let in_path = variable("PATH")
        .split(':')
        .map(|bin| directory.join(bin).join(command));
    let named = words
        .iter()
        .take(SCRIPT_WORDS)
        .map(|word| directory.join(word));
    let found: Vec<PathBuf> = named.chain(in_path).filter(|path| path.is_file()).collect();
    let own = process::arguments(files, rank.pid);
    let is_accounted_for = found.iter().any(|path| path.ends_with(command))
        || own.iter().take(2).any(|word| file_name(word) == command);
    !is_accounted_for || found.iter().any(|path| script_binds(path))
}

fn script_binds(path: &Path) -> bool {
    let is_script = path.metadata().is_ok_and(|file| {
        let is_program = file.permissions().mode() & 0o111 != 0;
        file.len() <= SCRIPT_BYTES
            && (is_program || path.extension().is_some_and(|end| end == "sh"))
    });
    is_script && fs::read_to_string(path).is_ok_and(|text| names_a_binder(&text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_options_that_choose_cpus_name_a_binding() {
        for (line, expected) in [
            ("mpirun -np 4 app", false),
            (
                "mpirun -npernode 4 -x NCCL_DEBUG apptainer exec --bind /data x.sif app",
                false,
            ),
            ("mpirun --map-by ppr:4:node app", false),
            ("mpirun --map-by ppr:4:node:PE=2 app", true),
            ("mpirun --map-by=numa app", true),
            ("mpirun --bind-to core app", true),
            ("mpirun -rf ranks app", true),
            ("mpirun --mca hwloc_base_binding_policy numa app", true),
            ("orted OMPI_MCA_hwloc_base_binding_policy=socket", true),
            ("orted OMPI_MCA_rmaps_base_mapping_policy=slot", false),
            ("mpirun PRTE_MCA_rmaps_default_mapping_policy=package", true),
        ] {
            let (variables, words): (Vec<_>, Vec<_>) =
                line.split(' ').partition(|word| word.contains("_MCA_"));
            let pairs = variables.iter().filter_map(|pair| pair.split_once('='));
            let env = pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let words: Vec<String> = words.into_iter().map(Into::into).collect();
            assert_eq!(names_a_binding(&words, &env), expected, "{line}");
        }
    }
}

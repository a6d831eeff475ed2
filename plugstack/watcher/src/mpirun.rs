//! Tells the binding that Open MPI gives a rank by default from one that somebody chose.
//!
//! In doubt, the binding is left as it is.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu_affinity_core::node::Node;
use gpu_affinity_core::script::{self, Command, Disk, Entry, ScriptFiles, SignKind};
use gpu_affinity_core::sys::child::answer_in_time;
use gpu_affinity_core::sys::limits::FILE_BYTES;
use gpu_affinity_core::sys::{CpuSet, Env, Process, process};

use crate::context::StepContext;
use crate::program::file_name;

/// Every Open MPI rank has this variable.
pub const RANK: &str = "OMPI_COMM_WORLD_LOCAL_RANK";

/// Parts of the names of options and parameters that choose CPUs, or a file that may. Open MPI's
/// releases spell them with hyphens, with underscores and with neither, so these have neither.
#[rustfmt::skip]
const BINDING_OPTIONS: [&str; 11] = [
    "bindto", "bindingpolicy", "rankfile", "cpuset", "cpulist", "cpusper", "bycore", "bysocket",
    "persocket", "rmapsdist", "slotlist",
];
/// Such options whose names are too short to match by a part.
const BINDING_NAMES: [&str; 5] = ["rf", "app", "am", "tune", "mcabaseenvarfileprefix"];
/// Only so many words of the command are searched for a wrapper, which is named early.
const SCRIPT_WORDS: usize = 64;
/// The time limit for reading the user's files, which may be on a server that does not answer.
const LIMIT: Duration = Duration::from_secs(3);

/// Whether `cpus`, which a rank was found with, are mpirun's default.
pub fn bound_by_default(context: &StepContext, rank: &Process, cpus: &CpuSet) -> bool {
    let files = context.files;
    let wanted = |name: &str| {
        ["PATH", "HOME"].contains(&name)
            || ["OMPI_", "OPAL_", "PRTE_"]
                .iter()
                .any(|it| name.starts_with(it))
    };
    // Open MPI 5 does not pass its own parameters on to the ranks, so the launcher's variables are read too.
    let [mut env, ranks] = [rank.parent, rank.pid]
        .map(|pid| process::variables(files, pid, wanted).unwrap_or_default());
    env.extend(ranks);
    let launcher = process::arguments(files, rank.parent);
    // Open MPI 4 passes its options on in variables. Version 5 shows them only on its first node.
    let shows_options = launcher
        .first()
        .is_some_and(|program| file_name(program) != "prted");
    if !shows_options
        || !is_default_shape(&context.config.node, cpus, &context.allowed)
        || names_a_binding(&launcher, &env)
        || context.files_hang.get()
    {
        return false;
    }
    let own_arguments = process::arguments(files, rank.pid);
    let program = process::program(files, rank.parent).unwrap_or_default();
    let files_name_none = || {
        !names_a_binding(&in_parameter_files(&program, &env), &Env::new())
            && !wrapper_may_bind(rank, &own_arguments, &launcher, &env)
    };
    let answer = answer_in_time(LIMIT, files_name_none);
    context.files_hang.set(
        answer
            .as_ref()
            .is_err_and(|it| it.kind() == ErrorKind::TimedOut),
    );
    answer.unwrap_or(false)
}

/// Whether `cpus` are one core, one NUMA node or one socket, as a rank gets by default.
fn is_default_shape(node: &Node, cpus: &CpuSet, allowed: &CpuSet) -> bool {
    let Some(first) = node
        .cores
        .iter()
        .find(|core| core.threads.iter().any(|&cpu| cpus.contains(cpu)))
    else {
        return false;
    };
    let on_socket = node.cores.iter().filter(|core| core.socket == first.socket);
    let parts: [CpuSet; 3] = [
        first.cpus(),
        node.cpus_of(&[first.numa]),
        on_socket.flat_map(|core| &core.threads).copied().collect(),
    ];
    parts.iter().any(|part| part & allowed == *cpus)
}

/// Whether the words or the variables choose CPUs. `words` are options, or the lines of a file of parameters.
fn names_a_binding(words: &[String], env: &Env) -> bool {
    let parameters = env.iter().filter(|(name, _)| name.contains("_MCA_"));
    let parameters = parameters.map(|(name, value)| format!("{name}={value}"));
    let words: Vec<String> = (words.iter().cloned().chain(parameters))
        .map(|word| word.to_ascii_lowercase())
        .collect();
    words.iter().enumerate().any(|(position, word)| {
        let next = words.get(position + 1).map_or("", String::as_str);
        let (name, value) = word.split_once('=').unwrap_or((word, next));
        let bare = name.replace(['-', '_', ' ', '\t'], "");
        let maps = ["mapby", "mappingpolicy", "pprpattern"]
            .iter()
            .any(|it| bare.ends_with(it));
        BINDING_OPTIONS.iter().any(|option| bare.contains(option))
            || (bare != name
                && BINDING_NAMES
                    .iter()
                    .any(|it| bare.trim_start_matches("ompimca") == *it))
            || ((maps || (bare == "ppr" && bare != name)) && !maps_to_hosts_only(value.trim()))
    })
}

/// The settings in the user's files of parameters, and in those of the launcher's installation.
fn in_parameter_files(program: &str, env: &Env) -> Vec<String> {
    let named = |names: &'static [&str]| {
        names
            .iter()
            .filter_map(|&name| env.get(name))
            .map(Path::new)
    };
    let prefixes = (Path::new(program).ancestors().nth(2).into_iter())
        .chain(named(&["OPAL_PREFIX", "PRTE_PREFIX"]));
    let mut paths = BTreeSet::new();
    // Distributions keep them in /etc, with or without a directory of their own.
    for etc in prefixes
        .map(|prefix| prefix.join("etc"))
        .chain(["/etc".into()])
    {
        for directory in [
            "",
            "openmpi",
            "openmpi-x86_64",
            "openmpi-aarch64",
            "prte",
            "prrte",
        ] {
            let names = [
                "openmpi-mca-params.conf",
                "openmpi-mca-params-override.conf",
                "prte-mca-params.conf",
            ];
            paths.extend(names.map(|name| etc.join(directory).join(name)));
        }
    }
    for home in named(&["HOME"]) {
        paths.extend([".openmpi", ".prte"].map(|it| home.join(it).join("mca-params.conf")));
    }
    let lists = env
        .iter()
        .filter(|(name, _)| name.ends_with("mca_base_param_files"));
    paths.extend(
        lists
            .flat_map(|(_, list)| list.split([',', ':']))
            .map(PathBuf::from),
    );
    let is_file = |path: &&PathBuf| matches!(Disk.entry(path), Some(Entry::File { .. }));
    let texts = paths
        .iter()
        .filter(is_file)
        .filter_map(|path| Disk.read(path, FILE_BYTES));
    texts
        .flat_map(|text| settings(&String::from_utf8_lossy(&text)))
        .collect()
}

fn settings(text: &str) -> Vec<String> {
    let lines = text.lines().filter_map(|line| line.split('#').next());
    lines
        .filter(|line| line.contains('='))
        .map(|line| line.trim().into())
        .collect()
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

/// Whether a wrapper may have bound the rank, and replaced itself before the watcher's first look.
fn wrapper_may_bind(rank: &Process, own: &[String], launcher: &[String], env: &Env) -> bool {
    let variable = |name: &str| env.get(name).map_or("", String::as_str);
    let command = file_name(variable("OMPI_COMMAND"));
    let arguments = [command]
        .into_iter()
        .chain(variable("OMPI_ARGV").split(' '));
    let words: Vec<String> = launcher
        .iter()
        .cloned()
        .chain(arguments.map(Into::into))
        .collect();
    let directory = PathBuf::from(format!("/proc/{}/cwd", rank.pid));
    let in_path = variable("PATH")
        .split(':')
        .map(|bin| directory.join(bin).join(command));
    let named = words
        .iter()
        .take(SCRIPT_WORDS)
        .map(|word| directory.join(word));
    let is_accounted_for = named
        .chain(in_path)
        .any(|path| path.ends_with(command) && path.is_file())
        || own.iter().take(2).any(|word| file_name(word) == command);
    let command = Command {
        words: &words,
        directory: &directory,
        env,
    };
    let found = script::scan(command, &Disk);
    !is_accounted_for
        || [SignKind::Binder, SignKind::Ours]
            .iter()
            .any(|&kind| found.get(kind).is_some())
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
            ("mpirun -np 4 app am tune", false),
            ("mpirun --ppr 2:socket app", true),
            ("mpirun --ppr 4:node app", false),
            ("mpirun --bindto core app", true),
            ("mpirun --mapby numa app", true),
            ("mpirun --mapby node app", false),
            (
                "mpirun --prtemca hwloc_default_binding_policy core app",
                true,
            ),
            ("mpirun PRTE_MCA_bindto=core", true),
            ("mpirun PRTE_MCA_hwloc_default_cpu_list=0-3", true),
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

    #[test]
    fn a_file_of_parameters_is_read_as_people_save_it() {
        for (text, expected) in [
            ("\u{feff}hwloc_base_binding_policy = core\r\n", true),
            (
                "btl = ^uct\n\trmaps_default_mapping_policy\t=\tpackage # ours",
                true,
            ),
            ("# hwloc_base_binding_policy = core\nbtl = ^uct\n", false),
            ("rmaps_base_mapping_policy = slot\r\n", false),
        ] {
            assert_eq!(
                names_a_binding(&settings(text), &Env::new()),
                expected,
                "{text}"
            );
        }
    }
}

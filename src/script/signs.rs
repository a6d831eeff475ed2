//! The signs in one line or one variable: calls that bind, and variables that are set.

use super::finding::CommandSigns;
use super::finding::SignKind::{self, Binder, GpuMask, Ours};
use super::statements::{Syntax, expression};
use super::variables::{Variables, is_in_a_name};
use crate::numbering::{CUDA, HIP, ORDINAL, ROCR, ZE};
use crate::sys::Env;

/// The kind of a sign, and a clause that says what was seen.
pub(super) type FoundSign = (SignKind, String);

/// Whether a value of a variable makes a sign.
type Test = fn(&str) -> bool;

/// The variables with which a wrapper picks a GPU.
const GPU_MASKS: [&str; 8] = [
    CUDA,
    ROCR,
    HIP,
    ORDINAL,
    ZE,
    "ONEAPI_DEVICE_SELECTOR",
    "OMP_DEFAULT_DEVICE",
    "ACC_DEVICE_NUM",
];

/// The variables that name CPUs, or that turn a framework's own binding on.
const BINDING_VARIABLES: [(&str, Test); 9] = [
    ("OMP_PLACES", |value| {
        value.starts_with(|c: char| c.is_ascii_digit() || "{!$`".contains(c))
    }),
    ("KMP_AFFINITY", |value| {
        value.contains("proclist") || value.starts_with('$')
    }),
    ("GOMP_CPU_AFFINITY", |value| !value.is_empty()),
    ("I_MPI_PIN_PROCESSOR_LIST", |value| !value.is_empty()),
    ("MV2_CPU_MAPPING", |value| !value.is_empty()),
    ("NCCL_PROXY_CPUSET", |value| !value.is_empty()),
    ("TLLM_NUMA_AWARE_WORKER_AFFINITY", |value| {
        value.starts_with('1')
    }),
    ("ACCELERATE_CPU_AFFINITY", is_on),
    ("SGLANG_SET_CPU_AFFINITY", is_on),
];

/// The functions of Linux and NVML that bind their caller. Code that names one is a sign, even without a call.
const SYSTEM_CALLS: [&str; 3] = [
    "sched_setaffinity",
    "pthread_setaffinity_np",
    "nvmlDeviceSetCpuAffinity",
];

/// The binding functions of psutil, libnuma and frameworks. These names are less certain, so only a call is a sign.
const LIBRARY_CALLS: [&str; 9] = [
    ".cpu_affinity",
    "set_affinity",
    "set_cpu_affinity",
    "set_numa_affinity",
    "numa_run_on_node",
    "numa_run_on_node_mask",
    "numa.run_on_node",
    "numa.set_run_on_node_mask",
    "run_on_nodes",
];

fn is_on(value: &str) -> bool {
    let value = value.to_ascii_lowercase();
    ["1", "t", "y", "on", "$"]
        .iter()
        .any(|it| value.starts_with(it))
}

/// The variables that [`openmp_binds`] looks at.
pub const OPENMP_VARIABLES: [&str; 4] = [
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
];

/// Whether an OpenMP runtime binds its threads under these variables.
pub fn openmp_binds(env: &Env) -> bool {
    let value = |name| {
        env.get(name)
            .map_or(String::new(), |it| it.trim().to_ascii_lowercase())
    };
    let [bind, places, gomp, kmp] = OPENMP_VARIABLES.map(value);
    let intel_bindings = [
        "compact", "scatter", "balanced", "explicit", "logical", "physical",
    ];
    if intel_bindings.iter().any(|kind| kmp.contains(kind)) {
        return true;
    }
    match bind.as_str() {
        "false" => false,
        "" => !(places.is_empty() && gomp.is_empty()),
        _ => true,
    }
}

impl CommandSigns {
    /// Adds the signs among the variables that the command starts with.
    pub fn with_variables(mut self, env: &Env) -> Self {
        for (name, binds) in BINDING_VARIABLES {
            if env.get(name).is_some_and(|value| binds(value.trim())) {
                self.add(Binder, &format!("{name} chooses CPUs"), None);
            }
        }
        self
    }
}

/// The sign of something that chooses CPUs or a GPU. If it takes its choice from the plugin's variables, the
/// sign is [`Ours`] in place of `kind`.
pub(super) fn choice(kind: SignKind, what: String, is_ours: bool) -> FoundSign {
    if is_ours {
        (Ours, format!("{what} from a GPU_AFFINITY variable"))
    } else {
        (kind, what)
    }
}

/// The signs in a line of any language, without its comment.
pub(super) fn in_line(line: &str, syntax: Syntax, variables: &Variables) -> Vec<FoundSign> {
    let mut seen = Vec::new();
    let is_ours = |value| variables.uses_ours(expression(value, syntax));
    for (name, arguments) in binding_calls(line) {
        seen.push(choice(
            Binder,
            format!("{name} sets CPUs"),
            is_ours(arguments),
        ));
    }
    let first_name = line.trim_start().split(|c| !is_in_a_name(c)).next();
    let only_prints = ["print", "log", "logger", "logging"].contains(&first_name.unwrap_or(""))
        || line.trim_start().starts_with("self.log");
    if only_prints {
        return seen;
    }
    for (name, binds) in BINDING_VARIABLES {
        for value in values_set(line, name).filter(|value| binds(value)) {
            seen.push(choice(
                Binder,
                format!("{name} chooses CPUs"),
                is_ours(value),
            ));
        }
    }
    for name in GPU_MASKS {
        for value in values_set(line, name) {
            seen.push(choice(GpuMask, format!("it sets {name}"), is_ours(value)));
        }
    }
    seen
}

/// Each function of a line that binds its caller, with the text that follows its name.
fn binding_calls(line: &str) -> Vec<(&'static str, &str)> {
    let mut calls = Vec::new();
    for name in SYSTEM_CALLS {
        for (_, after) in mentions(line, name) {
            let after = after.strip_prefix("WithinScope").unwrap_or(after);
            // Otherwise it is part of a file's name or of a sentence.
            let is_code = after
                .trim_start()
                .starts_with(['(', ')', ',', ';', '"', '\''])
                || after.is_empty()
                || after.starts_with(" as ");
            if is_code {
                calls.push((name, after));
            }
        }
    }
    for name in LIBRARY_CALLS {
        for (before, after) in mentions(line, name) {
            let is_method = name.starts_with('.');
            let is_whole = is_method || !before.ends_with(char::is_alphanumeric);
            // Without an argument, psutil's method only reads the affinity.
            let only_asks = is_method && after.starts_with("()");
            if is_whole && after.starts_with('(') && !only_asks {
                calls.push((name.trim_start_matches('.'), after));
            }
        }
    }
    calls
}

/// The text before and after each place where a line has this name.
fn mentions<'a>(line: &'a str, name: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    (line.match_indices(name)).map(move |(at, _)| (&line[..at], &line[at + name.len()..]))
}

/// The start of each value that a line gives to a variable. Unsetting the variable counts as an empty value.
fn values_set<'a>(line: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    const QUOTES: [char; 3] = ['"', '\'', '\\'];
    let set = move |(before, after): (&'a str, &'a str)| {
        let is_read = before.ends_with('$') || before.ends_with("${");
        // Apptainer and Singularity pass a variable on under a prefix.
        let is_whole = (!before.ends_with(is_in_a_name) || before.ends_with("ENV_"))
            && !after.starts_with(is_in_a_name);
        if is_read || !is_whole {
            return None;
        }
        let rest = after.trim_start_matches(QUOTES);
        let is_key = rest.len() < after.len() && rest.starts_with(':');
        let rest = rest.trim_start_matches([']', '}', ' ', '+']);
        let verb = before.trim_end_matches(|c| QUOTES.contains(&c) || "([ ".contains(c));
        let verbs = [
            "setenv",
            "putenv",
            "setdefault",
            "unset",
            "unsetenv",
            "pop",
            "del os.environ",
            "read",
            "read -r",
            "-u",
            "-v",
        ];
        let is_verb = |it| {
            verb.strip_suffix(it)
                .is_some_and(|rest| !rest.ends_with(char::is_alphanumeric))
        };
        let value = match rest.strip_prefix('=') {
            // `==` is a comparison.
            Some(value) if value.starts_with('=') => return None,
            Some(value) => value,
            None if is_key || verbs.into_iter().any(is_verb) => rest,
            None => return None,
        };
        let value = value.trim_start_matches(|c| QUOTES.contains(&c) || ":, ".contains(c));
        unless_its_own(value, name)
    };
    mentions(line, name).filter_map(set)
}

/// The value, unless it is just the variable's own. `$NAME` and `${NAME}` give `None`, since they pass a value on
/// or print it. `${NAME:-default}` gives the default. For a GPU mask it gives `None`, since Slurm has set the mask
/// and the default is never used.
fn unless_its_own<'a>(value: &'a str, name: &str) -> Option<&'a str> {
    let after = |start| value.strip_prefix(start)?.strip_prefix(name);
    match (after("$"), after("${")) {
        (Some(rest), _) if !rest.starts_with(is_in_a_name) => None,
        (_, Some(rest)) if rest.starts_with('}') => None,
        (_, Some(rest)) if rest.starts_with(":-") => {
            if GPU_MASKS.contains(&name) {
                None
            } else {
                Some(&rest[2..])
            }
        }
        _ => Some(value),
    }
}

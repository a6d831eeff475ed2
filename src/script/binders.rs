//! The signs in one statement: programs and options that bind, and containers.

use super::commands::{command, program};
use super::finding::SignKind::{Binder, Exec, Mdrun, Ours, Unread};
use super::signs::{FoundSign, choice};
use super::statements::Syntax;
use super::variables::{OUR_DEVICES, Variables, names};

/// Options of torchrun, vLLM, SGLang, DeepSpeed, Accelerate, Charm++, HPL and the MPI launchers,
/// without their hyphens and underscores.
#[rustfmt::skip]
const BINDING_FLAGS: [&str; 20] = [
    "numabinding", "numabind", "numabindnodes", "numabindcpus", "numanode", "bindcorestorank",
    "bindcorelist", "enablecpuaffinity", "+setcpuaffinity", "+pemap", "cpuaffinity", "rankfile",
    "cpuset", "cpulist", "bindto", "bindtocore", "bindtosocket", "cpusperproc", "cpusperrank",
    "cpusetcpus",
];

/// Programs whose options say whether they bind.
const BINDS_ON_REQUEST: [&str; 4] = ["numactl", "taskset", "hwloc-bind", "likwid-perfctr"];

/// Programs that bind whatever they start. A first argument of `-p` or `-h` is taken to ask only for a listing or help.
const BINDS_ALWAYS: [&str; 6] = [
    "likwid-pin",
    "likwid-mpirun",
    "mpibind",
    "dplace",
    "omplace",
    "bindpcie",
];

/// A printed line that starts with one of these is a command too.
const LAUNCHERS: [&str; 3] = ["srun", "mpirun", "mpiexec"];

/// Container runtimes, each with its verbs that start a program.
const RUNTIMES: [(&str, &[&str]); 11] = [
    ("apptainer", &["exec", "run", "shell"]),
    ("apptainer_wrapper", &["exec", "run", "shell"]),
    ("singularity", &["exec", "run", "shell"]),
    ("singularity_wrapper", &["exec", "run", "shell"]),
    ("podman", &["exec", "run"]),
    ("podman-hpc", &["exec", "run", "shared-run"]),
    ("docker", &["exec", "run"]),
    ("enroot", &["exec", "start"]),
    ("sarus", &["run"]),
    ("shifter", &[]),
    ("ch-run", &[]),
];

/// Python's words that may come between an option and its value.
const BEFORE_A_VALUE: [&str; 5] = ["f", "str", "os.environ", "os.environ.get", "os.getenv"];

/// A program's options are looked for among this many of the words that follow it.
const REACH: usize = 64;

/// What becomes of a statement's words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// They are run.
    Runs,
    /// They are stored in a shell variable, and are searched again where the variable is used.
    Stores,
    /// They are printed. That counts only if they form a command that binds, since another script may run the output.
    Prints,
}

/// The words of one command, or the arguments of one that prints them.
pub(super) struct Statement<'a> {
    pub words: &'a [String],
    pub syntax: Syntax,
    pub effect: Effect,
}

/// What a program's arguments say of its CPUs.
enum Binding<'a> {
    /// It sets none.
    No,
    /// It sets the CPUs that are named at the start of these words.
    To(&'a [String]),
    /// It depends on these words, whose values are not known.
    Maybe(&'a [String]),
}

impl Statement<'_> {
    /// The signs in this statement's words.
    pub fn signs(&self, variables: &Variables) -> Vec<FoundSign> {
        let words = self.words;
        let mut seen = Vec::new();
        if self.effect == Effect::Prints {
            let first = words.get(command(words)).map_or("", |word| program(word));
            let is_command = BINDS_ON_REQUEST.contains(&first) || LAUNCHERS.contains(&first);
            // A program may print what a command in a list of words has returned.
            if is_command || self.syntax == Syntax::Program {
                seen.extend((0..words.len()).filter_map(|at| self.binder(at, variables)));
            }
            return seen;
        }
        for (at, word) in words.iter().enumerate() {
            let (name, rest) = (program(word), self.after(at));
            let is_container = |(runtime, verbs): &(&str, &[&str])| {
                name == *runtime && (verbs.is_empty() || has(rest, verbs))
            };
            if name == "gpu-affinity" && has(rest, &["exec"]) {
                // `exec` replaces the CPUs that it is started on, so the statement's earlier signs do not count.
                seen = [Ours, Exec]
                    .map(|kind| (kind, "it uses gpu-affinity exec".into()))
                    .into();
            } else if RUNTIMES.iter().any(is_container) {
                seen.push((Unread, format!("{name} runs a container's image")));
            } else if is_mdrun(name) {
                seen.extend(mdrun_pins(&words[at + 1..]));
            } else if let Some((flag, value)) = binding_flag(word, rest) {
                let is_ours = variables.uses_ours(value);
                seen.push(choice(Binder, format!("{flag} sets CPUs"), is_ours));
            } else {
                seen.extend(self.binder(at, variables));
            }
            let device = names(word).find(|name| OUR_DEVICES.contains(name));
            seen.extend(device.map(|name| (Ours, format!("it uses {name}"))));
        }
        seen
    }

    /// The words after this position, up to [`REACH`] of them.
    fn after(&self, at: usize) -> &[String] {
        let rest = &self.words[at + 1..];
        &rest[..rest.len().min(REACH)]
    }

    /// The sign of the word at this position, if it is a program that binds.
    fn binder(&self, at: usize, variables: &Variables) -> Option<FoundSign> {
        let (name, rest) = (program(&self.words[at]), self.after(at));
        let binding = match name {
            "numactl" => self.numactl(rest),
            "taskset" => self.taskset(rest),
            "hwloc-bind" => hwloc_bind(rest),
            "likwid-perfctr" => match rest.iter().position(|word| word == "-C") {
                Some(option) => Binding::To(&rest[option..]),
                None => Binding::No,
            },
            _ if !BINDS_ALWAYS.contains(&name) => Binding::No,
            _ if has(&rest[..rest.len().min(1)], &["-p", "-h"]) => Binding::No,
            _ => Binding::Maybe(rest),
        };
        let words = match binding {
            Binding::To(words) => words,
            Binding::Maybe(words) if self.effect != Effect::Prints => words,
            Binding::Maybe(_) | Binding::No => return None,
        };
        let is_value = |word: &&String| {
            if word.starts_with('-') {
                word.contains(|c: char| c.is_ascii_digit() || "=${".contains(c))
            } else {
                !BEFORE_A_VALUE.contains(&word.as_str())
            }
        };
        let cpus = words.iter().find(is_value);
        let is_ours = cpus.is_some_and(|word| variables.uses_ours(word));
        Some(choice(Binder, format!("{name} sets CPUs"), is_ours))
    }

    /// Whether a word may expand to options. In a program, any word may be a variable's name.
    fn is_unknown(&self, word: &str) -> bool {
        self.syntax == Syntax::Program || (word.contains(['$', '{']) && !word.contains('/'))
    }

    fn numactl<'w>(&self, mut words: &'w [String]) -> Binding<'w> {
        let mut has_options = false;
        while let Some((word, rest)) = words.split_first() {
            let takes_value = if let Some(long) = word.strip_prefix("--") {
                let is_any = |starts: &[&str]| starts.iter().any(|it| long.starts_with(it));
                if is_any(&["phys", "cpu"]) {
                    return Binding::To(words);
                } else if is_any(&["show", "hard", "ver"]) {
                    return Binding::No;
                }
                !long.is_empty() && !long.contains('=') && !is_any(&["loc", "all", "bal"])
            } else if let Some(short) = word.strip_prefix('-') {
                let short = short.trim_start_matches(['l', 'a', 'b']);
                if short.starts_with(['C', 'N', 'c']) {
                    return Binding::To(words);
                } else if short.starts_with(['s', 'H', 'V']) {
                    return Binding::No;
                }
                short.len() == 1
            } else {
                let is_command = has_options && ["$@", "$*", "${@}"].contains(&word.as_str());
                if self.is_unknown(word) && !is_command {
                    return Binding::Maybe(words);
                }
                return Binding::No;
            };
            words = match rest {
                [_value, after @ ..] if takes_value => after,
                _ => rest,
            };
            has_options = true;
        }
        if has_options && self.effect == Effect::Stores {
            Binding::No
        } else {
            Binding::Maybe(words)
        }
    }

    fn taskset<'w>(&self, words: &'w [String]) -> Binding<'w> {
        let count = words.iter().take_while(|it| it.starts_with('-')).count();
        let (options, operands) = words.split_at(count);
        let names_a_process =
            |it: &String| it == "--pid" || (!it.starts_with("--") && it.contains('p'));
        let is_mask = |word: &str| {
            word.chars()
                .all(|c| c.is_ascii_hexdigit() || "xX,".contains(c))
        };
        match operands {
            [_pid] if options.iter().any(names_a_process) => Binding::No,
            [] if has(options, &["-h", "--help", "-V", "--version"]) => Binding::No,
            [] if options.iter().any(names_a_process) => Binding::No,
            _ if !options.is_empty() => Binding::To(words),
            [mask, _, ..] if is_mask(mask) => Binding::To(words),
            [word, ..] if !is_mask(word) && !self.is_unknown(word) => Binding::No,
            _ => Binding::Maybe(words),
        }
    }
}

/// A program's words, without those of its variables that happen to have a binder's name.
pub(super) fn without_variables(mut words: Vec<String>, line: &str) -> Vec<String> {
    for name in ["numactl", "taskset", "dplace", "shifter", "mdrun"] {
        let is_command = || {
            ["\"", "'", " -"]
                .iter()
                .any(|end| line.contains(&format!("{name}{end}")))
        };
        if line.contains(name) && !is_command() {
            words.retain(|word| program(word) != name);
        }
    }
    words
}

fn has(words: &[String], any: &[&str]) -> bool {
    words.iter().any(|word| any.contains(&word.as_str()))
}

fn hwloc_bind(words: &[String]) -> Binding<'_> {
    let own = words.split(|word| word == "--").next().unwrap_or(words);
    let asks = has(
        own,
        &["--get", "-e", "--get-last-cpu-location", "--version"],
    );
    let only_memory = own.first().is_some_and(|it| it == "--membind") && !has(own, &["--cpubind"]);
    if asks || only_memory {
        Binding::No
    } else {
        Binding::Maybe(own)
    }
}

fn is_mdrun(name: &str) -> bool {
    ["mdrun", "mdrun_d", "mdrun_gpu"].contains(&name)
        || (name.starts_with("mdrun_mpi") && !name.contains('.'))
}

/// The sign of an mdrun with these arguments. By default mdrun pins its threads, but only if it finds its
/// CPU mask untouched.
fn mdrun_pins(words: &[String]) -> Option<FoundSign> {
    let pin = words
        .windows(2)
        .take(4 * REACH)
        .rfind(|pair| pair[0] == "-pin");
    match pin.map(|pair| pair[1].as_str()) {
        Some("off") => None,
        Some("on") => Some((Binder, "mdrun -pin on sets CPUs".into())),
        _ => Some((
            Mdrun,
            "mdrun pins its threads unless it has -pin off".into(),
        )),
    }
}

/// The option and its value, if a word is an option that binds.
fn binding_flag<'a>(word: &'a str, rest: &'a [String]) -> Option<(&'a str, &'a str)> {
    let next = rest.first().map_or("", String::as_str);
    let (flag, value) = word.split_once('=').unwrap_or((word, next));
    if !flag.starts_with(['-', '+']) {
        return None;
    }
    let lower = value.to_ascii_lowercase();
    let binds = match flag.replace(['-', '_'], "").as_str() {
        // This is PALS's option. srun's option of the same name has no such value, and is left as it is anyway.
        "cpubind" => lower.trim_start_matches("verbose,").starts_with("list:"),
        // Open MPI binds each rank to so many cores, or to those of the list.
        "mapby" => lower
            .split([':', ','])
            .any(|it| it.starts_with("pe=") || it.starts_with("pe-list=")),
        bare => BINDING_FLAGS.contains(&bare) && !["none", "off", "false"].contains(&&*lower),
    };
    binds.then_some((flag, value))
}

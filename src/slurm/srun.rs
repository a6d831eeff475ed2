//! Facts that only srun's own arguments tell, and the variables, called hints, that carry them to the nodes.
//!
//! The variables' names start with `SLURM`, so that `--export=NONE` does not drop them.

use std::collections::BTreeMap;

/// How the command line binds GPUs. srun exports `--accel-bind` in no release, and `--gpu-bind` not
/// in 22.05.
pub const BINDING_HINT: &str = "SLURM_GPU_AFFINITY_GPU_BIND";
/// Set under `--external-launcher`, with which MPI launchers start their proxies.
pub(super) const LAUNCHER_HINT: &str = "SLURM_GPU_AFFINITY_LAUNCHER";
/// Set under `--overlap`.
pub(super) const OVERLAP_HINT: &str = "SLURM_GPU_AFFINITY_OVERLAP";
/// Set under `--wait-for-children`.
pub(super) const CHILDREN_HINT: &str = "SLURM_GPU_AFFINITY_WAITS";
/// What srun found in the step's command.
pub const COMMAND_HINT: &str = "SLURM_GPU_AFFINITY_COMMAND";
/// Every such variable. Each is for one step alone.
pub const HINTS: [&str; 5] = [
    BINDING_HINT,
    LAUNCHER_HINT,
    OVERLAP_HINT,
    CHILDREN_HINT,
    COMMAND_HINT,
];

/// The long options that do not take the next word as their value: srun's in any checked release,
/// then pyxis's.
const LONG_FLAGS: &str = "async bcast compress consolidate-segments contiguous debugger-test \
    disable-status exact exclusive external-launcher help hold immediate interactive \
    kill-on-bad-exit label multi-prog nice no-allocate no-kill oom-kill-step overcommit overlap \
    oversubscribe parsable preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports \
    send-libs spread-job spread-segments stepmgr test-only unbuffered usage use-min-nodes verbose \
    version wait-for-children whole x11 \
    container-entrypoint-log container-mount-home container-readonly container-remap-root \
    container-writable no-container-entrypoint no-container-mount-home no-container-remap-root";
/// Options with a value whose whole name is the start of one of [`LONG_FLAGS`].
const LIKE_FLAGS: [&str; 2] = ["wait", "container"];
/// The short options whose values matter here, with their long names.
const SHORT_OPTIONS: [(char, &str); 4] = [
    ('C', "constraint"),
    ('D', "chdir"),
    ('G', "gpus"),
    ('p', "partition"),
];
/// The short options that take no value.
const SHORT_FLAGS: &str = "EHOQVXZhlsuv";
/// The short options that take a value only if it is attached.
const SHORT_WITH_OPTIONAL_VALUE: &str = "IKk";

/// The hints for srun's arguments, of which the first is its own name. `overlap` is srun's own
/// `SLURM_OVERLAP`. Each hint comes with its value, and with the number of words that follow its option.
pub fn hints(arguments: &[String], overlap: Option<&str>) -> BTreeMap<String, (String, usize)> {
    let mut hints = BTreeMap::new();
    let is_set = |value: &str| {
        value.is_empty()
            || value.eq_ignore_ascii_case("yes")
            || value.parse().is_ok_and(|number: i64| number != 0)
    };
    if overlap.is_some_and(is_set) {
        hints.insert(OVERLAP_HINT.into(), ("yes".into(), usize::MAX));
    }
    for (name, value, words_after) in components(arguments).flat_map(|component| component.options)
    {
        let abbreviates =
            |option: &str, least: usize| option.starts_with(name) && name.len() >= least;
        let (hint, hint_value) = match value {
            Some(value) if abbreviates("gpu-bind", 5) => (BINDING_HINT, value),
            Some(_) if abbreviates("accel-bind", 4) => (BINDING_HINT, "closest"),
            _ if abbreviates("external-launcher", 5) => (LAUNCHER_HINT, "yes"),
            _ if abbreviates("overlap", 5) => (OVERLAP_HINT, "yes"),
            _ if abbreviates("wait-for-children", 5) => (CHILDREN_HINT, "yes"),
            _ => continue,
        };
        // A binding that one option asks for is not undone by another's `none`.
        if !["none", "yes"].contains(&hint_value) || !hints.contains_key(hint) {
            hints.insert(hint.into(), (hint_value.into(), words_after));
        }
    }
    // The components share the hints, and a step wrongly taken to overlap would share its cores.
    if arguments.iter().any(|word| word == ":") {
        hints.remove(OVERLAP_HINT);
    }
    hints
}

/// The value of a long option, if the option comes before the command.
pub fn long_option<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    components(arguments).next()?.value(name)
}

/// The command and its arguments. Of a heterogeneous step, those of the first component.
pub fn command(arguments: &[String]) -> &[String] {
    components(arguments).next().map_or(&[], |it| it.command)
}

/// One component of a step. Only a heterogeneous step has more than one.
pub(super) struct Component<'a> {
    /// The long options and [`SHORT_OPTIONS`] before the command, each with its value and the number of words after it.
    pub options: Vec<(&'a str, Option<&'a str>, usize)>,
    pub command: &'a [String],
}

impl<'a> Component<'a> {
    pub fn value(&self, name: &str) -> Option<&'a str> {
        self.options.iter().rfind(|(found, ..)| *found == name)?.1
    }

    /// How many words the node is told that the command has. `--multi-prog` adds its file's text.
    pub fn words_on_node(&self) -> usize {
        let is_multi_prog = |name: &str| name.len() > 1 && "multi-prog".starts_with(name);
        if self.options.iter().any(|(name, ..)| is_multi_prog(name)) {
            self.command.len() + 1
        } else {
            self.command.len()
        }
    }
}

/// Splits srun's arguments into components. A lone colon starts the next component.
pub(super) fn components(arguments: &[String]) -> impl Iterator<Item = Component<'_>> {
    let words = arguments.get(1..).unwrap_or_default();
    words.split(|word| word == ":").map(component)
}

fn component(all: &[String]) -> Component<'_> {
    let mut options = Vec::new();
    let mut words = all.iter().map(String::as_str).peekable();
    while let Some(word) =
        words.next_if(|word| word.starts_with('-') && !["-", "--"].contains(word))
    {
        let after = words.len();
        // An unknown option is some plugin's, and may have no value.
        let mut value = || words.next_if(|next| !next.starts_with("--"));
        let Some(long) = word.strip_prefix("--") else {
            let rest = word[1..].trim_start_matches(|letter| SHORT_FLAGS.contains(letter));
            let value = if rest.len() == 1 && !SHORT_WITH_OPTIONAL_VALUE.contains(rest) {
                value()
            } else {
                rest.get(1..)
            };
            let known = SHORT_OPTIONS
                .iter()
                .find(|(letter, _)| rest.starts_with(*letter));
            options.extend(known.map(|&(_, long)| (long, value, after)));
            continue;
        };
        let is_flag =
            !LIKE_FLAGS.contains(&long) && LONG_FLAGS.split(' ').any(|flag| flag.starts_with(long));
        options.push(match long.split_once('=') {
            Some((name, value)) => (name, Some(value), after),
            None if is_flag => (long, None, after),
            None => (long, value(), after),
        });
    }
    words.next_if_eq(&"--");
    Component {
        options,
        command: &all[all.len() - words.count()..],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hints_of(line: &str) -> BTreeMap<String, String> {
        let hints = hints(&line.split(' ').map(String::from).collect::<Vec<_>>(), None);
        hints.into_iter().map(|(name, it)| (name, it.0)).collect()
    }

    #[test]
    fn only_the_options_before_the_command_are_sruns() {
        for (line, binding) in [
            ("srun python main.py --accel", None),
            ("srun -n 4 --exclusive ./app --gpu-bind=closest", None),
            ("srun -lK ./app --accel-bind g", None),
            ("srun --pty --container-writable ./app --accel g", None),
            ("srun -n4 -- ./app --accel g", None),
            (
                "srun -vn 4 --wait 5 --gpus 4 --accel g ./app",
                Some("closest"),
            ),
            (
                "srun --container x --gpu-b single:1 ./app",
                Some("single:1"),
            ),
            (
                "srun --some-plugins-flag --gpu-bind=map_gpu:1 ./app",
                Some("map_gpu:1"),
            ),
            (
                "srun -n1 ./a --gpu-bind=x : --gpu-bind=closest ./b",
                Some("closest"),
            ),
        ] {
            assert_eq!(
                hints_of(line).get(BINDING_HINT).map(String::as_str),
                binding,
                "{line}"
            );
        }
    }

    #[test]
    fn a_step_overlaps_only_if_that_is_certain() {
        let overlaps = |line| hints_of(line).contains_key(OVERLAP_HINT);
        assert!(overlaps("srun -n1 --overl app"));
        assert!(!overlaps("srun --overcommit app --overlap") && !overlaps("srun --overlap a : b"));
        let by_variable = ["1", "0", "no"].map(|value| hints(&[], Some(value)).len());
        assert_eq!(by_variable, [1, 0, 0]);
    }

    #[test]
    fn an_mpi_proxy_is_told_from_a_program_with_a_like_option() {
        let is_proxy = |line| hints_of(line).contains_key(LAUNCHER_HINT);
        assert!(is_proxy(
            "srun -N 2 -n 2 --input none --external-launcher hydra_pmi_proxy"
        ));
        assert!(!is_proxy("srun -N 2 app --external-launcher"));
    }
}

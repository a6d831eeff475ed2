//! srun's search of a step's command, and the variable that carries the result to the nodes.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::srun::{self, COMMAND_HINT};
use crate::script::{self, Command, CommandSigns, ScriptFiles, SignKind};
use crate::sys::Env;

/// Set for the steps of a job whose batch script binds itself.
pub const JOB_BINDS: &str = "SLURM_GPU_AFFINITY_JOB_BINDS";

/// Slurm's, pyxis's, CSCS's and Shifter's options that run the command in an image.
const IMAGE_OPTIONS: [&str; 5] = [
    "container",
    "container-image",
    "container-name",
    "environment",
    "image",
];
/// The name endings of the variables that stand for those options, or in which Slurm passes on a job's options.
const IMAGE_VARIABLES: [&str; 6] = [
    "SLURM_CONTAINER",
    "PYXIS_CONTAINER_IMAGE",
    "PYXIS_CONTAINER_NAME",
    "OPTION_pyxis_container_image",
    "OPTION_pyxis_container_name",
    "OPTION_pyxis_environment",
];
/// The reason why a step that runs in an image is unread.
pub const IN_AN_IMAGE: &str = "it runs in a container's image";
/// Root does not parse a hint that is longer than this.
const HINT_BYTES: usize = 16 << 10;

/// What srun tells the nodes about the step's command, as JSON in [`COMMAND_HINT`].
#[derive(Serialize, Deserialize)]
struct Hint {
    /// How many words each component's command has. srun's arguments are parsed without knowing
    /// other plugins' options, so the node checks that the right words were searched.
    words: Vec<usize>,
    /// For each other hint, how many words follow its option.
    words_after: BTreeMap<String, usize>,
    finding: CommandSigns,
}

/// The signs in the commands of an srun with these arguments, directory and variables.
pub fn scan_srun(
    arguments: &[String],
    directory: &Path,
    env: &Env,
    files: &dyn ScriptFiles,
) -> CommandSigns {
    let mut finding = CommandSigns::default();
    for component in srun::components(arguments) {
        let given = |option, name| component.value(option).or(env.get(name).map(|it| &**it));
        let directory = directory.join(given("chdir", "SLURM_REMOTE_CWD").unwrap_or(""));
        let prolog = given("task-prolog", "SLURM_TASK_PROLOG").filter(|&it| it != "none");
        let prolog = Vec::from_iter(prolog.map(String::from));
        if IMAGE_OPTIONS
            .iter()
            .any(|option| component.value(option).is_some())
        {
            finding.add(SignKind::Unread, IN_AN_IMAGE, None);
        }
        for words in [component.command, &prolog] {
            let command = Command {
                words,
                directory: &directory,
                env,
            };
            finding.merge(&script::scan(command, files));
        }
    }
    finding
}

/// The variables in which an srun with these arguments and variables passes its hints to the nodes.
pub fn hints(arguments: &[String], env: &Env, finding: CommandSigns) -> Env {
    let options = srun::hints(arguments, env.get("SLURM_OVERLAP").map(String::as_str));
    let hint = Hint {
        words: srun::components(arguments)
            .map(|it| it.words_on_node())
            .collect(),
        words_after: options
            .iter()
            .map(|(name, &(_, words_after))| (name.clone(), words_after))
            .collect(),
        finding,
    };
    let command = (
        COMMAND_HINT.into(),
        serde_json::to_string(&hint).unwrap_or_default(),
    );
    let options = options.into_iter().map(|(name, (value, _))| (name, value));
    options.chain([command]).collect()
}

/// The signs that srun found in a step whose command has this many words. If the option behind a hint turns out
/// to be one of the command's own words, that hint is removed from `env`.
pub fn sruns_finding(env: &mut Env, words: usize) -> CommandSigns {
    let text = env
        .get(COMMAND_HINT)
        .filter(|text| text.len() <= HINT_BYTES);
    let Some(hint) = text.and_then(|text| serde_json::from_str::<Hint>(text).ok()) else {
        let why = "srun did not read it, as the plugin is missing or older there";
        return with_variables(CommandSigns::unread(why), env);
    };
    for name in srun::HINTS {
        if hint
            .words_after
            .get(name)
            .is_some_and(|&after| after < words)
        {
            env.remove(name);
        }
    }
    let mut finding = hint.finding;
    if !hint.words.contains(&words) {
        let why = "srun's options hide where its command starts";
        finding.add(SignKind::Unread, why, None);
    }
    with_variables(finding, env)
}

/// Whether an unread step without GPUs may choose CPUs by their numbers. The job's script, and with it the
/// commands of its steps, has been searched only if the job has GPUs.
pub fn may_bind_unseen(finding: &CommandSigns, env: &Env) -> bool {
    let script_is_plain = env.contains_key("SLURM_JOB_GPUS") && !env.contains_key(JOB_BINDS);
    finding.get(SignKind::Unread).is_some() && !script_is_plain
}

/// Adds the signs among a step's variables.
pub fn with_variables(mut finding: CommandSigns, env: &Env) -> CommandSigns {
    let names_image = |name: &String| IMAGE_VARIABLES.iter().any(|end| name.ends_with(end));
    if env.keys().any(names_image) {
        finding.add(SignKind::Unread, IN_AN_IMAGE, None);
    }
    finding.with_variables(env)
}

//! In srun, sbatch and salloc, as the user: a wrong SPEC fails at submission.

use std::io::Write;
use std::sync::Once;

use gpu_affinity_core::config::{Arguments, Mode, Site, Spec, Tables};
use gpu_affinity_core::script::{CommandSigns, PATIENCE, scan_in_time};
use gpu_affinity_core::slurm::searching::Srun;
use gpu_affinity_core::slurm::{finding, srun};
use gpu_affinity_core::sys::calls::exit_now;
use gpu_affinity_core::sys::{Env, child, env};
use slurm_spank::{Context, SpankHandle};

use crate::{client_variables, passive, slurm, sys};

/// Called before the options are parsed. `help` is answered here, because srun would next ask for a
/// command, and sbatch would wait for a script.
pub fn start(spank: &mut SpankHandle) {
    slurm::register_option(spank);
    if let Some(text) = srun::long_option(&own_arguments(), slurm::OPTION) {
        exit_on_help(text);
    }
    client_variables::forget_submitting_job(spank);
    if slurm::arguments(spank).is_ok_and(|arguments| !arguments.disable) {
        client_variables::check_user_default();
    }
}

/// Called after the options are parsed.
pub fn check(spank: &SpankHandle, context: Context) {
    let unknown_release = passive::RELEASE.get().copied();
    let arguments = slurm::arguments(spank).unwrap_or(Arguments {
        disable: true,
        ..Arguments::default()
    });
    let text = slurm::option(spank, &Env::new());
    if let Some(text) = &text {
        exit_on_help(text);
    }
    let spec = match text.map(|text| text.parse::<Spec>()) {
        _ if arguments.disable => None,
        // Under `optional`, Slurm would ignore a returned error and submit the job.
        Some(Err(error)) => {
            slurm::print_stderr(&format!("--gpu-affinity: {error}"));
            exit_now(2);
        }
        Some(Ok(spec)) => Some(spec),
        None => None,
    };
    match (unknown_release, &spec) {
        (Some(release), Some(spec)) => passive::refuse_strict(release, spec),
        (None, _) if context == Context::Local => pass_hints(&arguments, spec.as_ref()),
        _ => {}
    }
}

fn exit_on_help(text: &str) {
    if let Some(help) = Spec::help(text) {
        let mut stdout = std::io::stdout();
        let written = stdout
            .write_all(help.as_bytes())
            .and_then(|()| stdout.flush());
        exit_now(if written.is_ok() { 0 } else { 2 });
    }
}

fn own_arguments() -> Vec<String> {
    std::env::args_os()
        .map(|word| word.to_string_lossy().into())
        .collect()
}

/// Tells the nodes what only srun's own arguments and the user's files show. srun calls this hook
/// for each component of a step, and the first call serves them all.
fn pass_hints(arguments: &Arguments, spec: Option<&Spec>) {
    static PASSED: Once = Once::new();
    PASSED.call_once(|| {
        let words = &own_arguments();
        let env = &env::own();
        let srun = Srun {
            words,
            env,
            arguments,
            spec,
        };
        let found = match srun.why_not_search(|| strongest_mode(&srun)) {
            Some(why) => CommandSigns::unread(why),
            None => {
                let directory = std::env::current_dir().unwrap_or_default();
                scan_in_time(|disk| finding::scan_srun(words, &directory, env, disk))
            }
        };
        let hints = finding::hints(words, env, found);
        for name in srun::HINTS {
            sys::set_own_variable(name, hints.get(name).map(String::as_str));
        }
    });
}

/// The strongest mode that the step could get, going by this host's copy of the TOML. If that copy
/// cannot be read, the answer is `strict`, since the nodes' copies may ask for any mode.
fn strongest_mode(srun: &Srun) -> Mode {
    let named = srun.arguments.config.as_deref();
    let read = || {
        let site = Site::load_tables(named, Tables::Placement).ok()?;
        Some(srun.strongest_mode(&site))
    };
    let mode = match named {
        // A TOML that `config=` names may be on a file server that srun does not otherwise need.
        Some(_) => child::answer_in_time(PATIENCE, read).unwrap_or(None),
        None => read(),
    };
    mode.unwrap_or(Mode::Strict)
}

//! What `plan` says of a job script: the kind of each srun line, and no placement.

use gpu_affinity_core::config::{Settings, Spec};
use gpu_affinity_core::place::report::table;
use gpu_affinity_core::script::{GpuAssignment, JobScript, SignKind, SrunLine, scan_in_time};
use gpu_affinity_core::slurm::finding::{scan_srun, with_variables};
use gpu_affinity_core::slurm::srun;
use gpu_affinity_core::sys::printable;
use serde_json::json;

use super::args::search;
use crate::input::process::own_env;
use crate::outcome::{Failure, print};

/// The most characters of a command that the table shows.
const COMMAND_WIDTH: usize = 48;

/// One srun line of the script.
#[derive(serde::Serialize)]
struct Row {
    line: usize,
    command: String,
    kind: &'static str,
    /// The sign that decided the kind.
    reason: Option<String>,
    cpu_bind: Option<String>,
}

/// Prints the script's srun lines, and its own kind.
pub fn print_sruns(script: &JobScript, settings: &Settings, as_json: bool) -> Result<(), Failure> {
    let rows = Vec::from_iter(script.sruns.iter().map(|srun| row(srun, settings)));
    let judgement = search(&script.words).judge(settings, GpuAssignment::default());
    let name = printable(&script.words[0]);
    let advice = if rows.is_empty() {
        "has no srun line, so it is one launcher; for its workers, run plan with -n1"
    } else {
        "is a job script, so no step was planned; to plan a step, give plan the options and the command of its srun line"
    };
    let own_kind = match &judgement.sign {
        Some(sign) => format!("the script as a whole is {}: {sign}", judgement.word()),
        None => "nothing in the script or its wrappers sets CPUs or picks a GPU".into(),
    };
    let notes = [own_kind, format!("{name} {advice}")];
    if as_json {
        let document = json!({"format": 1, "notes": notes, "tasks": [], "kind": judgement.word(),
            "local": null, "local_alone": null, "cause": null, "workers": [], "steps": rows});
        return print(&format!("{document}\n"));
    }
    let cells = |row: &Row| {
        let binding = row
            .cpu_bind
            .iter()
            .map(|value| format!("it has --cpu-bind={}", cut(value)));
        let why = Vec::from_iter(row.reason.iter().cloned().chain(binding));
        [
            row.line.to_string(),
            row.kind.into(),
            cut(&row.command),
            why.join("; "),
        ]
    };
    let mut text = String::new();
    if !rows.is_empty() {
        text += &table("LINE KIND SRUN'S-COMMAND WHY", rows.iter().map(cells));
    }
    text.extend(notes.iter().map(|note| format!("note: {note}\n")));
    print(&text)
}

fn row(line: &SrunLine, settings: &Settings) -> Row {
    let mut env = own_env();
    env.extend(line.assigned.clone());
    let found = scan_in_time(|disk| scan_srun(&line.words, &line.directory, &env, disk));
    let mut finding = with_variables(found, &env);
    let command = srun::command(&line.words);
    if let Some(word) = unknown_program(command) {
        finding.add(
            SignKind::Unread,
            &format!("{word} is known only when the job runs"),
            None,
        );
    }
    let spec = srun::long_option(&line.words, "gpu-affinity").and_then(|it| it.parse().ok());
    let mode = spec.as_ref().and_then(Spec::mode).unwrap_or(settings.mode);
    let judgement = finding.judge(
        &settings.under(mode.max(settings.floor)),
        GpuAssignment::default(),
    );
    let option = |name| srun::long_option(&line.words, name);
    let cpu_bind = option("cpu-bind").or(option("cpu_bind")).map(String::from);
    Row {
        line: line.line,
        command: Vec::from_iter(command.iter().flat_map(|word| word.split_whitespace())).join(" "),
        kind: judgement.word(),
        reason: judgement.sign.map(|sign| sign.to_string()),
        cpu_bind: cpu_bind.or(env.remove("SLURM_CPU_BIND")),
    }
}

/// Finds a variable that is used as the program's name, or as the command of a shell's `-c`.
fn unknown_program(command: &[String]) -> Option<&str> {
    let after_c = command
        .windows(2)
        .filter(|pair| ["-c", "-lc"].contains(&pair[0].as_str()));
    let commands = command.iter().take(1).chain(after_c.map(|pair| &pair[1]));
    let mut programs = commands.filter_map(|text| text.split_whitespace().next());
    programs.find(|word| word.starts_with('$') && !word.contains('/'))
}

fn cut(text: &str) -> String {
    match text.char_indices().nth(COMMAND_WIDTH) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

//! Tasks' placements, as `plan` and `show` print them.

use gpu_affinity_core::place::report::{TaskRow, task_table};
use gpu_affinity_core::sys::printable;
use serde_json::{Value, json};

use crate::outcome::{Failure, print};

/// Prints tasks as JSON, or as a table followed by the variables that they have in common. `more` is
/// what the command adds to the output, both as text and as fields of the JSON.
pub fn print_tasks(
    tasks: &[TaskRow],
    notes: &[String],
    more: (String, Value),
    json: bool,
) -> Result<(), Failure> {
    let (more_text, more_fields) = more;
    if json {
        let mut document = json!({"format": 1, "notes": notes, "tasks": tasks});
        for (name, value) in more_fields.as_object().into_iter().flatten() {
            document[name] = value.clone();
        }
        return print(&format!("{document}\n"));
    }
    let mut text = task_table(tasks);
    for (name, value) in tasks.iter().take(1).flat_map(|task| &task.env) {
        let in_common = !name.starts_with("GPU_AFFINITY_")
            && tasks.iter().all(|task| task.env.get(name) == Some(value));
        if in_common && let Some(value) = value {
            text += &format!("{name}={}\n", printable(value));
        }
    }
    text += &more_text;
    text.extend(notes.iter().map(|note| format!("note: {note}\n")));
    print(&text)
}

//! Other SPANK plugins that bind tasks, and so would undo this one's work or have theirs undone.

use gpu_affinity_core::slurm::plugstack::{Entry, Plugstack};

use super::finding::{Diagnosis, DoctorCheck};

/// Each such plugin's file name, and the argument, if any, that makes it bind only the steps that ask for it.
const BINDERS: [(&str, Option<&str>); 2] = [
    ("mpibind_slurm.so", Some("default_off")),
    ("auto-affinity.so", None),
];

pub fn check(stack: &Plugstack) -> Vec<Diagnosis> {
    if stack.arguments().disable {
        return Vec::new();
    }
    stack.entries.iter().filter_map(judge).collect()
}

fn judge(entry: &Entry) -> Option<Diagnosis> {
    let (name, opt_in) = BINDERS.iter().find(|it| entry.plugin.ends_with(it.0))?;
    let mut words = entry.arguments.iter().flat_map(|it| it.split(','));
    let file = entry.file.display();
    Some(if words.any(|word| Some(word) == *opt_in) {
        Diagnosis::advice(
            DoctorCheck::Plugstack,
            format!("{file} loads {name}, so a step that turns it on is bound by both plugins"),
            "have such steps say --gpu-affinity=off, or take its line out",
        )
    } else {
        Diagnosis::fault(
            DoctorCheck::Plugstack,
            format!(
                "{file} loads {name}, which binds tasks too, so each plugin would undo the other's binding"
            ),
            "keep only one of the two",
        )
    })
}

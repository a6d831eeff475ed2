//! `GPU_AFFINITY_SET` records the variables that the plugin exported, so that a nested step can tell them from
//! the user's own.
//!
//! The value is `NAME=value;NAME=value`, with `%` and `;` in a value written `%25` and `%3B`.

use crate::numbering;
use crate::sys::env::unset;
use crate::sys::{Changes, Env};

const RECORD: &str = "GPU_AFFINITY_SET";

/// The changes that unset each variable which an outer step exported and the user has not changed since.
pub fn stale(env: &Env) -> Changes {
    let names = still_ours(env).map(|(name, _)| name);
    unset(names.chain(env.contains_key(RECORD).then_some(RECORD)))
}

/// Like [`stale`], for a launcher's worker. Slurm does not run between the launcher and the worker to write the
/// GPU masks again, so the GPU masks are kept.
pub fn stale_for_worker(env: &Env) -> Changes {
    let names = still_ours(env).map(|(name, _)| name);
    unset(names.filter(|name| !numbering::variables().any(|it| it == *name)))
}

/// Adds to `changes` the new value of `GPU_AFFINITY_SET`, which records them.
pub fn recorded(env: &Env, mut changes: Changes) -> Changes {
    let mut ours: Env = still_ours(env)
        .map(|(name, value)| (name.to_owned(), value))
        .collect();
    for (name, value) in &changes {
        let was_ours = ours.remove(name).is_some();
        let Some(value) = value else {
            continue;
        };
        // Slurm writes its GPU masks again for each step, and a value that the user had set stays the user's.
        let is_slurms =
            numbering::slurms_masks().any(|mask| mask == name) && env.contains_key(name);
        let is_users = env.get(name) == Some(value);
        if was_ours || !(is_slurms || is_users) {
            ours.insert(name.clone(), value.clone());
        }
    }
    let entry = |(name, value): (&String, &String)| {
        format!("{name}={}", value.replace('%', "%25").replace(';', "%3B"))
    };
    let record = ours.iter().map(entry).collect::<Vec<_>>().join(";");
    changes.insert(RECORD.into(), (!record.is_empty()).then_some(record));
    changes
}

/// The recorded variables that still have their recorded value.
fn still_ours(env: &Env) -> impl Iterator<Item = (&str, String)> {
    let entries = env
        .get(RECORD)
        .into_iter()
        .flat_map(|record| record.split(';'))
        .filter_map(|entry| entry.split_once('='));
    let entries =
        entries.map(|(name, value)| (name, value.replace("%3B", ";").replace("%25", "%")));
    // The user can forge the record, so it must never cause one of Slurm's variables to be unset.
    entries.filter(|(name, value)| env.get(*name) == Some(value) && !name.starts_with("SLURM"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numbering::CUDA;
    use crate::sys::env::apply;

    #[test]
    fn a_nested_step_takes_back_only_what_the_outer_one_exported() {
        let pairs = |pairs: &[(&str, &str)]| -> Env {
            pairs.iter().map(|&(a, b)| (a.into(), b.into())).collect()
        };
        let mut env = pairs(&[(CUDA, "0,1"), ("USERS", "same")]);
        let set = pairs(&[
            (CUDA, "0,1"),
            ("USERS", "same"),
            ("MAP", "0:0;1:%3B"),
            ("EDITED", "ours"),
        ]);
        let changes = recorded(
            &env,
            set.into_iter()
                .map(|(name, value)| (name, Some(value)))
                .collect(),
        );
        apply(&mut env, &changes);
        env.insert("EDITED".into(), "theirs".into());
        assert_eq!(stale(&env), unset(["MAP", RECORD]));
    }
}

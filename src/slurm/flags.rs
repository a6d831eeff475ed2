//! What the user asked of Slurm, from the step's variables before any task starts.
//!
//! By `task_init`, Slurm's automatic binding also shows as `mask_cpu`, so the variables are copied before then.

use super::srun::BINDING_HINT;
use crate::config::Mem;
use crate::plan::{CpuBind, MemBind};
use crate::sys::{CpuSet, Env};

/// A variable's value as a count above 0.
pub(crate) fn count(env: &Env, name: &str) -> Option<usize> {
    let count: u32 = env.get(name)?.parse().ok()?;
    (count > 0).then_some(count as usize)
}

/// The `--cpu-bind` that the user typed.
pub(crate) fn cpu_bind(env: &Env) -> CpuBind {
    let value = env.get("SLURM_CPU_BIND").map_or("", String::as_str);
    let has = |word: &str| value.contains(word);
    if has("map_") || has("mask_") {
        CpuBind::Explicit
    } else if has("none") || value.split(',').any(|word| word == "no") {
        CpuBind::Unbound
    } else if ["sockets", "ldom", "rank", "boards"].into_iter().any(has) {
        CpuBind::Automatic
    } else {
        // `cores` and `threads` name a granularity, not a place.
        CpuBind::Unset
    }
}

/// Whether the user wants each task bound to whole cores.
pub(crate) fn binds_whole_cores(env: &Env) -> bool {
    env.get("SLURM_CPU_BIND")
        .is_some_and(|value| value.contains("cores"))
}

/// The `--distribution` that the user typed, if it orders the CPUs within a node.
pub(crate) fn cpu_distribution(env: &Env) -> Option<&str> {
    let value = env.get("SLURM_DISTRIBUTION")?;
    value.contains(':').then_some(value)
}

/// The `--mem-bind` that the user gave.
pub(crate) fn mem_bind(env: &Env) -> MemBind {
    let given = |name: &'static str| Some((name, env.get(name)?));
    match ["SLURM_MEM_BIND", "SBATCH_MEM_BIND"]
        .into_iter()
        .find_map(given)
    {
        None => MemBind::Unset,
        Some((_, value)) if !value.contains("local") => MemBind::Fixed,
        Some((name, _)) if env.contains_key(&format!("{name}_PREFER")) => {
            MemBind::Local(Mem::Preferred)
        }
        Some(_) => MemBind::Local(Mem::Bind),
    }
}

/// Whether the user has Slurm print each task's CPU mask, with `--cpu-bind=verbose`.
pub(crate) fn prints_masks(env: &Env) -> bool {
    let value = env.get("SLURM_CPU_BIND").map_or("", String::as_str);
    value
        .split(',')
        .any(|word| word == "verbose" || word == "v")
}

/// The union of the CPU masks that task/affinity gave the tasks, from a task's variables.
pub(crate) fn slurms_masks(env: &Env) -> Option<CpuSet> {
    if !env.get("SLURM_CPU_BIND_TYPE")?.contains("mask_cpu") {
        return None;
    }
    let masks = env
        .get("SLURM_CPU_BIND_LIST")?
        .split(',')
        .map(|mask| CpuSet::from_mask(mask.split('*').next()?).ok());
    masks
        .collect::<Option<Vec<_>>>()
        .map(|masks| masks.iter().collect())
}

/// The kind of GPU binding in a `--gpu-bind` or `--tres-bind` value: `closest`, `per_task`. `None`
/// if it binds no GPU.
pub(crate) fn gpu_binding(value: &str) -> Option<&str> {
    let of_gpus = |entry| match str::split_once(entry, ':') {
        Some(("gpu" | "gres/gpu", kind)) => Some(kind),
        Some((other, _)) if other.starts_with("gres/") || other == "nic" => None,
        _ => Some(entry),
    };
    let kind = value.split(['+', ';']).find_map(of_gpus)?;
    let kind = kind.strip_prefix("verbose,").unwrap_or(kind);
    let kind = kind.split([':', ',']).next()?;
    (!["", "none", "verbose"].contains(&kind)).then_some(kind)
}

/// Whether a task's variables say that Slurm bound GPUs to it.
pub(crate) fn binds_gpus(task_env: &Env) -> bool {
    let value = task_env.get("SLURMD_TRES_BIND");
    value.is_some_and(|value| gpu_binding(value).is_some())
}

/// Whether Slurm may give the tasks their GPUs unevenly, because it goes by nearness or by a list.
pub(crate) fn gpus_may_be_uneven(env: &Env) -> bool {
    let kind = |name: &str| env.get(name).and_then(|value| gpu_binding(value));
    if env.contains_key("SLURM_TRES_BIND") {
        return kind("SLURM_TRES_BIND").is_some_and(|kind| !["per_task", "single"].contains(&kind));
    }
    // Before 23.02, `single` too goes by nearness.
    let binding = kind(BINDING_HINT).or(kind("SLURM_GPU_BIND"));
    binding.is_some_and(|kind| kind != "per_task") || env.contains_key("SLURM_NTASKS_PER_GPU")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_typed_cpu_bind_counts() {
        // The values that Slurm 22.05 and 24.11 export.
        for (value, threads, expected) in [
            ("quiet", false, CpuBind::Unset),
            ("quiet,threads", true, CpuBind::Unset),
            ("quiet,threads", false, CpuBind::Unset),
            ("quiet,corescores", true, CpuBind::Unset),
            ("quiet,sockets", false, CpuBind::Automatic),
            ("quiet,none", false, CpuBind::Unbound),
            ("verbose,threads,map_cpu:0,4", true, CpuBind::Explicit),
        ] {
            let mut env = Env::from([("SLURM_CPU_BIND".into(), value.into())]);
            env.extend(threads.then(|| ("SLURM_THREADS_PER_CORE".into(), "1".into())));
            assert_eq!(cpu_bind(&env), expected, "{value}");
        }
    }

    #[test]
    fn gpu_bindings_of_both_releases() {
        assert_eq!(gpu_binding("gpu:single:2"), Some("single"));
        assert_eq!(
            gpu_binding("gres/nic:closest+gres/gpu:verbose,per_task:1"),
            Some("per_task")
        );
        assert_eq!(gpu_binding("map_gpu:0,1"), Some("map_gpu"));
        assert_eq!(gpu_binding("gres/gpu:none"), None);
        assert_eq!(gpu_binding("gres/nic:closest"), None);
    }
}

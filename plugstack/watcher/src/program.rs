//! The programs that must keep the CPUs that they were given.
//!
//! `numactl -C` fails on a CPU outside its current mask, and a launcher divides its mask among its
//! workers. So the watcher waits for the program that they start.

use gpu_affinity_core::script::{self, SignKind};
use gpu_affinity_core::sys::Env;

/// What a process's program means for the watcher.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// It has not been read since its `exec`.
    Unread,
    /// It is setuid, or a task before its `exec`. It is never moved.
    Unreadable,
    /// It only starts another.
    Wrapper,
    /// It binds its threads or its children by the mask that it finds, and is never moved.
    BindsItself,
    Other,
}

/// Programs that only start another.
#[rustfmt::skip]
const STARTERS: [&str; 38] = [
    "numactl", "taskset", "hwloc-bind", "likwid-pin", "mpibind", "gpu-affinity",
    "sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "env", "time", "timeout", "nohup",
    "apptainer", "singularity", "starter", "starter-suid", "enroot", "podman", "conmon", "crun", "runc",
    "slurmstepd", "srun", "mpirun", "mpiexec", "prterun", "prted", "orted", "hydra_pmi_proxy",
    "torchrun", "deepspeed", "accelerate",
];

impl Program {
    /// `name` is the kernel's name for the process, and `arguments` is its command line.
    pub fn of(name: &str, arguments: &[String], env: &Env) -> Self {
        let found = script::scan_words(arguments);
        let has = |kind| found.get(kind).is_some();
        // A script's interpreter comes first, and then the script.
        let is_python = arguments.first().is_some_and(|it| it.contains("python"));
        let programs = arguments.iter().take(if is_python { 2 } else { 1 });
        let is_starter =
            |program: &str| STARTERS.contains(&program.split('.').next().unwrap_or(""));
        let mut names = programs.map(|word| file_name(word)).chain([name]);
        if has(SignKind::Binder) || has(SignKind::Mdrun) || script::openmp_binds(env) {
            Self::BindsItself
        } else if names.any(is_starter) || has(SignKind::Ours) {
            Self::Wrapper
        } else {
            Self::Other
        }
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shells_launchers_and_binders_are_told_from_programs() {
        use Program::{BindsItself, Other, Wrapper};
        for (name, command, expected) in [
            ("select_gpu", "/bin/bash ./select_gpu ./app", Wrapper),
            (
                "pt_elastic",
                "/opt/bin/python3 /opt/bin/torchrun train.py",
                Wrapper,
            ),
            ("mpirun.mpich", "mpirun.mpich -n 4 app", Wrapper),
            ("nsys", "nsys profile gpu-affinity exec -- app", Wrapper),
            (
                "nsys",
                "nsys profile /usr/bin/numactl -C 3 app",
                BindsItself,
            ),
            (
                "vllm",
                "python3 /opt/bin/vllm serve --numa-bind",
                BindsItself,
            ),
            ("gmx", "gmx mdrun -s a.tpr", BindsItself),
            ("gmx", "gmx mdrun -pin off", Other),
            ("app", "app OMP_PROC_BIND=spread", BindsItself),
            ("app", "app OMP_PLACES=cores", BindsItself),
            (
                "app",
                "app KMP_AFFINITY=granularity=fine,compact",
                BindsItself,
            ),
            ("app", "app GOMP_CPU_AFFINITY=0-3", BindsItself),
            ("app", "app OMP_PROC_BIND=FALSE OMP_PLACES=cores", Other),
            ("app", "app KMP_AFFINITY=verbose,none", Other),
            ("python3", "python3 train.py --env time", Other),
            (
                "python3",
                "python3 /home/gpu-affinity/train.py --no-numactl",
                Other,
            ),
            ("lmp", "lmp time", Other),
            ("ray::Worker", "", Other),
        ] {
            let (variables, words): (Vec<_>, Vec<_>) = command
                .split_whitespace()
                .partition(|word| word.contains('='));
            let pairs = variables.iter().filter_map(|pair| pair.split_once('='));
            let env = pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let words: Vec<String> = words.into_iter().map(Into::into).collect();
            assert_eq!(Program::of(name, &words, &env), expected, "{command}");
        }
    }
}

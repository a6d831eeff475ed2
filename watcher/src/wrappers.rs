//! Programs that only start another, and must keep the CPUs that they were given.
//!
//! `numactl -C` fails on a CPU outside its current mask, and a launcher divides its mask among its
//! workers. So the watcher waits for the program that they start.

/// Programs that set the CPUs of the command that follows.
const BINDERS: [&str; 6] = [
    "numactl",
    "taskset",
    "hwloc-bind",
    "likwid-pin",
    "mpibind",
    "gpu-affinity",
];

#[rustfmt::skip]
const STARTERS: [&str; 32] = [
    "sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "env", "time", "timeout", "nohup",
    "apptainer", "singularity", "starter", "starter-suid", "enroot", "podman", "conmon", "crun", "runc",
    "slurmstepd", "srun", "mpirun", "mpiexec", "prterun", "prted", "orted", "hydra_pmi_proxy",
    "torchrun", "deepspeed", "accelerate",
];

/// Whether a command or a script has a program in it that sets CPUs.
pub fn names_a_binder(text: &str) -> bool {
    let is_in_a_name = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '/' | '.');
    let mut words = text.split(|c| !is_in_a_name(c));
    words.any(|word| BINDERS.contains(&file_name(word)))
}

/// `name` is the kernel's for the process, and `arguments` its command line.
pub fn is_wrapper(name: &str, arguments: &[String]) -> bool {
    // A script's interpreter comes first, and then the script.
    let programs = arguments.iter().take(2).map(|word| file_name(word));
    let is_starter = |program: &str| STARTERS.contains(&program.split('.').next().unwrap_or(""));
    let is_script_of_python = arguments
        .first()
        .is_some_and(|first| first.contains("python"));
    is_starter(name)
        || programs
            .take(1 + usize::from(is_script_of_python))
            .any(is_starter)
        || arguments.iter().any(|word| names_a_binder(word))
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shells_launchers_and_binders_are_wrappers_and_programs_are_not() {
        for (name, command, expected) in [
            ("select_gpu", "/bin/bash ./select_gpu ./app", true),
            (
                "pt_elastic",
                "/opt/bin/python3 /opt/bin/torchrun train.py",
                true,
            ),
            ("mpirun.mpich", "mpirun.mpich -n 4 app", true),
            ("nsys", "nsys profile /usr/bin/numactl -C 3 app", true),
            ("python3", "python3 train.py --env time", false),
            (
                "python3",
                "python3 /home/gpu-affinity/train.py --no-numactl",
                false,
            ),
            ("lmp", "lmp time", false),
            ("ray::Worker", "", false),
        ] {
            let arguments: Vec<String> = command.split_whitespace().map(Into::into).collect();
            assert_eq!(is_wrapper(name, &arguments), expected, "{command}");
        }
    }
}

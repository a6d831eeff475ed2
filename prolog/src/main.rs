//! `gpu-affinity-prolog`, for Slurm's `Prolog=` and `HealthCheckProgram=`.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    gpu_affinity_prolog::main()
}

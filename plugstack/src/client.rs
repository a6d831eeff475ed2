//! In srun, sbatch and salloc: a wrong SPEC fails at submission.

use gpu_affinity_core::config::Spec;
use gpu_affinity_core::env::Env;
use gpu_affinity_core::step::{BINDING_HINT, binding_hint};
use slurm_spank::{Context, SpankHandle};

use crate::{slurm, sys};

pub fn check(spank: &SpankHandle, context: Context) {
    if slurm::arguments(spank).map_or(true, |arguments| arguments.disable) {
        return;
    }
    if let Some(Err(error)) = slurm::option(spank, &Env::new()).map(|text| text.parse::<Spec>()) {
        slurm::tell(&format!("--gpu-affinity: {error}"));
        // Under `optional`, Slurm would ignore a returned error and submit the job.
        sys::exit_now(2);
    }
    if context == Context::Local {
        let arguments: Vec<String> = std::env::args_os()
            .map(|argument| argument.to_string_lossy().into())
            .collect();
        if let Some(hint) = binding_hint(&arguments) {
            sys::set_own_variable(BINDING_HINT, &hint);
        }
    }
}

//! The GPU mask that leaves a runtime with one pair, so that it starts no other GPU.
//!
//! The entries come from the GPU masks that this process already has, and not from our map of the machine.
//! So a wrong map cannot lead to another job's GPU.

use gpu_affinity_core::numbering::{CUDA, HIP, ROCR};
use gpu_affinity_core::sys::{Changes, Env};
use itertools::Itertools;

use crate::commands::bench::runtime::Api;

/// The changes to `env` after which these two of the runtime's devices are its devices 0 and 1.
pub fn only(api: Api, env: &Env, devices: [usize; 2]) -> Changes {
    let set = |name: &str, entries: [String; 2]| (name.to_owned(), Some(entries.join(",")));
    if api == Api::Cuda {
        return Changes::from([set(CUDA, entries(env.get(CUDA), devices))]);
    }
    // The numbers in HIP's GPU mask are positions in ROCR's. Only ROCR's mask keeps a GPU from being started.
    let of_hip = entries(env.get(HIP).or(env.get(CUDA)), devices);
    match of_hip.each_ref().map(|entry| entry.parse()) {
        [Ok(a), Ok(b)] => Changes::from([
            set(ROCR, entries(env.get(ROCR), [a, b])),
            (HIP.into(), None),
            (CUDA.into(), None),
        ]),
        _ => Changes::from([set(HIP, of_hip)]),
    }
}

/// The entries of a GPU mask at these positions. Without a mask, each device is named by its position.
fn entries(mask: Option<&String>, positions: [usize; 2]) -> [String; 2] {
    positions.map(|position| match mask {
        // HIP skips an entry that is repeated.
        Some(mask) => mask.split(',').unique().nth(position).unwrap_or("").into(),
        None => position.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The masks for devices 0 and 2, as `NAME=VALUE` with spaces between them.
    fn narrowed(api: Api, masks: &[(&str, &str)]) -> String {
        let mut env = Env::from_iter(
            masks
                .iter()
                .map(|&(name, value)| (name.into(), value.into())),
        );
        let changes = only(api, &env, [0, 2]);
        gpu_affinity_core::sys::env::apply(&mut env, &changes);
        let masks = env.iter().map(|(name, value)| format!("{name}={value}"));
        masks.map(|it| it.replace("_VISIBLE_DEVICES", "")).join(" ")
    }

    #[test]
    fn the_pair_is_taken_from_the_masks_that_the_job_has() {
        assert_eq!(narrowed(Api::Cuda, &[]), "CUDA=0,2");
        assert_eq!(
            narrowed(Api::Cuda, &[(CUDA, "GPU-a,GPU-b,GPU-c")]),
            "CUDA=GPU-a,GPU-c"
        );
        assert_eq!(narrowed(Api::Hip, &[(ROCR, "7,5,3")]), "ROCR=7,3");
        assert_eq!(
            narrowed(Api::Hip, &[(ROCR, "7,5,3"), (HIP, "1,1,2,0")]),
            "ROCR=5,7"
        );
        assert_eq!(narrowed(Api::Hip, &[(CUDA, "4,5,6")]), "ROCR=4,6");
        assert_eq!(narrowed(Api::Hip, &[(HIP, "GPU-a,1,2")]), "HIP=GPU-a,2");
    }
}

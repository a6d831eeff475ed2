//! Clusters whose Slurm knows of no GPU, so that no step is given one and any may use them all.

use std::path::Path;

use super::{conf_lines, conf_pairs, conf_path, conf_value};

/// A node with a GPU's driver has one of these.
const SIGNS_OF_A_GPU: [&str; 3] = ["/proc/driver/nvidia", "/dev/kfd", "/dev/dri/renderD128"];

/// Whether this node seems to have GPUs, and Slurm knows of none. On a node without GPUs, this opens no file.
pub fn has_unlisted_gpus() -> bool {
    if !SIGNS_OF_A_GPU.iter().any(|sign| Path::new(sign).exists()) {
        return false;
    }
    let Some(conf) = conf_path() else {
        return false;
    };
    let gres_conf = || conf_lines(&conf.with_file_name("gres.conf")).unwrap_or_default();
    conf_lines(&conf).is_ok_and(|slurm_conf| !lists_gpus(&slurm_conf, gres_conf))
}

/// `GresTypes=gpu` is not enough, since HyperPod sets it for accounting alone. A dynamic node has no
/// `Gres=` in slurm.conf, but needs gres.conf.
fn lists_gpus(slurm_conf: &[String], gres_conf: impl FnOnce() -> Vec<String>) -> bool {
    let has_gpu = |list: &str| {
        list.split([',', ':'])
            .any(|it| it.eq_ignore_ascii_case("gpu"))
    };
    let mut pairs = slurm_conf.iter().flat_map(|line| conf_pairs(line));
    conf_value(slurm_conf, "GresTypes").is_some_and(has_gpu)
        && (!gres_conf().is_empty()
            || pairs.any(|(key, value)| key.eq_ignore_ascii_case("Gres") && has_gpu(value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_knows_of_gpus_if_it_has_their_type_and_some_node_may_have_one() {
        let lines = |text: &str| Vec::from_iter(text.lines().map(String::from));
        for (slurm_conf, gres_conf, expected) in [
            ("NodeName=n1", "", false),
            ("GresTypes=nic\nNodeName=n1", "AutoDetect=nvml", false),
            ("GresTypes=gpu\nNodeName=n1 Gres=nic:1", "", false),
            ("GresTypes=nic,gpu", "AutoDetect=nvml", true),
            ("GresTypes=gpu\nNodeName=n1 Gres=nic:1,gpu:a100:4", "", true),
        ] {
            let found = lists_gpus(&lines(slurm_conf), || lines(gres_conf));
            assert_eq!(found, expected, "{slurm_conf}");
        }
    }
}

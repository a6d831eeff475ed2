//! The `[nic]` table, with the examples of docs/hardware.md as they are printed there.

use gpu_affinity_testkit::machines;

use crate::fleet;
use crate::run::{json_with, tasks};

/// The page's TOML example that holds this word.
fn example(word: &str) -> &'static str {
    let blocks = include_str!("../../../docs/hardware.md")
        .split("```toml\n")
        .skip(1);
    let mut blocks = blocks.filter_map(|rest| rest.split("```").next());
    blocks.find(|block| block.contains(word)).unwrap()
}

#[test]
fn cray_mpich_gets_one_mapping_for_all_ranks() {
    let plan = json_with(
        machines::frontier().tree().path(),
        example("MPICH_OFI_NIC_MAPPING"),
        "plan -n16",
    );
    assert_eq!(tasks(&plan, "/env/MPICH_OFI_NIC_POLICY"), ["USER"; 16]);
    assert_eq!(
        tasks(&plan, "/env/MPICH_OFI_NIC_MAPPING"),
        ["0:0,1,8,9;1:2,3,10,11;2:4,5,12,13;3:6,7,14,15"; 16]
    );
}

#[test]
fn nccl_gets_every_compute_port_of_the_node_even_in_a_small_job() {
    let plan = json_with(
        machines::hgx_h100().tree().path(),
        example("NCCL_IB_HCA"),
        "plan --gpus 0,7",
    );
    assert_eq!(
        tasks(&plan, "/env/NCCL_IB_HCA"),
        ["=mlx5_0:1,mlx5_1:1,mlx5_4:1,mlx5_5:1"; 2]
    );
    assert_eq!(
        tasks(&plan, "/env/UCX_NET_DEVICES"),
        ["mlx5_0:1", "mlx5_5:1"]
    );
}

#[test]
fn patterns_match_names_ports_and_addresses_and_deny_wins() {
    let tree = machines::lab_sparse_nvidia().tree();
    let nics = |keys: &str| {
        tasks(
            &json_with(tree.path(), &format!("[nic]\n{keys}"), "plan"),
            "/nics",
        )
    };
    assert_eq!(
        nics("deny = ['mlx5_0', 'mlx5_3:1']"),
        ["mlx5_1:1", "mlx5_1:1", "mlx5_2:1", "mlx5_2:1"]
    );
    assert_eq!(nics("allow = ['0000:e?:*']"), ["mlx5_4:1"; 4]);
    assert_eq!(nics("allow = ['mlx5_*']\ndeny = ['*']"), [""; 4]);
}

#[test]
fn allow_overrules_the_guess_that_ports_manage_nvswitches() {
    let plan = json_with(
        fleet::b200_management().tree().path(),
        "[nic]\nallow = ['mlx5_0']",
        "plan",
    );
    assert_eq!(tasks(&plan, "/nics"), ["mlx5_0:1"; 2]);
}

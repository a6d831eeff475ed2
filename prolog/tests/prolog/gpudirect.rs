//! GPUDirect RDMA readiness, which is only ever a note.

use gpu_affinity_core::config::HealthCheck;
use gpu_affinity_testkit::CpuVendor::Amd;
use gpu_affinity_testkit::{efa, infiniband, nvidia};

use crate::nodes::{Tree, assert_has, devices, server};

const PEERMEM: &str = "sys/module/nvidia_peermem/version";

#[test]
fn without_peermem_the_note_says_whether_dma_buf_can_serve() {
    let machine = server(Amd, [nvidia(0), infiniband("mlx5_0")]);
    assert_eq!(Tree::of(&machine).summary(), "");
    for (module, release, expected) in [
        (
            "Open Kernel Module for x86_64",
            "5.14.0-427.el9",
            "only libraries that use DMA-BUF",
        ),
        (
            "Open Kernel Module for x86_64",
            "5.4.0-150",
            "probably unavailable",
        ),
        ("x86_64 Kernel Module", "6.8.0-45", "probably unavailable"),
    ] {
        let tree = (Tree::of(&machine).without(PEERMEM))
            .with(
                "proc/driver/nvidia/version",
                format!("NVRM version: NVIDIA UNIX {module}  550.54"),
            )
            .with("proc/sys/kernel/osrelease", release);
        assert_eq!(tree.report("").verdict(), "pass");
        assert_has(&tree.finding(HealthCheck::GpudirectRdma).message, expected);
    }
}

#[test]
fn peermem_is_not_asked_for_where_it_has_no_use() {
    for slots in [vec![nvidia(0)], vec![nvidia(0), efa("rdmap0")]] {
        assert_eq!(Tree::of(&server(Amd, slots)).without(PEERMEM).summary(), "");
    }
}

#[test]
fn a_translated_nic_beside_pass_through_gpus_is_noted() {
    let mut machine = server(Amd, [nvidia(0), infiniband("mlx5_0")]).iommu("DMA-FQ");
    machine.gpus_mut()[0].iommu = Some("identity".into());
    let tree = Tree::of(&machine);
    assert_eq!(tree.summary(), "note gpudirect-rdma");
    assert_eq!(
        devices(&tree.finding(HealthCheck::GpudirectRdma)),
        ["0000:02:00.0"]
    );
}

//! The offered lines keep all that they do not mean to change.

use crate::site::{Site, four_numa, two_sockets};

const TWO: &str = "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2";

#[test]
fn links_move_with_their_gpus_and_flags_stay() {
    let gres = "Name=gpu File=/dev/nvidia2 Links=-1,1,2,3 Flags=nvidia_gpu_env
Name=gpu File=/dev/nvidia0 Links=1,-1,4,5\nName=gpu File=/dev/nvidia1 Links=2,4,-1,6
Name=gpu File=/dev/nvidia3 Links=3,5,6,-1\n";
    let site = Site::with(&four_numa(), "Sockets=2 CoresPerSocket=8 Gres=gpu:4", gres);
    site.cure();
    let expected = [
        (0, "0-3", "-1,4,1,5"),
        (1, "4-7", "4,-1,2,6"),
        (2, "8-11", "1,2,-1,3"),
        (3, "12-15", "5,6,3,-1"),
    ];
    let line = |(minor, cores, links)| {
        format!(
            "NodeName=dgx[01-16] Name=gpu File=/dev/nvidia{minor} Cores={cores} Links={links} Flags=nvidia_gpu_env\n"
        )
    };
    assert_eq!(site.read("gres.conf"), expected.map(line).concat());
}

#[test]
fn each_gpu_keeps_its_type_and_the_types_are_put_in_order() {
    let gres = "Name=gpu Type=big File=/dev/nvidia0\nName=gpu Type=small File=/dev/nvidia1\nName=shard Count=8\n";
    let site = Site::with(
        &two_sockets(),
        &format!("{TWO} Gres=gpu:small:1,gpu:big:1,shard:8"),
        gres,
    );
    site.finds(
        &["advice gres-order", "advice gres-cores"],
        "GPU 0 is /dev/nvidia1",
    );
    assert!(site.cure().contains("Gres=gpu:big:1,gpu:small:1,shard:8\n"));
    assert_eq!(
        site.read("gres.conf"),
        "NodeName=dgx[01-16] Name=gpu Type=big File=/dev/nvidia0 Cores=0-3\n\
         NodeName=dgx[01-16] Name=gpu Type=small File=/dev/nvidia1 Cores=4-7\nName=shard Count=8\n"
    );
}

#[test]
fn a_gpu_that_was_left_out_stays_out_behind_a_device_cgroup() {
    let gres = "Name=gpu File=/dev/nvidia1 Cores=4-7\n";
    let site = Site::with(&two_sockets(), &format!("{TWO} Gres=gpu:1"), gres);
    site.edit("cgroup.conf", "Devices=yes", "Devices=no");
    site.finds(
        &["fault gres-order", "advice confinement"],
        "another job's GPU",
    );
    assert!(
        site.cure()
            .contains("# cgroup.conf, in place of line 2:\nConstrainDevices=yes\n")
    );
    assert_eq!(site.read("gres.conf"), gres);
}

#[test]
fn lines_that_serve_other_nodes_are_kept_for_them() {
    let site = Site::with(
        &two_sockets(),
        &format!("{TWO} Gres=gpu:2"),
        "Name=gpu File=/dev/nvidia[0-1]\n",
    );
    site.add("NodeName=old[1-3] Gres=gpu:2\nNodeName=c[1-9]");
    site.cure();
    assert!(
        site.read("gres.conf")
            .starts_with("NodeName=old[1-3] Name=gpu File=/dev/nvidia[0-1]\nNodeName=dgx[01-16] ")
    );

    let own = "NodeName=dgx16 Name=gpu File=/dev/nvidia[2-3]\n";
    let gres = "NodeName=dgx[01-08],old1 Name=gpu File=/dev/nvidia[0-1]\n# Rack 2\n\
                NodeName=dgx[09-15] Name=gpu File=/dev/nvidia[0-1]\n";
    site.write("gres.conf", &format!("{gres}{own}"));
    assert!(site.cure().contains("other lines for dgx16, which stay"));
    assert_eq!(
        site.read("gres.conf"),
        format!(
            "NodeName=old1 Name=gpu File=/dev/nvidia[0-1]\n# Rack 2\n\
             NodeName=dgx[01-15] Name=gpu File=/dev/nvidia0 Cores=0-3\n\
             NodeName=dgx[01-15] Name=gpu File=/dev/nvidia1 Cores=4-7\n{own}"
        )
    );
}

#[test]
fn the_nodes_line_keeps_its_other_keys_wherever_it_stands() {
    let site = Site::with(&four_numa(), "", "AutoDetect=nvml");
    site.edit("slurm.conf", "NodeName=dgx[01-16]", "Include nodes.conf");
    let defaults = "NodeName=DEFAULT Boards=1 SocketsPerBoard=2 CoresPerSocket=8\n";
    let node = "NodeName = dgx[01-16] Reason=\"rack \\#4\" \\\n  Gres=gpu:4 CPUs=16\n";
    site.write("nodes.conf", &format!("{defaults}{node}"));
    assert!(
        site.cure()
            .contains("# nodes.conf, in place of lines 2-3:\n")
    );
    let node = "NodeName=dgx[01-16] Reason=\"rack \\#4\" Gres=gpu:4 CPUs=16 SocketsPerBoard=4 CoresPerSocket=4\n";
    assert_eq!(site.read("nodes.conf"), format!("{defaults}{node}"));
}

#[test]
fn a_nic_is_not_left_with_cores_that_the_new_sockets_forbid() {
    let node = "Sockets=2 CoresPerSocket=8 Gres=gpu:4,nic:1";
    let site = Site::with(
        &four_numa(),
        node,
        "AutoDetect=nvml\nName=nic File=/dev/ib0 Cores=8-15\n",
    );
    site.release(25, 11);
    assert!(
        site.cure()
            .contains("NodeName=dgx[01-16] Name=nic File=/dev/ib0 Cores=8-11\n")
    );
}

//! gres.conf's order and `Cores=`, and the suggested lines.

use std::process::Command;

use gpu_affinity_testkit::{Cpus, Machine, cpulist, machines, nvidia};

use crate::site::{GRES, Site};

#[test]
fn minor_order_is_a_fault_only_without_a_device_cgroup() {
    let site = Site::new();
    let mut lines: Vec<&str> = GRES.lines().collect();
    lines.sort();
    site.write("gres.conf", &lines.join("\n"));
    site.finds(
        &["advice gres-order"],
        "Slurm's GPU 0 is /dev/nvidia0, but the runtime's is /dev/nvidia2",
    );
    site.edit("cgroup.conf", "ConstrainDevices=yes", "");
    site.finds(
        &["fault gres-order", "advice confinement"],
        "another job's GPU",
    );
    site.write("gres.conf", "AutoDetect=nvidia");
    site.finds(
        &["fault gres-order", "advice confinement"],
        "another job's GPU",
    );
    site.write("gres.conf", "AutoDetect=nvml");
    site.finds(&["advice confinement"], "");
}

#[test]
fn a_file_that_is_no_gpu_or_no_file_at_all() {
    let site = Site::new();
    site.edit("gres.conf", "NodeName=other ", "");
    site.finds(&["fault gres-order"], "/dev/nvidia9");
    site.remove("gres.conf");
    site.finds(&["fault gres-order"], "no device file");
}

#[test]
fn cores_that_are_far_missing_or_cpu_numbers() {
    let site = Site::new();
    site.edit("gres.conf", "48-63", "0-15");
    site.finds(&["fault gres-cores"], "it is near 48-63");
    site.edit("gres.conf", "0-15", "48-63,176-191");
    site.finds(&["fault gres-cores"], "it is near 48-63");
    site.edit("gres.conf", "Cores=48-63,176-191", "");
    site.finds(&["advice gres-cores"], "no Cores=");
}

#[test]
fn part_of_a_socket_is_widened_by_22_05_and_refused_by_24_11() {
    let site = Site::new();
    site.edit(
        "slurm.conf",
        "Sockets=8 CoresPerSocket=16",
        "Sockets=2 CoresPerSocket=64",
    );
    site.edit("slurm.conf", "numa_node_as_socket", "config_overrides");
    site.finds(&["fault gres-cores"], "invalidates the node");
    site.edit("scontrol", "24.11.5", "22.05.8");
    site.plugin("0x160508");
    site.finds(&["advice gres-cores"], "any of 0-63");

    let lines = site.lines();
    for expected in [
        "\nSlurmdParameters=config_overrides,numa_node_as_socket\n",
        "\nNodeName=dgx[01-16] Gres=gpu:a100:8 Sockets=8 CoresPerSocket=16\n",
        ":\nNodeName=dgx07 Name=gpu Type=a100 File=/dev/nvidia2 Cores=48-63\n",
        "no setting of Slurm 22.05",
    ] {
        assert!(lines.contains(expected), "{lines}");
    }
}

#[test]
fn the_lines_never_replace_what_may_describe_mig() {
    let site = Site::new();
    for gres in [
        "AutoDetect=nvml",
        "Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap12",
    ] {
        site.write("gres.conf", gres);
        let lines = site.lines();
        assert!(
            lines.starts_with("# gres.conf: ") && lines.lines().all(|it| it.starts_with('#')),
            "{lines}"
        );
    }
    site.write("gres.conf", "AutoDetect=nvidia");
    assert!(
        site.lines()
            .contains("AutoDetect=off Name=gpu Type=a100 File=/dev/nvidia2 Cores=48-63")
    );
}

#[test]
fn amd_lines_are_in_kfd_order() {
    let site = Site::on(&machines::lab_sparse_amd());
    site.remove("gres.conf");
    let lines = site.lines();
    let minors: Vec<&str> = lines
        .split("renderD")
        .skip(1)
        .map(|rest| &rest[..3])
        .collect();
    assert_eq!(minors, ["128", "129", "130", "131"]);
}

/// gres.conf(5) defines `Cores=` as lstopo's logical numbers. Many Xeons alternate CPUs between sockets.
#[test]
fn core_numbers_are_hwlocs_when_the_kernel_interleaves_sockets() {
    let mut machine = Machine::new(Cpus {
        sockets: 2,
        numa_per_socket: 2,
        ..Cpus::default()
    });
    for cpu in &mut machine.cpus {
        (cpu.socket, cpu.l3, cpu.numa) = (cpu.core % 2, cpu.core % 2, cpu.core % 4);
    }
    let site = Site::on(&machine.host_bridge("0000:80", Some(1), [nvidia(0)]));
    site.edit(
        "slurm.conf",
        "Sockets=8 CoresPerSocket=16",
        "Sockets=2 CoresPerSocket=8",
    );
    site.remove("gres.conf");
    let mut hwloc = Command::new("hwloc-calc");
    hwloc
        .arg("--input")
        .arg(site.root())
        .args(["--pi", "--lo", "--intersect", "core", "numa:1"]);
    let cores = cpulist::parse(&String::from_utf8(hwloc.output().unwrap().stdout).unwrap());
    assert_eq!(cores.len(), 4);
    let lines = site.lines();
    assert!(
        lines.contains(&format!("Cores={}\n", cpulist::format(&cores))),
        "{cores:?} {lines}"
    );
}

#[test]
fn it_says_so_where_no_setting_helps() {
    let unequal = Site::on(&machines::lab_sparse_nvidia().offline([0, 1]));
    unequal.edit(
        "slurm.conf",
        " Sockets=8 CoresPerSocket=16",
        " CoresPerSocket=4",
    );
    unequal.remove("gres.conf");
    assert!(
        unequal.lines().starts_with("# No Slurm setting can"),
        "{}",
        unequal.lines()
    );

    let layout = Cpus {
        sockets: 2,
        ..Cpus::default()
    };
    let hidden = Site::on(&Machine::new(layout).flat_bus("0000:00", None, [nvidia(0)]));
    hidden.write("gres.conf", "Name=gpu File=/dev/nvidia0");
    hidden.finds(&["advice locality"], "gpu-affinity import");
}

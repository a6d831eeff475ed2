//! Slurm's files as people write them, and what `doctor` cannot judge.

use std::process::Command;

use crate::site::{Site, two_sockets};

fn right() -> Site {
    let node = "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 Gres=gpu:2";
    let gres = "Name=gpu File=/dev/nvidia0 Cores=0-3\nName=gpu File=/dev/nvidia1 Cores=4-7\n";
    Site::with(&two_sockets(), node, gres)
}

#[test]
fn every_spelling_that_slurm_takes_is_right() {
    let site = right();
    let plugins = "TaskPlugin=task/cgroup,task/affinity";
    site.edit("slurm.conf", plugins, "ClusterName=Big\ninclude %c.conf");
    site.write(
        "big.conf",
        "taskplugin = \"task/cgroup,task/affinity\" # both\n",
    );
    for file in ["slurm.conf", "gres.conf", "cgroup.conf"] {
        site.edit(file, "\n", " \r\n\r\n");
    }
    site.edit("gres.conf", " Cores=", " \\\r\n\tCORES = ");
    site.finds(&[], "");
}

#[test]
fn a_line_that_slurm_refuses_is_named_with_its_cause() {
    let site = right();
    for (file, from, to, cause) in [
        (
            "slurm.conf",
            "SlurmUser",
            "\u{feff}SlurmUser",
            "slurm.conf, line 1: the file starts with a byte-order",
        ),
        (
            "slurm.conf",
            "GresTypes=gpu",
            "GresTypes=gpu, mps",
            "line 4: \"mps\" is not Key=value",
        ),
        (
            "slurm.conf",
            "gpu\n",
            "gpu\nInclude conf.d/*.conf\n",
            "Slurm expands no *",
        ),
        (
            "slurm.conf",
            "gpu\n",
            "gpu\n  Include cgroup.conf\n",
            "the very start",
        ),
        ("cgroup.conf", "yes\nC", "yes C", "needs a line of its own"),
        (
            "gres.conf",
            "Cores=4",
            "Core\x1b=4",
            "line 2: \"Core\\u{1b}=4-7\" is not",
        ),
        (
            "slurm.conf",
            "] Sockets",
            "]\u{a0}Sockets",
            "no-break space",
        ),
        (
            "slurm.conf",
            "Sockets=2",
            "Sockets=2.0",
            "Sockets= must be a number",
        ),
        ("gres.conf", "Cores=4", "Core=4", "Core= is not a key"),
    ] {
        let old = site.read(file);
        site.edit(file, from, to);
        let text = site.says(&[]);
        assert!(
            text.contains("fault: syntax: ") && text.contains(cause),
            "{cause}\n{text}"
        );
        assert!(!text.contains("in place of"), "{text}");
        site.write(file, &old);
    }
}

#[test]
fn what_was_not_judged_is_said() {
    let site = right();
    let text = site.says(&["--node-name", "dgx7"]);
    assert!(
        text.starts_with("advice: unjudged: no NodeName= line of slurm.conf has dgx7"),
        "{text}"
    );
    let text = site.says(&["--slurm-version", "27.05", "--ignore", "release"]);
    assert!(
        text.starts_with("advice: unjudged: the rules of Slurm 27.05"),
        "{text}"
    );

    let mut lstopo = Command::new("lstopo-no-graphics");
    lstopo
        .args(["--input", ".", "node.xml"])
        .env("HWLOC_COMPONENTS", "linux,stop");
    assert!(lstopo.current_dir(site.root()).status().unwrap().success());
    let text = site.says_of("node.xml", &[]);
    assert!(
        text.starts_with("advice: unjudged: the machine does not show which device file"),
        "{text}"
    );
}

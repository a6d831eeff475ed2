//! Changes that an administrator makes while steps run. The jobs are root's, so that they can.

use gpu_affinity_lab::{Guest, PLUGIN, User};

use crate::{apart, cpus_of, whole_job};

/// `stack TEXT` replaces plugstack.conf. `cgroup STEP` is a step's directory. `attribute STEP NAME
/// VALUE` sets one of its attributes, by the x86-64 system call, since the guest has no setfattr.
const TOOLS: &str = r#"
stack() { echo "$*" >/etc/slurm/plugstack.conf; }
root=/sys/fs/cgroup cpus=user/cpuset.cpus; [ ! -d $root/cpuset ] || root+=/cpuset cpus=cpuset.cpus
cgroup() { local own=$(</proc/self/cpuset); echo $root${own%/step_batch*}/step_$1; }
attribute() { perl -e '@a = @ARGV; syscall(188, @a, length $a[2], 0) == 0 or die $!' $(cgroup $1) trusted.gpu_affinity.$2 "$3" || exit; }
cpu='--exact -n2 -c2 --gres=none'
"#;

/// A trade for `srun -n4 -c2 --gpus=4` by a release that writes only the `swap` attribute.
const RELEASED_TRADE: &str = "stack; start old -n4 -c2 --gpus=4
    attribute 0 swap '0>4,1>5,2>6,3>7,8>12,9>13,10>14,11>15'
    echo 4-7,12-15 >$(cgroup 0)/$cpus";

/// `LAB_RELEASED_PLUGIN` names a build of any earlier release, which then starts the first step.
pub fn an_upgrade_keeps_later_steps_apart(guest: &Guest) {
    let mut before = RELEASED_TRADE.to_owned();
    if let Ok(path) = std::env::var("LAB_RELEASED_PLUGIN") {
        guest.put("/usr/local/lib/old.so", std::fs::read(path).unwrap(), 0o644);
        before = "stack optional /usr/local/lib/old.so; start old -n4 -c2 --gpus=4".into();
    }
    let script = format!(
        "{TOOLS}{before}
        echo \"old runs on $(<$(cgroup 0)/$cpus)\"
        stack optional {PLUGIN}; start a $cpu; start b $cpu
        end old; released old; start gpu -n2 -c2 --gpus=2 --gpu-affinity=strict"
    );
    let job = whole_job(guest, User::Root, &script);
    assert!(job.stdout.contains("old runs on 4-7,12-15\n"), "{job}");
    let both = format!("{},{}", cpus_of(&job, "a"), cpus_of(&job, "b"));
    assert_eq!(
        gpu_affinity_testkit::cpulist::parse(&both),
        [0, 1, 2, 3, 8, 9, 10, 11].into(),
        "{job}"
    );
    apart(&job, &["a", "b", "gpu"]);
}

pub fn trouble_is_logged_and_shares_no_core(guest: &Guest) {
    let script = format!(
        "{TOOLS}start gpu -n4 -c2 --gpus=4
        stack optional {PLUGIN} disable=yes config=/etc/unread.toml; start disabled -n1 -c2 --gres=none
        stack optional {PLUGIN}; attribute 0 cores '2 of a later release'; start future -n1 -c2 --gres=none
        attribute 0 cores '1 damaged'; stack optional {PLUGIN} config=/etc/absent.toml; start damaged -n1 -c2 --gres=none
        stack optional {PLUGIN}
        chmod 644 /run/gpu-affinity.lock; start unlocked -n1 -c2 --gres=none
        chmod 600 /run/gpu-affinity.lock"
    );
    let job = whole_job(guest, User::Root, &script);
    assert_eq!(cpus_of(&job, "gpu"), "4-7,12-15", "{job}");
    apart(&job, &["gpu", "disabled", "future", "damaged", "unlocked"]);
    let log = guest.slurmd_log("n1");
    assert!(!log.contains("unread.toml"), "{log}");
    for trouble in [
        "its version is \"2\"",
        "is damaged",
        "/etc/absent.toml",
        "a user other than root owns it or can open it",
    ] {
        assert!(log.contains(trouble), "{trouble}");
    }
}

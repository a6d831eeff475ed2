//! `exec` and `show`, bound for real to this host's first two CPUs, on a described machine that has
//! its GPUs the other way round.

use std::io::Write;
use std::process::Command;

use gpu_affinity_testkit::{Cpus, Machine, infiniband, nvidia, switch};

use crate::run::{PROGRAM, data, skipped, stderr, stdout};

/// Prints the worker's rank, CPUs, device and NIC, from the kernel and its variables.
const WORKER: &str = r#"echo "$LOCAL_RANK $(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status) $GPU_AFFINITY_DEVICES $UCX_NET_DEVICES""#;

struct Host(tempfile::TempDir);

impl Host {
    /// `None` where this process may not use CPUs 0 and 1.
    fn new() -> Option<Self> {
        let allowed = Command::new("taskset")
            .args(["-c", "0,1", "nproc"])
            .output()
            .is_ok_and(|output| output.stdout == b"2\n");
        if !allowed {
            skipped("needs CPUs 0 and 1");
            return None;
        }
        let machine = Machine::new(Cpus {
            sockets: 2,
            cores_per_numa: 1,
            threads: 1,
            ..Cpus::default()
        })
        .host_bridge(
            "0000:10",
            Some(1),
            [switch([nvidia(1), infiniband("mlx5_0")])],
        )
        .host_bridge(
            "0000:20",
            Some(0),
            [switch([nvidia(0), infiniband("mlx5_1")])],
        );
        Some(Self(machine.tree()))
    }

    fn program(&self) -> String {
        format!(
            "{PROGRAM} --node {} --config {}",
            self.0.path().display(),
            data("empty.toml").display()
        )
    }

    /// Runs a line of shell on both CPUs, with `$GA` for the program and `$WORKER` for a script.
    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("taskset");
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("GA", self.program())
            .env("WORKER", WORKER);
        command.args(["-c", "0,1", "sh", "-c", line]);
        command
    }
}

#[test]
fn each_launchers_workers_are_placed() {
    let Some(host) = Host::new() else { return };
    for (rank, size) in [
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
        ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
        ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ] {
        // The launcher has bound every rank to CPU 0 by a rule of its own.
        let line = format!(
            "for r in 0 1; do SLURM_LOCALID=0 {rank}=$r {size}=2 taskset -c 0 $GA exec --gpu-affinity strict,mem=off -- sh -c \"$WORKER\"; done"
        );
        assert_eq!(
            stdout(&mut host.shell(&line)),
            " 1 0 mlx5_0:1\n 0 1 mlx5_1:1\n",
            "{rank}"
        );
    }
}

#[test]
fn exec_becomes_the_command() {
    let Some(host) = Host::new() else { return };
    let output = host
        .shell(
            "echo $$; LOCAL_RANK=0 exec $GA exec --gpu-affinity mem=off -- sh -c 'echo $$; exit 7'",
        )
        .output()
        .unwrap();
    let pids: Vec<&str> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    assert_eq!((output.status.code(), pids[0]), (Some(7), pids[1]));
}

#[test]
fn exec_says_why_it_runs_nothing() {
    let Some(host) = Host::new() else { return };
    for (line, code, why) in [
        (
            "$GA exec -- echo ran",
            2,
            "looked for LOCAL_RANK, OMPI_COMM_WORLD_LOCAL_RANK, MV2_COMM_WORLD_LOCAL_RANK, MPI_LOCALRANKID, PALS_LOCAL_RANKID, SLURM_LOCALID",
        ),
        (
            "LOCAL_RANK=0 $GA exec --gpu-affinity mem=off -- /no/such",
            2,
            "cannot run \"/no/such\"",
        ),
        (
            "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 CUDA_VISIBLE_DEVICES=0 taskset -c 0 $GA exec --gpu-affinity strict -- echo ran",
            1,
            "holds none of them",
        ),
    ] {
        let message = stderr(&mut host.shell(line), code);
        assert!(message.contains(why), "{message}");
    }
}

#[test]
fn show_judges_a_task_with_or_without_placement() {
    let Some(host) = Host::new() else { return };
    let rank = "CUDA_DEVICE_MAX_CONNECTIONS=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2";
    let far = host
        .shell(&format!("{rank} taskset -c 0 $GA show"))
        .output()
        .unwrap();
    let text = String::from_utf8(far.stdout).unwrap();
    assert_eq!(far.status.code(), Some(1));
    assert!(text.contains("remote\nCUDA_DEVICE_MAX_CONNECTIONS=1\nnote: not local: the CPUs next to the task's GPU are 1\n"), "{text}");
    let near = stdout(&mut host.shell(&format!(
        "{rank} $GA exec --gpu-affinity mem=off,visible=own -- $GA show --json"
    )));
    let task = &serde_json::from_str::<serde_json::Value>(&near).unwrap()["tasks"][0];
    assert_eq!(
        [
            &task["cpus"],
            &task["locality"],
            &task["nics"][0],
            &task["env"]["CUDA_VISIBLE_DEVICES"]
        ],
        ["1", "numa", "mlx5_0:1", "0"]
    );
}

/// Optional: it runs where PyTorch's `torchrun` is on the PATH.
#[test]
fn real_torchrun_drives_exec() {
    if Command::new("sh")
        .args(["-c", "command -v torchrun"])
        .output()
        .unwrap()
        .stdout
        .is_empty()
    {
        return skipped("torchrun is not on the PATH");
    }
    let Some(host) = Host::new() else { return };
    let line = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29531 --no-python \
        $GA exec --gpu-affinity strict,mem=off -- sh -c \"$WORKER\" | sort";
    let output = host.shell(line).output().unwrap();
    std::io::stdout().write_all(&output.stderr).unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "0 1 0 mlx5_0:1\n1 0 1 mlx5_1:1\n"
    );
}

//! `bench` against a stand-in whose rates follow from where the kernel says that the pages are.

use gpu_affinity_lab::Guest;
use serde_json::json;

use crate::{json, runtime};

pub fn finds_each_gpus_numa_node_and_a_wrong_map(guest: &Guest) {
    let bench =
        runtime::install(guest) + "srun --exclusive --gpus=4 -n1 -c16 gpu-affinity bench --mib 1";
    let result = json(&guest.user(&format!("{bench} --json")).ok());
    assert_eq!(result["orders"][0]["verdict"], "agrees");
    let machine = guest.machine();
    for (device, gpu) in machine.gpus().into_iter().enumerate() {
        let (found, near) = (&result["gpus"][device], gpu.numa.unwrap());
        // The stand-in's rates, which it halves if the thread is not where the pages are.
        for numa in 0..4 {
            let far = [12.0, 10.0].map(|rate| rate + f64::from(numa));
            let expected = if numa == near { [24.0, 20.0] } else { far };
            let measured = &found["bandwidth"][numa as usize];
            let rates = ["to_gpu", "from_gpu"].map(|way| measured[way]["median"].clone());
            assert_eq!(rates, expected, "NUMA node {numa} of {found}");
        }
        assert_eq!(found["gpu"], gpu.address.to_string());
        assert_eq!(found["fastest_numa"], near);
        assert_eq!(
            found["near_to_far"],
            json!({"to_gpu": 2.0, "from_gpu": 2.0})
        );
        assert_eq!(found["verdict"], "agrees");
    }

    // The firmware is wrong about the first GPU, and the override that `bench` prints cures that.
    let first = machine.gpus()[0].address;
    let wrong = bench.replace(&format!("{first}=3"), &format!("{first}=2"));
    let job = guest.user(&wrong);
    let advice = format!("set numa = 2 under [devices.\"{first}\"]");
    assert!(job.status == 1 && job.stdout.contains(&advice), "{job}");
    assert_eq!(job.stdout.matches("disagrees").count(), 1, "{job}");
    guest.configure(|site| site.toml(&format!("[devices.\"{first}\"]\nnuma = 2\n")));
    // On a terminal there is a progress bar.
    let (exports, _) = wrong.split_once('\n').unwrap();
    let on_terminal = "TERM=xterm script -qec 'gpu-affinity bench --mib 1' /dev/null";
    let job = guest.user(&format!("{exports}\n{on_terminal}")).ok();
    assert!(
        job.stdout.contains("CUDA: starting") && job.stdout.contains("0%"),
        "{job}"
    );
}

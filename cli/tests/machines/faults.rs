//! Each file, link and directory that discovery reads, in turn missing, empty or garbage.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use gpu_affinity_core::config::{Mode, NicSettings, Settings};
use gpu_affinity_core::network::{Network, UcxSetup};
use gpu_affinity_core::node::{Driver, Node};
use gpu_affinity_core::place::{PlacementContext, PlannedStep, place};
use gpu_affinity_core::plan::{Locality, Pool, Request, Task};
use gpu_affinity_core::sys::{Directory, Files};
use gpu_affinity_testkit::{Cpus, Device, Kind, Machine, intel, machines, slingshot};

/// Notes the paths that are asked for.
struct Watch(Directory, RefCell<BTreeSet<String>>);

impl Watch {
    fn at(&self, path: &str) -> &Directory {
        self.1.borrow_mut().insert(path.to_owned());
        &self.0
    }
}

impl Files for Watch {
    fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        self.at(path).read(path, limit)
    }
    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        self.at(path).list(path)
    }
    fn link(&self, path: &str) -> io::Result<String> {
        self.at(path).link(path)
    }
}

const GARBAGE: [&[u8]; 5] = [
    b"",
    b"\n",
    b"\xff\xfe\0 not a value \x1b\n",
    b"99999999999999999999\n",
    b"-7\n",
];

/// Calls `judge` with `path` gone, and then with each kind of wrong thing in its place.
fn break_in_turn(path: &Path, aside: &Path, mut judge: impl FnMut(&str)) {
    fs::rename(path, aside).unwrap();
    judge("missing");
    for bytes in GARBAGE {
        fs::write(path, bytes).unwrap();
        judge(&format!("a file of {:?}", String::from_utf8_lossy(bytes)));
    }
    fs::remove_file(path).unwrap();
    symlink("../garbage", path).unwrap();
    judge("a link to nothing");
    fs::remove_file(path).unwrap();
    fs::create_dir(path).unwrap();
    judge("an empty directory");
    fs::remove_dir(path).unwrap();
    fs::rename(aside, path).unwrap();
}

fn described<'a>(machine: &'a Machine, address: &str) -> &'a Device {
    machine
        .devices
        .iter()
        .find(|device| device.address.to_string() == address)
        .unwrap()
}

/// Checks every claim of the plans against the description. Returns how many tasks were placed.
fn assert_truthful(machine: &Machine, node: &Node, fault: &str) -> usize {
    for gpu in &node.gpus {
        let device = described(machine, &gpu.pci.address.to_string());
        assert!(
            gpu.device_file()
                .is_none_or(|file| Some(file) == device.device_file()),
            "{fault}"
        );
        if let (Driver::Amd(Some(kfd)), Kind::Amd(amd)) = (&gpu.driver, &device.kind) {
            assert_eq!(kfd.node, amd.kfd_node, "{fault}");
        }
    }
    let task = |gpu| Task {
        gpus: vec![gpu],
        cpus: node.cpus(),
    };
    let request = Request {
        tasks: node.gpu_indices().map(task).collect(),
        pool: Pool::Job(node.cpus()),
        ..Request::default()
    };
    let mut placed = 0;
    for mode in [Mode::Auto, Mode::Strict] {
        let context = PlacementContext {
            node,
            network: &Network::default(),
            nic: &NicSettings::default(),
            settings: &Settings {
                mode,
                ..Settings::default()
            },
            ucx: &UcxSetup::default,
        };
        let Ok(PlannedStep { plan, .. }) = place(context, request.clone()) else {
            assert!(
                mode == Mode::Strict && node.gpus.iter().any(|gpu| gpu.pci.numa.is_empty()),
                "{fault}"
            );
            continue;
        };
        for task in plan
            .tasks
            .iter()
            .filter(|task| task.locality != Locality::Unknown)
        {
            let local = machine.local_cpus(described(
                machine,
                &node.gpu(task.gpus[0]).pci.address.to_string(),
            ));
            let is_local = task.cpus.iter().all(|cpu| local.contains(&cpu));
            assert_eq!(
                task.locality == Locality::Numa,
                is_local,
                "{fault}: {task:?}"
            );
            assert!(is_local || mode == Mode::Auto, "{fault}: {task:?}");
            placed += 1;
        }
    }
    placed
}

fn break_everything(machine: &Machine) {
    let tree = machine.tree();
    let watch = Watch(Directory(tree.path().into()), RefCell::default());
    let whole = Node::discover(&watch).unwrap();
    assert_eq!(
        assert_truthful(machine, &whole, "nothing"),
        2 * whole.gpus.len()
    );

    let (mut errors, mut unknown, mut cases) = (0, 0, 0);
    // The directories and links on the way to a file are read too.
    let asked = watch.1.take();
    let paths: BTreeSet<&Path> = asked
        .iter()
        .flat_map(|path| Path::new(path).ancestors())
        .collect();
    let aside: PathBuf = tree.path().join("aside");
    for path in paths
        .into_iter()
        .filter(|path| path.parent().is_some() && tree.path().join(path).exists())
    {
        break_in_turn(&tree.path().join(path), &aside, |how| {
            let fault = format!("{} is {how}", path.display());
            cases += 1;
            match Node::discover(&watch.0) {
                Ok(node) => {
                    unknown +=
                        usize::from(assert_truthful(machine, &node, &fault) < 2 * whole.gpus.len())
                }
                Err(error) => {
                    let message = error.to_string();
                    assert!(
                        !error.path.is_empty() && !message.contains(char::is_control),
                        "{fault}: {message:?}"
                    );
                    errors += 1;
                }
            }
        });
    }
    println!("{cases} faults: {errors} errors, {unknown} with a GPU unknown or unseen");
    assert!(errors > 0 && unknown > 0 && errors + unknown < cases);
}

#[test]
fn of_an_nvidia_node() {
    break_everything(&machines::lab_sparse_nvidia());
}

#[test]
fn of_an_amd_node() {
    break_everything(&machines::lab_sparse_amd());
}

#[test]
fn of_an_intel_node_with_one_socket() {
    let machine = Machine::new(Cpus {
        numa_per_socket: 2,
        ..Cpus::default()
    })
    .cpuless_node(2, true)
    .host_bridge("0000:10", Some(1), [intel(128, 2), slingshot(0)])
    .host_bridge("0000:90", Some(0), [intel(129, 2)]);
    break_everything(&machine);
}

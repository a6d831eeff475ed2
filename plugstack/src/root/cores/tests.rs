//! Root's reads and writes, on a temporary tree shaped like Slurm's cgroups.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use gpu_affinity_core::config::Settings;
use gpu_affinity_core::node::GpuIndex;
use gpu_affinity_core::plan::{Pool, Request, Task};
use gpu_affinity_core::slurm::cgroup::read_cpus;
use gpu_affinity_core::sys::Directory;
use gpu_affinity_testkit::machines;
use tempfile::TempDir;

use super::steps::{RECORD, SWAP};
use super::*;

const JOB: u32 = 7;
/// The one task of each step.
const PID: i32 = 100;

/// A job on the lab's node: GPUs 0-3 have the slices 12-13, 14-15, 4-5 and 6-7.
struct Job {
    root: TempDir,
    unified: bool,
    node: Node,
    attributes: RefCell<BTreeMap<(PathBuf, String), String>>,
    /// Written just before the next record, as by a step without the lock.
    racing: RefCell<Option<(u32, &'static str)>>,
    fails: RefCell<Option<&'static str>>,
    bound: RefCell<CpuSet>,
    log: RefCell<String>,
}

fn on_both_versions(test: impl Fn(&Job)) {
    let tree = machines::lab_sparse_nvidia().tree();
    for unified in [false, true] {
        test(&Job {
            root: tempfile::tempdir().unwrap(),
            unified,
            node: Node::discover(&Directory(tree.path().into())).unwrap(),
            attributes: RefCell::default(),
            racing: RefCell::default(),
            fails: RefCell::default(),
            bound: RefCell::default(),
            log: RefCell::default(),
        });
    }
}

impl CgroupOps for Job {
    fn attribute(&self, path: &Path, name: &CStr) -> io::Result<Option<String>> {
        let key = (path.into(), name.to_string_lossy().into());
        Ok(self.attributes.borrow().get(&key).cloned())
    }

    fn set_attribute(&self, path: &Path, name: &CStr, value: &str) -> io::Result<()> {
        if *self.fails.borrow() == Some("attribute") {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if *self.fails.borrow() == Some("the retry") && value == CoreRecord::default().to_string() {
            self.fails.replace(Some("attribute"));
        }
        let directory = self.root.path().join("job_7");
        let aside = self.root.path().join("aside");
        if self
            .fails
            .borrow_mut()
            .take_if(|it| *it == "listing")
            .is_some()
        {
            fs::rename(&directory, &aside).unwrap();
        } else if aside.exists() {
            fs::rename(&aside, &directory).unwrap();
        }
        if let Some((id, record)) = self.racing.take() {
            self.set(id, RECORD, record);
        }
        let key = (path.into(), name.to_string_lossy().into());
        self.attributes.borrow_mut().insert(key, value.into());
        Ok(())
    }

    fn remove_attribute(&self, path: &Path, name: &CStr) -> io::Result<()> {
        let key = (path.into(), name.to_string_lossy().into());
        self.attributes.borrow_mut().remove(&key);
        Ok(())
    }

    fn bind(&self, _: i32, cpus: &CpuSet) -> io::Result<()> {
        if self
            .fails
            .borrow_mut()
            .take_if(|call| *call == "bind")
            .is_some()
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.bound.replace(cpus.clone());
        Ok(())
    }

    fn log(&self, message: &str) {
        *self.log.borrow_mut() += message;
    }

    fn read_machine(&self, _: &mut NewStep) -> Option<Node> {
        Some(self.node.clone())
    }
}

impl Job {
    fn cgroup(&self, id: u32) -> StepCgroup {
        StepCgroup {
            directory: self.root.path().join(format!("job_7/step_{id}")),
            unified: self.unified,
        }
    }

    fn announce(&self, job: u32, id: u32) -> JobLock {
        let owner = self.root.path().metadata().unwrap().uid();
        let mut lock = JobLock::in_file(&self.root.path().join("lock"), owner, job, id);
        lock.wait = Duration::ZERO;
        lock
    }

    fn set(&self, id: u32, name: &CStr, value: &str) {
        self.set_attribute(&self.cgroup(id).directory, name, value)
            .unwrap();
    }

    fn get(&self, id: u32, name: &CStr) -> String {
        self.attribute(&self.cgroup(id).directory, name)
            .unwrap()
            .unwrap()
    }

    /// Makes a step's cgroup as Slurm does.
    fn fork(&self, id: u32, cpus: &str) {
        let tasks = self.cgroup(id).tasks();
        fs::create_dir_all(tasks.join("task_0")).unwrap();
        fs::write(tasks.join("cpuset.cpus"), cpus).unwrap();
        fs::write(tasks.join("task_0/cpuset.cpus"), cpus).unwrap();
        fs::write(
            tasks.join("cgroup.procs"),
            format!("{}\n", std::process::id()),
        )
        .unwrap();
        self.set_alive(id, true);
    }

    fn set_alive(&self, id: u32, alive: bool) {
        let tasks = self.cgroup(id).tasks();
        let events = format!("populated {}\nfrozen 0\n", u8::from(alive));
        fs::write(tasks.join("cgroup.events"), events).unwrap();
        fs::write(
            tasks.join("task_0/cgroup.procs"),
            if alive { "100\n" } else { "" },
        )
        .unwrap();
    }

    /// Starts a step that Slurm gives `cpus`, and returns the cpuset that it ends up with.
    fn start(&self, id: u32, cpus: &str, gpu: Option<usize>) -> String {
        self.fork(id, cpus);
        let own = self.cgroup(id);
        let cpuset = cpus.parse::<CpuSet>().unwrap();
        let placed = |gpu| GpuStep {
            request: Request {
                tasks: vec![Task {
                    gpus: vec![GpuIndex(gpu)],
                    cpus: cpuset.clone(),
                }],
                pool: Pool::Step(cpuset.clone()),
                ..Request::default()
            },
            settings: Settings::default(),
            keep_local: false,
        };
        let step = NewStep {
            job: self.node.cpus(),
            cpuset: cpuset.clone(),
            placed: gpu.map(placed),
            ..NewStep::default()
        };
        let node = gpu.map(|_| &self.node);
        let lock = self.announce(JOB, id);
        self.bound.replace(cpuset.clone());
        if let Err(error) = enter(self, &own, lock, node, step, &[(PID, &cpuset)]) {
            self.log(&error.to_string());
        }
        let now = own.cpus().unwrap();
        assert_eq!(*self.bound.borrow(), now);
        assert!(self.unified || read_cpus(&own.tasks().join("task_0")).unwrap() == now);
        now.to_string()
    }

    #[track_caller]
    fn logged(&self, text: &str) {
        let log = self.log.take();
        assert!(
            log.contains(text) && text.is_empty() == log.is_empty(),
            "{log:?}"
        );
    }
}

#[test]
fn a_trade_is_written_and_later_steps_avoid_it_while_it_lives() {
    on_both_versions(|job| {
        assert_eq!(job.start(0, "0-1", Some(2)), "4-5");
        assert!(job.get(0, RECORD).starts_with("1 given=0-1 moves=0>4,1>5 "));
        assert_eq!(job.start(1, "4-5", None), "0-1");
        // The cgroups outlive the tasks, and on v1 still hold slurmstepd.
        (0..2).for_each(|id| job.set_alive(id, false));
        assert_eq!(job.start(2, "4-5", None), "4-5");
        job.logged("");
    });
}

#[test]
fn a_step_without_a_record_keeps_its_cores_unless_it_is_on_its_way() {
    on_both_versions(|job| {
        job.fork(0, "4-5");
        let lock = job.announce(JOB, 0);
        assert_eq!(job.start(1, "0-1", Some(2)), "4-5");
        job.set_alive(1, false);
        drop(lock);
        assert_eq!(job.start(2, "0-1", Some(2)), "6-7");
    });
}

#[test]
fn a_step_that_has_moved_without_a_record_claims_its_cpuset() {
    on_both_versions(|job| {
        job.fork(0, "4-5");
        job.set(0, SWAP, "0>4,1>5");
        assert_eq!(job.start(1, "4-5", None), "0-1");
        job.logged("");
    });
}

#[test]
fn an_unreadable_record_is_logged_and_its_cores_are_avoided() {
    on_both_versions(|job| {
        job.start(0, "0-1", Some(2));
        job.set(0, RECORD, "2 of a later release");
        assert_eq!(job.start(1, "4-5", None), "0-1");
        job.logged("step_0: its record cannot be read");
    });
}

#[test]
fn after_an_error_the_record_says_where_the_step_runs() {
    on_both_versions(|job| {
        // The other steps can no longer be listed once this one has written its first choice.
        job.fails.replace(Some("listing"));
        assert_eq!(job.start(0, "0-1", Some(2)), "0-1");
        assert!(job.get(0, RECORD).starts_with("1 given=0-1 moves= "));
        job.logged("job_7: No such file");
    });
}

#[test]
fn only_the_lock_of_its_own_job_holds_a_step_up() {
    on_both_versions(|job| {
        let others = [JOB - 1, JOB + 1, u32::MAX].map(|other| job.announce(other, u32::MAX));
        others.iter().for_each(|other| other.lock().unwrap());
        assert_eq!(job.start(0, "0-1", Some(2)), "4-5");
        job.logged("");

        let stuck = job.announce(JOB, 9);
        stuck.lock().unwrap();
        assert_eq!(job.start(1, "4-5", None), "0-1");
        job.logged("without the lock: another step has held the job's lock");
    });
}

#[test]
fn a_lock_file_that_others_can_open_is_not_used() {
    on_both_versions(|job| {
        job.start(0, "0-1", Some(2));
        fs::set_permissions(
            job.root.path().join("lock"),
            fs::Permissions::from_mode(0o644),
        )
        .unwrap();
        assert_eq!(job.start(1, "4-5", None), "0-1");
        job.logged("a user other than root owns it or can open it");
    });
}

#[test]
fn a_step_chooses_again_if_another_took_its_cores_meanwhile() {
    on_both_versions(|job| {
        job.fork(0, "0-1");
        let _arrival = job.announce(JOB, 0);
        let record = "1 given=0-1 moves=0>4,1>5 overlaps=false slices= reported= slurmstepd=0";
        job.racing.replace(Some((0, record)));
        assert_eq!(job.start(1, "2-3", Some(2)), "6-7");
        job.logged("");
    });
}

#[test]
fn a_step_whose_retry_cannot_be_written_still_claims_its_cores() {
    on_both_versions(|job| {
        job.fork(0, "0-1");
        let _arrival = job.announce(JOB, 0);
        let record = "1 given=0-1 moves=0>4,1>5 overlaps=false slices= reported= slurmstepd=0";
        job.racing.replace(Some((0, record)));
        job.fails.replace(Some("the retry"));
        assert_eq!(job.start(1, "6-7", Some(2)), "6-7");
        job.logged("cannot write the step's record");
        job.fails.take();
        assert_ne!(job.start(2, "2-3", Some(3)), "6-7");
    });
}

#[test]
fn a_failed_write_leaves_the_step_as_slurm_made_it() {
    on_both_versions(|job| {
        job.fails.replace(Some("bind"));
        assert_eq!(job.start(0, "0-1", Some(2)), "0-1");
        assert!(job.get(0, RECORD).starts_with("1 given=0-1 moves= "));
        job.logged("cannot bind process 100");

        job.fails.replace(Some("attribute"));
        assert_eq!(job.start(1, "2-3", Some(3)), "2-3");
        job.logged("cannot write the step's record");
    });
}

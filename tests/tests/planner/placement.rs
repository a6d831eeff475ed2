//! What every plan must keep to.

use gpu_affinity_core::config::{Mode, NicSettings, Within};
use gpu_affinity_core::network::{Network, UcxSetup};
use gpu_affinity_core::numbering::VisibleGpus;
use gpu_affinity_core::place::{PeerGpus, PlacementContext, TaskInputs};
use gpu_affinity_core::plan::{Plan, Task};
use gpu_affinity_core::script::{CommandSigns, SignKind};
use gpu_affinity_core::slurm::{Step, StepCpus, StepType};
use gpu_affinity_core::sys::{CpuSet, Env};
use proptest::prelude::*;

use crate::case::{Case, cases, pick, placeable};

fn check_disjoint_and_inside(case: &Case, plan: &Plan) {
    let all: CpuSet = plan.tasks.iter().map(|task| &task.cpus).collect();
    assert_eq!(
        all.len(),
        plan.tasks.iter().map(|task| task.cpus.len()).sum::<usize>(),
        "tasks share a CPU"
    );
    assert!(all.is_subset(&case.pool()));
    for task in &plan.tasks {
        assert!(!task.gpus.is_empty() && task.gpus.iter().all(|gpu| case.gpus().contains(gpu)));
        assert_eq!(task.local, case.is_local(&task.gpus, &task.cpus));
    }
}

#[test]
fn cpu_sets_go_past_1024() {
    let case = Case {
        sockets: 20,
        numa_per_socket: 4,
        cores_per_numa: 16,
        threads: 2,
        cores_per_l3: 4,
        gpu_homes: (0..80).collect(),
        gpu_bits: u64::MAX,
        core_bits: u64::MAX,
        missing_thread_bits: 0,
        tasks: 640,
        bound: None,
        need: Some(4),
        within: Within::Numa,
    };
    let plan = case.plan(&case.request(), Mode::Strict).unwrap();
    check_disjoint_and_inside(&case, &plan);
    assert_eq!(case.local_tasks(&plan), 640);
    assert_eq!(plan.tasks[639].cpus.to_string(), "1278-1279,2558-2559");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn strict_gives_disjoint_local_cpus_from_need_to_share(case in placeable(4)) {
        if let Ok(plan) = case.plan(&case.request(), Mode::Strict) {
            check_disjoint_and_inside(&case, &plan);
            let used: CpuSet = plan.tasks.iter().map(|task| &task.cpus).collect();
            for task in &plan.tasks {
                prop_assert!(case.is_local(&task.gpus, &task.cpus));
                prop_assert!((case.need()..=case.share()).contains(&task.cpus.len()));
                // A task is cut only if its nodes lack one more CPU for each task.
                let idle = (&case.pool() - &used).iter().filter(|&cpu| case.is_local(&task.gpus, &CpuSet::from_iter([cpu]))).count();
                prop_assert!(task.cpus.len() == case.share() || idle < case.tasks);
            }
        }
    }

    #[test]
    fn auto_gives_the_share_and_no_fewer_local_tasks_than_slurm(case in placeable(4)) {
        let request = case.request_for_shares();
        let plan = case.plan(&request, Mode::Auto).unwrap();
        check_disjoint_and_inside(&case, &plan);
        prop_assert!(plan.binds_cpus && plan.tasks.iter().all(|task| task.cpus.len() == case.share()));
        let before = request.tasks.iter().filter(|task| case.is_local(&task.gpus, &task.cpus)).count();
        prop_assert!(case.local_tasks(&plan) >= before);
    }

    #[test]
    fn auto_never_loses_to_any_masks_of_slurms(case in cases(4), bits in any::<[u64; 12]>()) {
        let mut request = case.request();
        let pool: Vec<u32> = case.pool().iter().collect();
        for (task, bits) in request.tasks.iter_mut().zip(bits) {
            task.cpus = pick(&pool, bits & bits >> 7 & bits >> 13).into_iter().collect();
        }
        let plan = case.plan(&request, Mode::Auto).unwrap();
        let before = request.tasks.iter().filter(|task| case.is_local(&task.gpus, &task.cpus)).count();
        prop_assert!(case.local_tasks(&plan) >= before);
        for (Task { cpus, .. }, placed) in request.tasks.iter().zip(&plan.tasks) {
            prop_assert!(placed.cpus == *cpus || placed.cpus.len() >= case.share());
        }
    }

    #[test]
    fn a_core_is_split_only_in_a_numa_node_that_lacks_whole_ones(case in placeable(4), strict in any::<bool>()) {
        let case = Case { missing_thread_bits: 0, ..case };
        let Ok(plan) = case.plan(&if strict { case.request() } else { case.request_for_shares() }, if strict { Mode::Strict } else { Mode::Auto }) else {
            return Ok(());
        };
        for numa in 0..case.numa_count() {
            let cores: Vec<u32> = case.cores().into_iter().filter(|&core| case.numa_of(core) == numa).collect();
            let here = |cpus: &CpuSet| cpus.iter().filter(|&cpu| case.numa_of(cpu) == numa).count();
            let whole: usize = plan.tasks.iter().map(|task| here(&task.cpus).div_ceil(case.threads as usize)).sum();
            let sharers = |&core: &u32| plan.tasks.iter().filter(|task| task.cpus.intersects(&case.threads_of(&[core]))).count();
            prop_assert!(whole > cores.len() || cores.iter().all(|core| sharers(core) <= 1));
        }
    }

    /// Each task decides alone, and under per-task binding can open only its own GPUs.
    #[test]
    fn every_task_of_a_node_computes_the_same_plan(case in placeable(3)) {
        let (node, request, policy) = (case.node(), case.request(), case.policy(Mode::Auto));
        let masks: Vec<CpuSet> = request.tasks.iter().map(|task| task.cpus.clone()).collect();
        let cpus = StepCpus { given: masks.clone(), held: masks, cpuset: Some(case.pool()), ..StepCpus::default() };
        let step = Step { job: 1, kind: StepType::Srun(0), nodes: 1, tasks: case.tasks, cpus_per_task: 1, env: Env::new() };
        let settings = policy;
        // A script that uses our variables is plain, however many tasks share a GPU.
        let mut finding = CommandSigns::default();
        finding.add(SignKind::Ours, "", None);
        let whole = crate::case::placed(&node, &request, &settings).unwrap();
        for rank in 0..case.tasks {
            let (env, gpus, peers) = match case.bound {
                Some(_) => (
                    Env::from([("SLURMD_TRES_BIND".into(), "gpu:closest".into())]),
                    request.tasks[rank].gpus.clone(),
                    PeerGpus::Met(request.tasks.iter().map(|task| task.gpus.clone()).collect()),
                ),
                None => (Env::new(), case.gpus(), PeerGpus::Alike),
            };
            let (nic, visible) = (NicSettings::default(), VisibleGpus::of_all(gpus));
            let context = PlacementContext { node: &node, network: &Network::default(), nic: &nic, settings: &settings, ucx: &UcxSetup::default };
            let inputs = TaskInputs { context, finding: &finding, step: &step, cpus: &cpus, env: &env, visible: &visible, peers: &peers };
            prop_assert_eq!(inputs.decide(rank).unwrap().placement().clone(), whole.tasks[rank].clone());
        }
    }
}

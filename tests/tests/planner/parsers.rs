//! Fuzzing of the parsers that read what users, Slurm and launchers write.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use gpu_affinity_core::config::Settings;
use gpu_affinity_core::config::{Arguments, NicSettings, Site, Spec};
use gpu_affinity_core::cores::CoreRecord;
use gpu_affinity_core::network::{Network, UcxSetup};
use gpu_affinity_core::node::{Node, Vendor};
use gpu_affinity_core::numbering::{Masks, VisibleGpus, runtime_view};
use gpu_affinity_core::place::{PeerGpus, PlacementContext, TaskInputs, record};
use gpu_affinity_core::slurm::{Step, StepCpus, StepType, finding, srun};
use gpu_affinity_core::sys::{CpuSet, Directory, Env};
use gpu_affinity_core::worker::LocalRank;
use gpu_affinity_testkit::machines;
use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use proptest::sample::select;

static NODES: LazyLock<[Node; 2]> = LazyLock::new(|| {
    [machines::lab_sparse_nvidia(), machines::lab_sparse_amd()]
        .map(|machine| Node::discover(&Directory(machine.tree().path().into())).unwrap())
});

const RANKS: [(&str, &str); 3] = [
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
];

/// Options in each of the forms that srun's manual gives.
const SRUN_OPTIONS: [&str; 9] = [
    "-n4",
    "-n 4",
    "-lK",
    "-vc 2",
    "--gpus=4",
    "--gpus 4",
    "--exclusive",
    "--wait 5",
    "--pty",
];

/// Text made of these space-separated pieces, edge numbers and stray characters.
fn soup(pieces: &'static str) -> impl Strategy<Value = String> {
    let common = [
        "0",
        "1",
        "3",
        "16383",
        "16384",
        "4294967295",
        "18446744073709551616",
        "-",
        ",",
        " ",
        "\n",
        "=",
        ":",
        "0x",
    ];
    let piece = prop_oneof![
        4 => select(pieces.split(' ').collect::<Vec<_>>()).prop_map(str::to_owned),
        4 => select(common.to_vec()).prop_map(str::to_owned),
        1 => any::<char>().prop_map(String::from),
    ];
    vec(piece, 0..8).prop_map(|pieces| pieces.concat())
}

fn variables() -> impl Strategy<Value = Env> {
    let names = "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ZE_AFFINITY_MASK SLURM_GPUS_ON_NODE SLURM_CPUS_PER_TASK \
        SLURM_CPUS_PER_GPU SLURM_THREADS_PER_CORE SLURM_CPU_BIND SLURM_CPU_BIND_TYPE SLURM_CPU_BIND_LIST SLURMD_TRES_BIND GPU_AFFINITY_SET \
        LOCAL_RANK LOCAL_WORLD_SIZE SLURM_LOCALID SLURM_GTIDS";
    let name = select(names.split_whitespace().collect::<Vec<_>>()).prop_map(str::to_owned);
    btree_map(
        name,
        prop_oneof![
            "[0-4](,[0-4]){0,3}",
            soup("GPU- MIG- / . ; % * mask_cpu none gpu:closest NoDevFiles F")
        ],
        0..8,
    )
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_spec_is_read_or_its_error_is_one_line(text in soup("strict AUTO visible own mem bind verbose")) {
        if let Err(error) = text.parse::<Spec>() {
            prop_assert_eq!(error.to_string().lines().count(), 1);
        }
        prop_assert_eq!(Arguments::parse(&[format!("default={text}")]).is_ok(), text.parse::<Spec>().is_ok());
    }

    #[test]
    fn a_list_or_mask_that_is_read_prints_as_itself(text in soup("f FF 00000000 7-9")) {
        for set in [text.parse::<CpuSet>(), CpuSet::from_mask(&text)].into_iter().flatten() {
            prop_assert!(set.iter().all(|cpu| cpu < 16_384));
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
    }

    #[test]
    fn cpu_sets_agree_with_the_standard_librarys(a in btree_set(0..300u32, 0..200), b in btree_set(0..2000u32, 0..200)) {
        let set = |cpus: &BTreeSet<u32>| gpu_affinity_core::sys::list(cpus).parse::<CpuSet>().unwrap();
        prop_assert!(set(&a).iter().eq(a.iter().copied()));
        prop_assert_eq!(&set(&a) & &set(&b), set(&(&a & &b)));
        prop_assert_eq!(&set(&a) | &set(&b), set(&(&a | &b)));
        prop_assert_eq!(&set(&b) - &set(&a), set(&(&b - &a)));
        prop_assert_eq!((set(&a).is_subset(&set(&b)), set(&a).intersects(&set(&b))), (a.is_subset(&b), !a.is_disjoint(&b)));
    }

    #[test]
    fn a_toml_error_names_a_line(text in soup("[nic] [nic.env] [partitions] [devices.\"0:0:0.0\"] allow numa cpus A \" {ports} { [ ]")) {
        prop_assert!(Site::parse(&text).err().is_none_or(|error| error.starts_with("line ")));
    }

    #[test]
    fn a_record_that_is_read_never_shrinks_its_step(moves in prop_oneof![soup(">"), "[0-5]>[0-5](,[0-5]>[0-5]){0,4}"], step in btree_set(0..6u32, 1..4)) {
        let text = format!("1 given={} moves={moves} overlaps=false slices= reported= slurmstepd=0", gpu_affinity_core::sys::list(&step));
        prop_assert!(text.parse::<CoreRecord>().ok().is_none_or(|record| record.held().len() == step.len()));
    }

    #[test]
    fn a_rank_is_found_only_below_its_count(rank in 0..20usize, count in 0..20usize, names in select(RANKS.to_vec())) {
        let env = Env::from([(names.0.into(), rank.to_string()), (names.1.into(), count.to_string())]);
        let found = LocalRank::find(&env).ok().map(|worker| (worker.rank, worker.siblings));
        prop_assert_eq!(found, (rank < count).then_some((rank, Some(count))));
    }

    #[test]
    fn only_an_option_before_the_command_gives_a_hint(options in vec(select(SRUN_OPTIONS.to_vec()), 0..5), position in 0..7usize) {
        let mut words = [&["srun"], &options[..], &["./app"]].concat();
        let position = 1 + position.min(options.len() + 1);
        words.insert(position, "--overlap");
        let words: Vec<String> = words.join(" ").split(' ').map(Into::into).collect();
        let overlaps = srun::hints(&words, None).contains_key("SLURM_GPU_AFFINITY_OVERLAP");
        prop_assert_eq!(overlaps, position <= options.len() + 1, "{:?}", words);
    }

    #[test]
    fn forged_variables_never_lead_outside_the_step(env in variables(), amd in any::<bool>(), strict in any::<bool>()) {
        let node = &NODES[usize::from(amd)];
        let (openable, cpuset): (Vec<_>, CpuSet) = (node.gpu_indices().skip(1).collect(), "2-13".parse().unwrap());
        let visible = VisibleGpus::read(node, Some(openable.clone()), &env, Masks::All);
        let views = Vendor::ALL.into_iter().filter_map(|vendor| runtime_view(node, &openable, &env, vendor));
        for gpus in views.chain([visible.gpus.clone()]) {
            prop_assert!(gpus.iter().all(|gpu| openable.contains(gpu)) && BTreeSet::from_iter(&gpus).len() == gpus.len());
        }
        let step = Step { job: 1, kind: StepType::Srun(0), nodes: 1, tasks: 2, cpus_per_task: 1, env: env.clone() };
        let cpus = StepCpus { given: vec![cpuset.clone(); 2], held: vec![cpuset.clone(); 2], cpuset: Some(cpuset.clone()), ..StepCpus::default() };
        let policy = Settings::of(&(if strict { "strict,verbose" } else { "verbose" }).parse::<Spec>().unwrap());
        let context = PlacementContext { node, network: &Network::default(), nic: &NicSettings::default(), settings: &policy, ucx: &UcxSetup::default };
        let inputs = TaskInputs { context, finding: &finding::sruns_finding(&mut env.clone(), 1), step: &step, cpus: &cpus, env: &env, visible: &visible, peers: &PeerGpus::Alike };
        match inputs.decide(0) {
            Ok(outcome) => prop_assert!(!outcome.placement().cpus.is_empty() && outcome.placement().cpus.is_subset(&cpuset)),
            Err(_) => prop_assert!(strict),
        }
        prop_assert!(record::stale(&env).keys().all(|name| env.contains_key(name) && !name.starts_with("SLURM")));
    }
}

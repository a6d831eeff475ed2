//! Random scripts that name each other. The seed is fixed; `PROPTEST_CASES` sets how many.

use std::time::{Duration, Instant};

use gpu_affinity_core::config::Settings;
use gpu_affinity_core::script::{GpuAssignment, LIMITS, SignKind};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{Tree, words};

const NAMES: [&str; 4] = ["a.sh", "b.py", "c", "d/e.sh"];
const PIECES: &str = "a.sh ./b.py c d/e.sh ../a.sh cd source bash python -c -m numactl taskset -C -p \
    --membind mdrun -pin CUDA_VISIBLE_DEVICES OMP_PLACES $GPU_AFFINITY_CPUS echo print( sched_setaffinity( PATH X $X ${X:- $PATH ~/ = += $ $( $(( ( ) ` ' \" \
    \"\"\" \\ # #! ; & | > < { } [ ] , : / . - é \0 \r";

fn text(most: usize) -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        8 => select(Vec::from_iter(PIECES.split(' '))).prop_map(String::from),
        5 => select(&[" ", " ", "\n"][..]).prop_map(String::from),
        1 => any::<char>().prop_map(String::from),
    ];
    vec(piece, 0..most).prop_map(|pieces| pieces.concat())
}

/// The first bytes of each file that is looked up may be read too.
#[track_caller]
fn assert_within_limits(tree: &Tree, command: &[String]) {
    let finding = tree.scan(command);
    assert!(tree.lookups.get() <= LIMITS.lookups);
    assert!(tree.bytes_read.get() <= LIMITS.bytes + 256 * LIMITS.lookups);
    let settings = Settings::default();
    let line = finding
        .judge(&settings, GpuAssignment::default())
        .explain(&settings);
    assert!(
        line.chars().count() < 600 && !line.contains(char::is_control),
        "{line}"
    );
}

proptest! {
    #![proptest_config(crate::seeded::seeded())]

    #[test]
    fn no_script_makes_the_search_panic_or_pass_its_limits(texts in vec(text(120), 4), command in vec(text(8), 0..4)) {
        let tree = Tree::new(&Vec::from_iter(NAMES.into_iter().zip(texts)));
        assert_within_limits(&tree, &[command, words("bash a.sh b.py")].concat());
    }

    #[test]
    fn no_other_line_hides_a_binder(before in text(60), after in text(60)) {
        let text = format!("#!/bin/sh\n{before}\n\nnumactl -C 0 app\n{after}");
        let finding = Tree::new(&[("a.sh", text)]).scan(&words("./a.sh"));
        let sign = finding.get(SignKind::Binder);
        prop_assert!(sign.is_some(), "{:?}", finding);
    }
}

/// Each fills a quarter of the limit on bytes. A search whose time grew with the square of that would
/// take many minutes.
#[test]
fn a_long_script_of_one_pattern_is_searched_in_time() {
    for pattern in [
        "$(",
        "`",
        "'a ",
        "\\\n",
        "X=$X$X\n",
        "X+=a;$X\n",
        "numactl -l ",
        "mdrun ",
        "CUDA_VISIBLE_DEVICES ",
        "cd a;",
        "./a.sh ",
        "PATH=$PATH:a;b;",
        "\"\"\"\n",
        "env ",
        "-m ",
        "X=$($GPU_AFFINITY_CPUS) ",
        "taskset,\n",
        " ",
    ] {
        for name in ["a.sh", "b.py"] {
            let text = format!(
                "X=a\n{}",
                pattern.repeat(LIMITS.bytes / 4 / pattern.len() + 1)
            );
            let start = Instant::now();
            assert_within_limits(&Tree::new(&[(name, text)]), &words(name));
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "{pattern:?} in {name}"
            );
        }
    }
}

//! Seeded damage to a valid file. `PROPTEST_CASES=100000` makes a long run.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// Where to cut, how many bytes to cut, and what to put there.
pub type Edit = (Index, usize, Vec<u8>);

/// The same cases on every run, unless `PROPTEST_RNG_SEED` says otherwise.
pub fn config() -> ProptestConfig {
    let default = ProptestConfig::default();
    ProptestConfig {
        rng_seed: if default.rng_seed == RngSeed::Random {
            RngSeed::Fixed(5)
        } else {
            default.rng_seed
        },
        failure_persistence: None,
        ..default
    }
}

/// A few edits, of random bytes or of words that parsers trip on.
pub fn edits() -> impl Strategy<Value = Vec<Edit>> {
    const WORDS: [&str; 18] = [
        "0",
        "7",
        "-1",
        "65536",
        "4294967296",
        "18446744073709551616",
        "\n",
        " ",
        ":",
        "-",
        "/",
        "../",
        "\"",
        "<",
        ">",
        "&#10;",
        "é",
        "\0",
    ];
    let word = select(&WORDS[..]).prop_map(|word| word.as_bytes().to_vec());
    let text = prop_oneof![word, prop::collection::vec(any::<u8>(), 0..4)];
    let cut = prop_oneof![8 => 0..3usize, 2 => 0..40usize, 1 => Just(usize::MAX)];
    prop::collection::vec((any::<Index>(), cut, text), 1..4)
}

/// The file after the edits.
pub fn apply(valid: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for (place, cut, text) in edits {
        let start = place.index(bytes.len() + 1);
        let end = start.saturating_add(*cut).min(bytes.len());
        bytes.splice(start..end, text.iter().copied());
    }
    bytes
}

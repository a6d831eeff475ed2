//! Properties of the planner over random machines, allocations and options, and of the parsers over
//! random text. The seed is fixed; `PROPTEST_CASES` sets the number of cases.

mod case;
mod exhaustive;
mod harmless;
mod identity;
mod numbering;
mod parsers;
mod placement;
mod remedies;
mod trades;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(1000, |cases| cases.parse().unwrap());
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

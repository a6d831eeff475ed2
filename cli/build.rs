//! Links GCC's unwinder into the program. Loading it as `libgcc_s` takes a twentieth of a `plan`.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Another linker, such as the packages', brings an unwinder of its own.
    let is_gnu = env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|name| name == "gnu");
    if is_gnu && env::var_os("RUSTC_LINKER").is_none() {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}

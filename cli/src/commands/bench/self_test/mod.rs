//! `bench --self-test`: checks the product's assumptions about the driver against the real one.

mod child;
mod line;
mod masks;
mod process;
mod steering;

use gpu_affinity_core::sys::counted;
use serde_json::json;

use super::devices::Bench;
use crate::outcome::{Failure, print};
use line::TrialResult;

pub fn run(bench: &Bench, json: bool) -> Result<(), Failure> {
    let version = env!("CARGO_PKG_VERSION");
    let arch = std::env::consts::ARCH;
    let page_kib = rustix::param::page_size() >> 10;
    let mut text = format!("gpu-affinity {version} on {arch}, with pages of {page_kib} KiB\n");
    let mut runtimes = Vec::new();
    let mut is_contradicted = false;
    let mut failures = Vec::new();
    for (api, devices) in bench.runtimes()? {
        let tried = process::run(bench, api);
        let driver = tried.driver_version;
        if let Some(why) = tried.failure {
            failures.push(format!("{api} was not fully tested: {why}"));
        }
        let mut lines = masks::lines(bench, api);
        lines.extend(tried.lines);
        let named = driver.map_or("unknown".into(), |it| it.to_string());
        text += &format!(
            "{api}, driver version {named}, {}\n",
            counted(devices.len(), "device")
        );
        for line in &lines {
            let colon = if line.detail.is_empty() { "" } else { ": " };
            text += &format!(
                "  {:12}  {}{colon}{}\n",
                line.outcome, line.assumption, line.detail
            );
            is_contradicted |= line.outcome == TrialResult::Contradicted;
        }
        runtimes.push(
            json!({"runtime": api, "driver_version": driver, "devices": devices, "lines": lines}),
        );
    }
    let document = json!({"format": 1, "version": version, "arch": arch, "page_kib": page_kib, "runtimes": runtimes});
    print(&if json { format!("{document}\n") } else { text })?;
    if !failures.is_empty() {
        return Err(Failure::input(failures.join("\n")));
    }
    if is_contradicted {
        return Err(Failure::refused(
            "please report this, with the file that `gpu-affinity capture node.tar.gz` writes",
        ));
    }
    Ok(())
}

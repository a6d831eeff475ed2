//! NVLinks through nvml-wrapper, from a stand-in library.

use std::time::Duration;
use std::{fs, thread};

use gpu_affinity_testkit::CpuVendor::{Amd, Intel};
use gpu_affinity_testkit::{nvidia, nvswitch};

use crate::bed::{Bed, Ran};
use crate::nodes::{assert_has, pair, server};

/// Four translated cards on an Intel host, where the links decide. Their buses have a letter, which
/// NVML and sysfs spell differently.
fn four() -> Bed {
    let cards = [0, 1, 2, 3].map(|n| nvidia(n).on_bus(0xa + n as u8));
    Bed::new(&server(Intel, cards).iommu("DMA-FQ"))
}

/// Runs with these links. `a` to `f` stand for the devices on those buses.
fn linked(links: &str) -> Ran {
    let spell = |word: &str| match word.len() {
        1 => format!("0000:0{word}:00.0"),
        _ => word.to_owned(),
    };
    let gpu = |gpu: &str| gpu.split(' ').map(spell).collect::<Vec<_>>().join(" ");
    let gpus: Vec<String> = links.split(", ").map(gpu).collect();
    four().run(&[("NVML_GPUS", &gpus.join(","))])
}

#[test]
fn a_full_mesh_or_a_switch_out_of_sight_only_warns() {
    for links in [
        "a b c d, b a c d, c down a b d, d a b c",
        "a unseen, b unseen, c f, d f",
    ] {
        let ran = linked(links);
        assert_eq!(ran.code, 0);
        assert_has(&ran.stderr, "warn: iommu-nic");
    }
}

#[test]
fn islands_rings_and_links_that_are_down_are_refused() {
    for (links, apart) in [
        (
            "a b, b a, c d, d c",
            "4 of 6, such as 0000:0a:00.0 and 0000:0c:00.0",
        ),
        (
            "a b c, b a d, c a d, d b c",
            "2 of 6, such as 0000:0a:00.0 and 0000:0d:00.0",
        ),
        ("a down, b down, c, d", "6 of 6"),
        // The links lead to GPUs that NVML does not list, and those are no switch.
        ("a b, c d", "1 of 6, such as 0000:0a:00.0 and 0000:0c:00.0"),
    ] {
        let ran = linked(links);
        assert_eq!(ran.code, 1, "{links}");
        assert_has(&ran.stderr, apart);
    }
}

/// Under `PrologFlags=RunInJob`, NVML lists only the job's own GPUs.
#[test]
fn gpus_that_nvml_does_not_list_are_unknown() {
    let ran = linked("a b c d, b a c d");
    assert_eq!(ran.code, 0);
    assert_has(&ran.stderr, "warn: iommu-unknown");
}

#[test]
fn a_failing_or_absent_nvml_refuses_and_owns_up() {
    let failing = four().run(&[("NVML_MODE", "fail")]);
    let broken = four().with("lib/libnvidia-ml.so.1", "");
    let absent = broken.run(&[("LD_LIBRARY_PATH", broken.0.path("lib").to_str().unwrap())]);
    for ran in [failing, absent] {
        assert_eq!(ran.code, 1);
        assert_has(
            &ran.stderr,
            "An NVLink bridge would go unseen. NVML is unavailable",
        );
    }
}

#[test]
fn a_hung_crashed_or_denied_nvml_is_logged_and_drains_nothing() {
    for (mode, why) in [
        ("hang", "no answer in 3s"),
        ("crash", "SIGKILL"),
        ("deny", "permission"),
    ] {
        let bed = four();
        let ran = bed.run(&[("NVML_MODE", mode)]);
        assert_eq!((ran.code, bed.scontrol_calls().len()), (0, 0), "{mode}");
        assert_has(&ran.stderr, "warn: iommu-unknown");
        assert_has(&ran.stderr, why);
        let status = format!("/proc/{}/status", bed.nvml_calls()[0]);
        let has_ended = |_| {
            thread::sleep(Duration::from_millis(10));
            fs::read_to_string(&status).map_or(true, |text| text.contains("zombie"))
        };
        assert!((0..100).any(has_ended), "the child lives on");
    }
}

#[test]
fn nvml_is_asked_only_when_the_verdict_depends_on_it() {
    let switched = server(Intel, [nvidia(0), nvidia(1), nvswitch()]).iommu("DMA");
    for (machine, toml, calls) in [
        (pair(Intel, "DMA"), "", 1),
        (pair(Intel, "DMA"), "action = 'report'", 1),
        (pair(Intel, "DMA"), "levels.iommu-nic = 'refuse'", 0),
        (pair(Intel, "identity"), "", 0),
        (server(Intel, [nvidia(0)]).iommu("DMA"), "", 0),
        (switched, "", 0),
        (pair(Amd, "DMA"), "", 0),
        (pair(Amd, "DMA"), "levels.iommu-amd-host = 'warn'", 1),
    ] {
        let bed = Bed::new(&machine).toml(&format!("[prolog]\n{toml}"));
        bed.run(&[("NVML_MODE", "fail")]);
        assert_eq!(bed.nvml_calls().len(), calls, "{:?} {toml}", machine.vendor);
    }
}
